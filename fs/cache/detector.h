/*
 * Tells a scan from scattered faults. The kernel reads nothing around a fault, so that each touch
 * shows, and this makes up for it. Thread-safe, without a lock: a race costs a guess.
 */
#pragma once

#include "fs/tree/handles.h"

struct pattern {
	bool is_fault;	  /* no longer than what the kernel reads for one */
	bool is_unwanted; /* readahead for huge pages: on older kernels, megabytes for each fault */
	bool is_random;	  /* one of many scattered reads: read the layer's file around them */
	struct page_range touched; /* the read, and the window that it has come through */
	struct page_range window;  /* to prefetch, ahead of a scan; it is mostly empty */
	uint64_t ahead;		   /* pages to fetch ahead of a scan that gets no window */
};

struct pattern detect_pattern(struct open_file *file, const struct mount_options *options,
			      struct page_range read, bool fills_cache);
