#include "vmm-glue/memory/release.h"

#include <sys/mman.h>

#include "layers/control.h"
#include "support/error.h"
#include "vmm-glue/compose/budget.h"
#include "vmm-glue/memory/changes.h"
#include "vmm-glue/memory/mappings.h"
#include "vmm-glue/memory/reset.h"
#include "vmm-glue/process/pages.h"

/* The base stays for the next clone, unless it is this VM's own. */
static void evict(const struct layerfs_memory *memory)
{
	plan_evict(&memory->current->plan, memory->current->file, memory->made_base);
}

int memory_release(struct layerfs_memory *memory, struct layerfs_error *err)
{
	int ret;

	control_idle(memory->current->file->fd);
	/* This frees the page tables too, and unmaps the shared pages. */
	ret = memory_compose(memory, memory->current, err);

	backing_drop_views(memory->current);
	evict(memory);
	return ret;
}

/* The pages that may not equal the current snapshot, and so must stay as they are. */
static int find_hot(struct layerfs_memory *memory, page_set *hot, struct layerfs_error *err)
{
	CLEANUP(changes_free) struct changes changes = { 0 };
	CLEANUP(array_freep) page_set zeros = { 0 };
	int ret = memory_changes(memory, &changes, err);

	if (ret < 0)
		return ret;
	ret = memory->collect ? page_set_unite(hot, &changes.written)
			      : memory_find_differing(memory, &changes.written, hot);
	backing_drop_views(memory->current);
	if (ret < 0 || plan_zeros(&memory->current->plan, &zeros) < 0 ||
	    page_set_subtract(&changes.zeroed, &zeros) < 0 ||
	    page_set_unite(hot, &changes.zeroed) < 0)
		return error_no_memory(err);
	return 0;
}

/* Leaves out the shortest runs of @pages until there are mappings enough for the rest. */
static void fit_into_budget(const struct layerfs_memory *memory, page_set *pages)
{
	/* The runs that a capture has mapped are replaced, not added to. */
	size_t budget = budget_allowance(memory->mappings) + 2 * memory->unsettled.count;

	for (uint64_t shortest = 2;
	     pages->count &&
	     memory->mappings + plan_count_mappings(&memory->current->plan, pages) > budget;
	     shortest *= 2)
		page_set_drop_shorter(pages, shortest);
}

/* Adds those of @pages that the current snapshot can serve now. */
static int find_readable(struct layerfs_memory *memory, const page_set *pages, page_set *readable)
{
	for (size_t i = 0; i < pages->count; i++) {
		FOR_EACH_PIECE (piece, &memory->current->plan, &pages->items[i]) {
			if ((piece.source == SOURCE_ZERO ||
			     backing_pristine(memory->current, &piece)) &&
			    page_set_add(readable, piece.page, piece.count) < 0)
				return -ENOMEM;
		}
	}
	return 0;
}

/* Maps the current snapshot at @pages, and keeps the bytes of the written ones in @kept. */
static int remap_keeping(struct layerfs_memory *memory, const page_set *pages,
			 const struct changes *kept, struct layerfs_error *err)
{
	CLEANUP(freep) uint8_t *bytes = malloc(page_set_pages(&kept->written) * PAGE_BYTES + 1);
	CLEANUP(array_freep) run_list runs = { 0 };
	const uint8_t *from = bytes;
	int ret;

	if (!bytes || changes_to_runs(kept, &runs) < 0)
		return error_no_memory(err); /* NOLINT(clang-analyzer-unix.Malloc) */
	ret = process_read(0, (uintptr_t)memory->address, runs.items, runs.count, bytes, err);
	if (ret < 0)
		return ret;
	ret = memory_remap(memory, pages, err);
	for (size_t i = 0; i < runs.count; from += runs.items[i++].count * PAGE_BYTES) {
		uint8_t *to = memory_page(memory, runs.items[i].page);
		size_t len = runs.items[i].count * PAGE_BYTES;

		/* After a failure, a page that was not reached may still be protected. */
		if (ret < 0)
			mprotect(to, len, PROT_READ | PROT_WRITE);
		memcpy(to, from, len);
	}
	return ret;
}

/*
 * Maps the current snapshot under the cold pages of @stale, and takes them off that set. So it
 * does with the hot ones that lie on a capture's copy: each would keep all of that in RAM.
 */
static int remap_stale(struct layerfs_memory *memory, page_set *stale, const page_set *hot,
		       const page_set *zeroed, struct layerfs_error *err)
{
	CLEANUP(array_freep) page_set pages = { 0 }, on_copy = { 0 };
	CLEANUP(changes_free) struct changes kept = { 0 };
	int ret;

	if (page_set_unite(&on_copy, &memory->unsettled) < 0 ||
	    page_set_intersect(&on_copy, hot) < 0 || page_set_subtract(&on_copy, zeroed) < 0 ||
	    find_readable(memory, &on_copy, &kept.written) < 0 ||
	    page_set_unite(&pages, stale) < 0 || page_set_subtract(&pages, hot) < 0 ||
	    page_set_unite(&pages, &kept.written) < 0)
		return error_no_memory(err);
	fit_into_budget(memory, &pages);
	if (page_set_intersect(&kept.written, &pages) < 0)
		return error_no_memory(err);
	ret = remap_keeping(memory, &pages, &kept, err);
	backing_drop_views(memory->current);
	if (ret == 0 && page_set_subtract(stale, &pages) < 0)
		return error_no_memory(err);
	return ret;
}

/* No failure can change a byte. */
static int trim(struct layerfs_memory *memory, const page_set *hot, struct layerfs_error *err)
{
	CLEANUP(changes_free) struct changes changes = { 0 };
	CLEANUP(array_freep) page_set stale = { 0 };
	page_set *idle = &changes.written;
	int ret = memory_ask_kernel(memory, &changes, err);

	if (ret < 0)
		return ret;
	if (memory_diff(memory, memory->current, &stale) < 0 ||
	    page_set_unite(&stale, &changes.foreign) < 0 || page_set_subtract(idle, &stale) < 0 ||
	    page_set_subtract(idle, hot) < 0)
		return error_no_memory(err);
	memory_drop(memory, idle);
	ret = remap_stale(memory, &stale, hot, &changes.zeroed, err);

	memory_adopt(memory, memory->current);
	page_set_replace(&memory->foreign, &stale);
	return ret;
}

int layerfs_memory_trim(struct layerfs_memory *memory, struct layerfs_error *err)
{
	LOCK_SCOPE(&memory->lock);
	CLEANUP(array_freep) page_set hot = { 0 };
	int ret = memory_prepare(memory, err);

	if (ret == 0)
		ret = find_hot(memory, &hot, err);
	if (ret == 0)
		ret = trim(memory, &hot, err);
	if (ret == 0 && memory->current->file)
		evict(memory);
	return ret;
}

static bool map_zeros(struct layerfs_memory *memory, struct page_range range)
{
	const struct composition composition = memory_composition(memory, memory->mapped);
	size_t budget = budget_allowance(memory->mappings);

	/* Counting takes a while, so count again only after an eighth of the budget is spent. */
	if (!memory->crowded && memory->mappings + 2 > budget)
		memory->crowded = !memory_has_room(memory, 2 + budget / 8, budget);
	if (memory->crowded || compose_zeros(&composition, range) < 0)
		return false;
	budget_account(&memory->mappings, memory->mappings + 2);
	memory_advise(memory, range);
	return true;
}

/* Without a mapping to spare, the pages can be made right but not given back. */
static int write_zeros(struct layerfs_memory *memory, struct page_range range,
		       struct layerfs_error *err)
{
	uint8_t *start = memory_page(memory, range.page);

	if (memory->collect)
		marks_set(memory->marks, range);
	if (process_fault_in(start, range.count) < range.count)
		return error_errno(err, "cannot discard the pages at offset %#zx",
				   (size_t)(range.page * PAGE_BYTES));
	memset(start, 0, range.count * PAGE_BYTES);
	return 0;
}

int layerfs_memory_discard(struct layerfs_memory *memory, size_t offset, size_t len,
			   struct layerfs_error *err)
{
	LOCK_SCOPE(&memory->lock);
	struct page_range range;
	int ret = memory_pages_of(memory, offset, len, &range, err);

	if (ret < 0)
		return ret;
	if (offset % PAGE_BYTES != 0 || (len % PAGE_BYTES != 0 && offset + len != memory->size))
		return error_set(err, -EINVAL,
				 "cannot discard %zu bytes at offset %zu: not whole pages", len,
				 offset);
	if (range.count == 0)
		return 0;

	memory->touched = true;
	if (memory->collect) {
		if (page_set_add(&memory->foreign, range.page, range.count) < 0 ||
		    page_set_add(&memory->discarded, range.page, range.count) < 0)
			return error_no_memory(err);
		marks_clear(memory->marks, range);
	}
	return map_zeros(memory, range) ? 0 : write_zeros(memory, range, err);
}
