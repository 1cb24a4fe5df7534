#include "vmm-glue/memory/changes.h"

#include "support/bytes.h"
#include "support/error.h"
#include "vmm-glue/compose/budget.h"
#include "vmm-glue/process/pages.h"

static int check_idle(const struct layerfs_memory *memory, struct layerfs_error *err)
{
	if (memory->capturing)
		return error_set(err, -EBUSY,
				 "a capture of this memory is open; commit or abort it");
	return 0;
}

int memory_check_idle(struct layerfs_memory *memory, struct layerfs_error *err)
{
	LOCK_SCOPE(&memory->lock);

	return check_idle(memory, err);
}

int memory_prepare(struct layerfs_memory *memory, struct layerfs_error *err)
{
	int ret = check_idle(memory, err);

	return ret == 0 && memory->collect ? memory->collect(memory->collect_context, err) : ret;
}

int memory_ask_kernel(struct layerfs_memory *memory, struct changes *changes,
		      struct layerfs_error *err)
{
	const struct mapped_pages target = { .address = (uintptr_t)memory->address,
					     .count = memory->pages,
					     .plan = &memory->mapped->plan,
					     .file = memory->mapped->file };
	int ret = changes_find(&target, changes, err);

	if (ret == 0)
		budget_account(&memory->mappings, changes->mappings);
	return ret;
}

static int ask_against_current(struct layerfs_memory *memory, struct changes *changes,
			       struct layerfs_error *err)
{
	CLEANUP(array_freep) page_set stale = { 0 };
	int ret = memory_ask_kernel(memory, changes, err);

	if (ret < 0)
		return ret;
	if (changes->unmapped.count)
		return error_set(err, -EFAULT, "the memory was unmapped at offset %#zx; reset it",
				 (size_t)(changes->unmapped.items[0].page * PAGE_BYTES));
	/* A captured page may be mapped as @mapped says, and still not be the current snapshot's.
	 */
	if (page_set_unite(&stale, &memory->unsettled) < 0 ||
	    page_set_subtract(&stale, &changes->zeroed) < 0 ||
	    page_set_unite(&changes->written, &stale) < 0)
		return error_no_memory(err);
	return 0;
}

int memory_changes(struct layerfs_memory *memory, struct changes *changes,
		   struct layerfs_error *err)
{
	if (!memory->collect)
		return ask_against_current(memory, changes, err);
	if (marks_list(memory->marks, &changes->written) < 0 ||
	    page_set_unite(&changes->zeroed, &memory->discarded) < 0 ||
	    page_set_subtract(&changes->zeroed, &changes->written) < 0 ||
	    page_set_unite(&changes->foreign, &memory->foreign) < 0)
		return error_no_memory(err);
	return 0;
}

static int find_differing_in(struct layerfs_memory *memory, const struct segment *piece,
			     page_set *differing)
{
	const uint8_t *bytes = memory_page(memory, piece->page), *pristine = NULL;

	if (piece->source != SOURCE_ZERO)
		pristine = backing_pristine(memory->current, piece);
	if ((piece->source != SOURCE_ZERO && !pristine) ||
	    process_fault_in(bytes, piece->count) < piece->count)
		return page_set_add(differing, piece->page, piece->count);

	for (size_t at = 0; at < piece->count * PAGE_BYTES; at += PAGE_BYTES) {
		bool same = pristine ? memcmp(bytes + at, pristine + at, PAGE_BYTES) == 0
				     : bytes_are_zero(bytes + at, PAGE_BYTES);

		if (!same && page_set_add(differing, piece->page + at / PAGE_BYTES, 1) < 0)
			return -ENOMEM;
	}
	return 0;
}

int memory_find_differing(struct layerfs_memory *memory, const page_set *pages, page_set *differing)
{
	for (size_t i = 0; i < pages->count; i++) {
		FOR_EACH_PIECE (piece, &memory->current->plan, &pages->items[i]) {
			if (find_differing_in(memory, &piece, differing) < 0)
				return -ENOMEM;
		}
	}
	return 0;
}

int memory_mark_changed(struct layerfs_memory *memory, struct layerfs_error *err)
{
	CLEANUP(changes_free) struct changes changes = { 0 };
	CLEANUP(array_freep) page_set differing = { 0 };
	int ret = memory_ask_kernel(memory, &changes, err);

	if (ret < 0)
		return ret;
	/* Private is not enough: a reset leaves pages so. Zeros that are not mapped so are KSM's.
	 */
	if (page_set_subtract(&changes.zeroed, &changes.foreign) < 0 ||
	    page_set_unite(&changes.written, &changes.zeroed) < 0 ||
	    memory_find_differing(memory, &changes.written, &differing) < 0)
		return error_no_memory(err);
	marks_set_all(memory->marks, &differing);
	/* A page that was discarded has been written since, even with the snapshot's own bytes. */
	if (page_set_intersect(&changes.written, &memory->discarded) < 0)
		return error_no_memory(err);
	marks_set_all(memory->marks, &changes.written);
	return 0;
}

void memory_forget(struct layerfs_memory *memory, const struct changes *changes)
{
	if (!memory->collect)
		return;
	for (size_t i = 0; i < changes->written.count; i++)
		marks_clear(memory->marks, changes->written.items[i]);
	memory->discarded.count = 0;
}

void memory_remember(struct layerfs_memory *memory, const struct changes *changes)
{
	if (!memory->collect)
		return;
	marks_set_all(memory->marks, &changes->written);
	/* A mark needs no allocation. It costs only that the next capture reads those zeros. */
	if (page_set_unite(&memory->discarded, &changes->zeroed) < 0)
		marks_set_all(memory->marks, &changes->zeroed);
}

int layerfs_memory_track(struct layerfs_memory *memory, layerfs_collect_fn collect, void *context,
			 struct layerfs_error *err)
{
	LOCK_SCOPE(&memory->lock);
	CLEANUP(changes_free) struct changes changes = { 0 };
	int ret;

	if (!collect) {
		memory->collect = NULL;
		return 0;
	}
	if (memory->collect && (memory->collect != collect || memory->collect_context != context))
		return error_set(
			err, -EBUSY,
			"this memory's writes are tracked already; map it again for another VM");
	ret = check_idle(memory, err);
	if (ret == 0 && memory->touched)
		ret = ask_against_current(memory, &changes, err);
	if (ret < 0)
		return ret;
	if (!memory->marks)
		memory->marks = marks_new(memory->pages);
	if (!memory->marks || page_set_unite(&memory->foreign, &changes.foreign) < 0)
		return error_no_memory(err);

	memory->collect = collect;
	memory->collect_context = context;
	memory->discarded.count = 0;
	memory_remember(memory, &changes);
	return 0;
}

void layerfs_memory_mark(struct layerfs_memory *memory, size_t offset, size_t len)
{
	struct marks *marks = memory->marks;
	size_t mapped = memory->pages * PAGE_BYTES;
	struct page_range range;

	if (marks && offset < mapped &&
	    memory_pages_of(memory, offset, MIN(len, mapped - offset), &range, NULL) == 0)
		marks_set(marks, range);
}
