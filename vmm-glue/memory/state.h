/*
 * A struct layerfs_memory, for the files that implement <layerfs/memory.h>.
 *
 * Two things can differ from the current snapshot: a page's bytes, and its mapping. The bytes
 * decide what a capture stores; the mapping, what the page falls back to when it is dropped.
 */
#pragma once

#include <stdatomic.h>

#include <layerfs/memory.h>

#include "support/error.h"
#include "vmm-glue/compose/compose.h"
#include "vmm-glue/memory/backing.h"
#include "vmm-glue/process/changes.h"

struct layerfs_memory {
	uint8_t *reserved, *address;
	size_t size;
	uint64_t pages;
	struct layerfs_map_options options;
	/* Its address was given out or a page discarded. Until then nothing can have changed. */
	atomic_bool touched;
	/* The written pages, while they are tracked. Once made, it stays until the end. */
	struct marks *_Atomic marks;

	pthread_mutex_t lock; /* for all below */
	char *cold_mount;     /* where the captures of a cold VM go, until it has a snapshot */
	bool capturing;
	bool made_base; /* so that the bottom layer is this VM's own to evict */

	/* One and the same, but from a capture in two steps until the pages are next replaced. */
	struct backing *mapped, *current;
	page_set unsettled; /* the pages that were captured in that time */
	void *anchor;	    /* of @mapped */

	size_t mappings; /* in the range, at most */
	bool crowded;	 /* they were counted, and leave no room for discards */

	/* The rest is kept only while writes are tracked. */
	layerfs_collect_fn collect;
	void *collect_context;
	page_set discarded; /* since the last capture began; a mark overrides it */
	page_set foreign;   /* mapped otherwise than @mapped says */
};

static inline uint8_t *memory_page(const struct layerfs_memory *memory, uint64_t page)
{
	return memory->address + page * PAGE_BYTES;
}

/* Moves @from to @set. */
static inline void page_set_replace(page_set *set, page_set *from)
{
	free(set->items);
	*set = TAKE_VALUE(*from, (page_set){ 0 });
}

/* The pages that these bytes touch. -ERANGE if they pass the last. */
static inline int memory_pages_of(const struct layerfs_memory *memory, size_t offset, size_t len,
				  struct page_range *range, struct layerfs_error *err)
{
	size_t mapped = memory->pages * PAGE_BYTES;

	if (offset > mapped || len > mapped - offset)
		return error_set(err, -ERANGE,
				 "%zu bytes at offset %zu pass the memory's end at %zu", len,
				 offset, memory->size);
	range->page = offset / PAGE_BYTES;
	range->count = len ? pages_in(offset + len) - range->page : 0;
	return 0;
}
