/*
 * partial/HEX: the record of where a lazily pulled layer comes from. It holds no credentials, and
 * no user's secret. Of an encrypted layer it has the key to that layer alone, and is private.
 */
#pragma once

#include "layers/lazy/sources.h"
#include "layers/store/staging.h"

/* At least one source, or a failure. Opens their remotes, but sends nothing. */
int origin_parse(struct network *network, const char *text, size_t len, struct sources *sources,
		 struct layerfs_error *err);
/* -ENOENT if the layer has no such record. */
int origin_load(struct network *network, const struct layerfs_id *layer, struct sources *sources,
		struct layerfs_error *err);
/* Records @sources and, as far as there is room, those recorded before. */
int origin_stage(struct network *network, struct staging *staging, const struct layerfs_id *layer,
		 const struct sources *sources, struct layerfs_error *err);

/*
 * A lazy layer's whole file may have been fetched, or imported since. Only the first may be
 * evicted, so it is noted: by its inode and time, which no later file has.
 */
void origin_note_fetched(struct layerfs_store *store, const struct layerfs_id *layer, int fd);
bool origin_was_fetched(struct layerfs_store *store, const struct layerfs_id *layer,
			const struct stat *file);

/* With all its partial copies. */
void origin_remove(struct layerfs_store *store, const struct layerfs_id *layer);
