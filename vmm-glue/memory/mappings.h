/* A memory's mappings: how many it may have, and making them all anew. These need the lock. */
#pragma once

#include "vmm-glue/memory/state.h"

size_t memory_budget(const struct layerfs_memory *memory);
struct composition memory_composition(const struct layerfs_memory *memory,
				      const struct backing *backing);
/* New mappings do not inherit what the options ask for. */
void memory_advise(const struct layerfs_memory *memory, struct page_range range);

/* Whether @more mappings stay within @budget. It counts them anew before it says no. */
bool memory_has_room(struct layerfs_memory *memory, size_t more, size_t budget);
/* Adds the pages that @mapped and @target map differently. Returns 0 or -ENOMEM. */
int memory_diff(const struct layerfs_memory *memory, const struct backing *target, page_set *pages);
/* Makes @target both mapped and current, and takes it. */
void memory_adopt(struct layerfs_memory *memory, struct backing *target);

/* Maps the current snapshot at @pages. A failure leaves each page as it was, or mapped. */
int memory_remap(struct layerfs_memory *memory, const page_set *pages, struct layerfs_error *err);
/* Maps all of @target anew, and takes it, always. */
int memory_compose(struct layerfs_memory *memory, struct backing *target,
		   struct layerfs_error *err);
