/* A snapshot's file, composed in this process, to compare another process's pages with. */
#pragma once

#include "vmm-glue/compose/plan.h"

/* Zeroed, it is empty. */
struct snapshot_view {
	const struct snapshot_file *file;
	uint8_t *bytes; /* of the whole file, though only a range is mapped */
};

int view_open(struct snapshot_view *view, const struct snapshot_file *file, const struct plan *plan,
	      struct page_range range, struct layerfs_error *err);
void view_close(struct snapshot_view *view);

/* Starts to read @pages into the page cache, and no others. */
void view_prefetch(const struct snapshot_view *view, const page_set *pages);
/* Reads those of @pages that the flat file has in the page cache, and sets @cached to them. */
int view_inherit_cache(const struct snapshot_view *view, const page_set *pages, page_set *cached);
/*
 * Adds those of @pages that process @pid, where page 0 is at @origin, has with the same bytes. What
 * cannot be read is not the same. Returns 0 or -ENOMEM.
 */
int view_find_equal(const struct snapshot_view *view, pid_t pid, uint64_t origin,
		    const page_set *pages, page_set *equal);
