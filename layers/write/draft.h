/* A snapshot in the making. Nothing shows in the store until it is committed. */
#pragma once

#include "layers/read/snapshot.h"
#include "layers/records/grant.h"
#include "layers/records/tagging.h"
#include "layers/records/working_set.h"
#include "layers/write/source.h"

struct draft;
struct input;
struct parent_fetcher;

struct draft_options {
	/* Each file is a delta against this one's file of that name. It must outlive the draft. */
	struct layerfs_snapshot *parent;
	const struct parent_fetcher *fetcher; /* may be NULL */
	/* What it descends from, if not the parent. It too must outlive the draft. */
	struct layerfs_snapshot *original;
	/* The pages of @touched_file that its VM was using; may be NULL. */
	const page_list *touched;
	const char *touched_file;
	struct layerfs_compression compression;
	const struct layerfs_tag_options *tagging; /* may be NULL */
	bool dedup;
	bool resize;			/* see LAYERFS_IMPORT_RESIZE */
	struct grant grant;		/* unless its grantee is 0 */
	const struct layerfs_id *chain; /* of which this is to be the last capture; may be NULL */
	bool needs_sound_parent;	/* fail where a merge finds it damaged */
	bool images;			/* record each file's Terrapin tree */
};

/* @options may be NULL. */
int draft_begin(struct layerfs_store *store, const struct draft_options *options,
		struct draft **draft, struct layerfs_error *err);
void draft_free(struct draft *draft);
DEFINE_CLEANUP(struct draft *, draft_free)

/* It takes bytes from @snapshot, besides its parent and original, so it is as confidential. */
int draft_note_source(struct draft *draft, const struct layerfs_id *snapshot,
		      struct layerfs_error *err);
/* It takes bytes from what is confidential in another store. */
void draft_set_confidential(struct draft *draft);

/* What a file of @length at @path would be a delta against: NULL if it would start a new stack. */
int draft_parent_stack(struct draft *draft, const char *path, uint64_t length,
		       const struct stack **stack, struct layerfs_error *err);

/* Each of these adds the directories above @path too. -EEXIST if @path is taken. After a failure,
 * only free the draft. */
int draft_add_source(struct draft *draft, const char *path, struct page_source *source,
		     struct layerfs_error *err);
/* Over the file @name of @snapshot, in place of the parent's. That must outlive the draft. */
int draft_add_delta(struct draft *draft, const char *path, struct layerfs_snapshot *snapshot,
		    const char *name, struct page_source *source, struct layerfs_error *err);
int draft_add_bytes(struct draft *draft, const char *path, const void *bytes, size_t len,
		    struct layerfs_error *err);
int draft_add_input(struct draft *draft, const char *path, const struct input *input,
		    struct layerfs_error *err);
/* The file at @source_path, byte for byte. Fails if it is no longer as in @before. */
int draft_add_file(struct draft *draft, const char *path, const char *source_path,
		   const struct stat *before, struct layerfs_error *err);
int draft_add_directory(struct draft *draft, const char *path, struct layerfs_error *err);

/*
 * Makes the snapshot durable, then moves @tag to it. Without a tag, only the open @snapshot keeps
 * it from gc. @tag and @snapshot may be NULL.
 */
int draft_commit(struct draft *draft, const char *tag, struct layerfs_snapshot **snapshot,
		 struct layerfs_error *err);
