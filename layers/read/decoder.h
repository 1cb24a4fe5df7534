/* From frames to pages, with few reads and each frame decompressed once. No checking. */
#pragma once

#include "layers/read/encoding.h"

/* For one thread at a time. */
struct decoder;

/* Counts that only grow. */
struct reader_counts {
	uint64_t pages_verified, frames_decoded, stored_bytes_read;
};

struct decoder *decoder_new(void);
void decoder_free(struct decoder *decoder);

/* From now on, a frame whose checksum is wrong fails even if its pages are right. */
void decoder_demand_checksums(struct decoder *decoder);

/* Puts the page at each of @locations into the matching buffer of @pages. Adds to @counts. */
int decoder_decode(struct decoder *decoder, struct encoding *encoding,
		   const struct page_location *locations, uint8_t *const *pages, size_t count,
		   struct reader_counts *counts, const struct read_mode *mode,
		   struct layerfs_error *err);
