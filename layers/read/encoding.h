/* One file that claims to hold a layer: where its pages lie. Nothing here is trusted. */
#pragma once

#include "layers/read/blob.h"
#include "layers/read/block_cache.h"
#include "layers/read/format.h"

/* The two tables are read in blocks of this size. */
#define TABLE_BLOCK_BYTES (64 * KIB)

/* Thread-safe and counted. */
struct encoding {
	atomic_uint refs;
	uint64_t serial; /* no other in this process has it, so it can key a cache */
	struct blob *blob;
	struct layer_header header;
	struct block_cache page_table, frame_table;
};

struct page_location {
	struct frame_entry frame;
	uint32_t frame_pages;
	uint32_t slot; /* the page's position in the frame */
};

/* Takes @blob, always. */
int encoding_open(struct blob *blob, const struct layerfs_id *id, const struct read_mode *mode,
		  struct encoding **encoding, struct layerfs_error *err);
struct encoding *encoding_ref(struct encoding *encoding);
void encoding_unref(struct encoding *encoding);
DEFINE_CLEANUP(struct encoding *, encoding_unref)

static inline int encoding_read(struct encoding *encoding, void *buf, size_t len, uint64_t offset,
				const struct read_mode *mode, struct layerfs_error *err)
{
	return encoding->blob->ops->read(encoding->blob, buf, len, offset, mode, err);
}

/* The places of @count data pages, from number @first. */
int encoding_locate(struct encoding *encoding, uint64_t first, size_t count,
		    struct page_location *locations, const struct read_mode *mode,
		    struct layerfs_error *err);

/* Tell the blob which of its bytes failed a check. */
void encoding_reject(struct encoding *encoding, uint64_t offset, uint64_t len);
void encoding_reject_page(struct encoding *encoding, uint64_t data_page);
