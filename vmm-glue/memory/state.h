/*
 * A struct layerfs_memory, for the files that implement <layerfs/memory.h>.
 *
 * Two things can differ from the current snapshot: a page's bytes, and its mapping. The bytes
 * decide what a capture stores; the mapping, what the page falls back to when it is dropped.
 */
#pragma once

#include <stdatomic.h>

#include <layerfs/memory.h>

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
int memory_pages_of(const struct layerfs_memory *memory, size_t offset, size_t len,
		    struct page_range *range, struct layerfs_error *err);

/* All of these need the lock. */

/* -EBUSY during a capture. Otherwise it brings the marks up to date. */
int memory_prepare(struct layerfs_memory *memory, struct layerfs_error *err);
size_t memory_budget(const struct layerfs_memory *memory);
struct composition memory_composition(const struct layerfs_memory *memory,
				      const struct backing *backing);
/* New mappings do not inherit what the options ask for. */
void memory_advise(const struct layerfs_memory *memory, struct page_range range);

/* What may differ from @mapped, as the kernel has it. */
int memory_scan(struct layerfs_memory *memory, struct changes *changes, struct layerfs_error *err);
/* What may differ from @current: the written and the zeroed pages. It leaves the marks set. */
int memory_changes(struct layerfs_memory *memory, struct changes *changes,
		   struct layerfs_error *err);
/* Adds those of @pages whose bytes are not known to be @current's. Returns 0 or -ENOMEM. */
int memory_find_differing(struct layerfs_memory *memory, const page_set *pages,
			  page_set *differing);
/* Takes @changes off the marks and the discarded pages, or puts them back. */
void memory_forget(struct layerfs_memory *memory, const struct changes *changes);
void memory_remember(struct layerfs_memory *memory, const struct changes *changes);

/* Whether @more mappings stay within @budget. It counts them anew before it says no. */
bool memory_has_room(struct layerfs_memory *memory, size_t more, size_t budget);
/* Adds the pages that @mapped and @target map differently. Returns 0 or -ENOMEM. */
int memory_diff(const struct layerfs_memory *memory, const struct backing *target, page_set *pages);
/* How many mappings composing @pages from @plan can add. */
size_t mappings_needed(const struct plan *plan, const page_set *pages);
/* Makes @target both mapped and current, and takes it. */
void memory_adopt(struct layerfs_memory *memory, struct backing *target);

/* Maps the current snapshot at @pages. A failure leaves each page as it was, or mapped. */
int memory_remap(struct layerfs_memory *memory, const page_set *pages, struct layerfs_error *err);
/* Maps all of @target anew, and takes it, always. */
int memory_compose(struct layerfs_memory *memory, struct backing *target,
		   struct layerfs_error *err);
/* Gives the memory the bytes and mappings of @target, which may be the current one. Takes it. */
int memory_move(struct layerfs_memory *memory, struct backing *target, struct layerfs_error *err);
/* The pages fall back to their mappings. False if the kernel refuses, as it does locked pages. */
bool memory_drop(struct layerfs_memory *memory, const page_set *pages);

/* Written pages, packed. Release them with munmap(). */
struct page_copy {
	uint8_t *bytes;
	size_t len;
};

/*
 * Copies the written pages, and has all of @changes fall back to their present bytes. Returns 1,
 * or 0 without doing either if they are too scattered for the budget of mappings.
 */
int memory_copy_changes(struct layerfs_memory *memory, const struct changes *changes,
			const run_list *runs, struct page_copy *copy, struct layerfs_error *err);
/* Right after a capture: gives back all the RAM. */
int memory_release(struct layerfs_memory *memory, struct layerfs_error *err);
