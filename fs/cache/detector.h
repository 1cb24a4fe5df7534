/*
 * Tells a scan from scattered faults. The kernel reads the
 * same few pages around any fault. Thread-safe, without a lock: a race costs a guess.
 */
#pragma once

#include "fs/tree/handles.h"

struct pattern {
	bool is_random;		  /* many scattered reads: read the layer's file around them */
	struct page_range window; /* to prefetch, ahead of a scan; it is mostly empty */
	uint64_t ahead;		  /* pages that a read fetches besides its own, if it must fetch */
};

struct pattern detect_pattern(struct open_file *file, const struct mount_options *options,
			      uint64_t offset, size_t len, bool fills_cache);

/* Whether this may be readahead for huge pages: on older kernels, megabytes for each fault. */
bool is_huge_readahead(size_t len);
