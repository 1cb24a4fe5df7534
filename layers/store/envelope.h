/*
 * What an encrypted remote has in a manifest's place: in the clear, the names of the layer files
 * that the snapshot needs, so that gc takes no key; then the sealed manifest. No I/O.
 */
#pragma once

#include "layers/store/manifest.h"
#include "verify/secret.h"

bool is_envelope(const void *bytes, size_t len);
/* The most that one can take. */
size_t envelope_limit(void);

/* The part in the clear, as a new buffer. @names are sorted. */
int envelope_encode(const struct seal *seal, const id_list *names, uint8_t **bytes, size_t *len,
		    struct layerfs_error *err);
/*
 * Fills the empty @names, and returns the length of the part in the clear. -EBADMSG for damage or
 * the envelope of another snapshot, and -ENOKEY unless @seal has the key that made it.
 */
ssize_t envelope_parse(const void *bytes, size_t len, const struct seal *seal, id_list *names,
		       struct layerfs_error *err);

/*
 * manifest_parse() and manifest_load() for those who need only know which layer files a snapshot
 * takes. Of an envelope they give an outline: one empty file with all of them, which no ID covers.
 */
int outline_parse(const char *text, size_t len, const struct layerfs_id *name,
		  struct manifest **manifest, struct layerfs_error *err);
int outline_load(const struct layerfs_store *store, const struct layerfs_id *name,
		 struct manifest **manifest, struct layerfs_error *err);
/* manifest_load() for those who need the files. An envelope is no damage, but -ENOKEY. */
int manifest_load_plain(const struct layerfs_store *store, const struct layerfs_id *id,
			struct manifest **manifest, struct layerfs_error *err);

/* Yields -ENOKEY. */
#define error_key_is_missing(err)                                                                  \
	error_set(err, -ENOKEY, "the snapshot is encrypted; give its key with --secret FILE")
