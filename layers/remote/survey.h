/* What looking after a remote starts from: reaching it, and learning what its tags name. */
#pragma once

#include <layerfs/remote.h>

#include "layers/remote/backends/remote.h"

#define PARALLEL_REQUESTS 16

struct survey {
	struct remote_name name;
	struct remote *remote; /* plain: it knows what is encrypted by aliases */
	struct secret secret;
	bool has_secret;
	struct layerfs_store_options listeners;
	struct traffic traffic;
	struct backoff policy;
};

/* Sends nothing yet. End the zeroed @survey also after a failure. */
int survey_begin(struct survey *survey, const char *remote,
		 const struct layerfs_remote_options *options, struct layerfs_error *err);
void survey_end(struct survey *survey);
/* -EROFS unless the remote is of a kind that deletes. */
int survey_check_writable(const struct survey *survey, struct layerfs_error *err);
/* -ENOENT unless a store or a registry is there. */
int survey_ping(struct survey *survey, struct layerfs_error *err);
/* Adds to @entries. -EOPNOTSUPP for a remote that lists nothing. */
int survey_list(struct survey *survey, enum store_area area, entry_list *entries,
		struct layerfs_error *err);
/* Succeeds also if it is gone already. */
int survey_remove(struct survey *survey, enum store_area area, const char *name,
		  struct layerfs_error *err);
/* Fills the empty @inventory with what @tag names or, if that is "", with the snapshot @pin. */
int survey_resolve(struct survey *survey, const char *tag, const struct layerfs_id *pin,
		   struct inventory *inventory, struct layerfs_error *err);
/* The same through the secret. Close the new *@sealed, which serves that snapshot, in either case.
 */
int survey_unseal(struct survey *survey, const char *tag, const struct layerfs_id *pin,
		  struct remote **sealed, struct inventory *inventory, struct layerfs_error *err);
/* What @id is called on the remote if the secret has encrypted it; without a secret, @id. */
struct layerfs_id survey_alias(const struct survey *survey, const struct layerfs_id *id);
/* A manifest or an envelope, into the empty @text, unchecked. */
int survey_get_manifest(struct survey *survey, struct remote *remote,
			const struct inventory *inventory, byte_list *text,
			struct layerfs_error *err);

enum tag_kind {
	TAG_OF_USER,
	TAG_OF_ID,
	TAG_OF_SIGNATURE,
};
/* Sets *@id for the last two. */
enum tag_kind tag_kind(const char *tag, struct layerfs_id *id);

struct sighted_tag {
	const char *name;
	enum tag_kind kind;
	/* 0, -ENOENT if it has just gone, -EBADMSG, -EMEDIUMTYPE if not layerfs's, or TAG_LEAVING
	 */
	int state;
	struct inventory inventory; /* if @state is 0 */
};

/* Shows each of @tags, but those of signatures, to @visit, on several threads at once. */
int survey_tags(struct survey *survey, const entry_list *tags,
		int (*visit)(void *context, const struct sighted_tag *tag,
			     struct layerfs_error *err),
		void *context, struct layerfs_error *err);

/*
 * A store's layout keeps a snapshot without any tag too, as the first release pushed them, until
 * rm has put this file into AREA_TMP.
 */
struct tag_text removal_mark(const struct layerfs_id *id);
bool is_removal_mark(const struct remote_entry *entry, struct layerfs_id *id);
/* Adds the snapshots among @entries that have no such mark there, and sorts @ids. */
int unremoved_snapshots(const entry_list *entries, id_list *ids, struct layerfs_error *err);
