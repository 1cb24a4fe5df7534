/*
 * From a working set and the trace of a restore that had it, to a better set.
 *
 * A page that was prefetched causes no read, whether or not the guest wants it. So one page of
 * each group, its probe, is left for the guest to fault in. Where most probes go unread, the groups
 * are dropped, and what was still wanted of them comes back with the next restore.
 */
#pragma once

#include "fs/cache/trace.h"
#include "layers/records/working_set.h"

#define PROBED_GROUP_PAGES 32
#define NO_PROBES PROBED_GROUP_PAGES
/* Fewer touches make no restore. */
#define MIN_RESTORE_PAGES 16

/* A working set in memory. */
struct page_order {
	page_list pages;
	page_list dropped; /* the latest first */
	uint32_t flags;	   /* enum working_set_flags */
};

static inline void page_order_free(struct page_order *set)
{
	free(set->pages.items);
	free(set->dropped.items);
	*set = (struct page_order){ 0 };
}

/*
 * The probes were at position @probe of each group. With NO_PROBES, the set only grows, and if it
 * is a recorded one, by scans too. Returns whether @better is worth keeping. Free it either way.
 */
bool learn(const struct page_order *set, size_t probe, const struct trace *trace,
	   const struct stack *stack, struct page_order *better);
