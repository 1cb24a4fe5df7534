/*
 * Decompressed frames whose other pages will be wanted, by whichever thread of the process. It has
 * a fixed size, allocates nothing and has no global lock. What it holds is not checked.
 */
#pragma once

#include "layers/read/encoding.h"

/* Some pages of one frame. */
struct frame_order {
	uint64_t serial; /* of the encoding */
	bool demands_checksum;
	size_t count;
	const struct page_location *locations;
	uint8_t *const *pages; /* where each goes */
};

/* False if the frame is not there. */
bool frame_cache_take(const struct frame_order *order);
/*
 * The same, but a missing frame is made by @unpack, whose failure it returns. Other threads wait
 * for that, so it must do no I/O.
 */
int frame_cache_fill(const struct frame_order *order, int (*unpack)(void *context, uint8_t *pages),
		     void *context);
