/*
 * An open layer: extents that were checked at open, and page hashes checked on first use.
 *
 * Damaged extents fail the open, so that a lower layer never shows through. The index is checked in
 * blocks of 2 MiB: a damaged one costs the 65,536 pages that it covers, or the whole layer if it
 * has extents too, as it does in any layer of less than about 256 MiB.
 *
 * Layers keep at most a quarter of the process's descriptors. Past that, a layer's file is opened
 * for each read.
 */
#pragma once

#include "layers/read/blob.h"
#include "layers/read/format.h"

struct encoding;
struct layer_state;

/* Immutable, thread-safe and counted. A store has each layer open once. */
struct layer {
	struct layerfs_id id;
	struct index_header index;
	struct extent *extents; /* index.extent_count of them, sorted */
	uint64_t zero_pages, copy_pages;
	struct layer_state *state;
};

/* Takes no lease. -EBADMSG if the layer is missing or damaged. */
int layer_open(struct layerfs_store *store, const struct layerfs_id *id, struct layer **layer,
	       const struct read_mode *mode, struct layerfs_error *err);
/* A layer outside the store, such as a download, with no second attempt. Takes @blob, always. */
int layer_open_blob(struct blob *blob, const struct layerfs_id *id, struct layer **layer,
		    struct layerfs_error *err);
struct layer *layer_ref(struct layer *layer);
void layer_unref(struct layer *layer);
DEFINE_CLEANUP(struct layer *, layer_unref)

/* How the layer is stored at this moment. */
struct layer_header layer_stored_header(struct layer *layer);

/* The extent that holds @page, or NULL. */
const struct extent *layer_find_extent(const struct layer *layer, uint64_t page);

/* The hashes of @count data pages, from number @first. */
int layer_page_hashes(struct layer *layer, uint64_t first, size_t count,
		      uint8_t (*hashes)[SHA256_BYTES], const struct read_mode *mode,
		      struct layerfs_error *err);

/* For the reader: a new reference to the encoding that last passed a check. */
struct encoding *layer_encoding(struct layer *layer);

/*
 * Runs @check on the layer's encoding and, while it finds damage, on each other copy that can be
 * opened. One that passes serves from then on.
 */
int layer_try_encodings(struct layer *layer, const struct read_mode *mode,
			int (*check)(struct encoding *encoding, void *context,
				     struct layerfs_error *err),
			void *context, struct layerfs_error *err);
