#include "vmm-glue/memory/reset.h"

#include <inttypes.h>

#include "support/error.h"
#include "vmm-glue/compose/budget.h"
#include "vmm-glue/compose/kernel.h"
#include "vmm-glue/memory/changes.h"
#include "vmm-glue/memory/mappings.h"

/* The pages stay resident and mapped, in the guest's page tables too. False for a bad one. */
static bool copy_back(struct layerfs_memory *memory, struct backing *target, const page_set *pages)
{
	for (size_t i = 0; i < pages->count; i++) {
		FOR_EACH_PIECE (piece, &target->plan, &pages->items[i]) {
			uint8_t *to = memory_page(memory, piece.page);
			const uint8_t *from;

			if (piece.source == SOURCE_ZERO) {
				memset(to, 0, piece.count * PAGE_BYTES);
				continue;
			}
			from = backing_pristine(target, &piece);
			if (!from)
				return false;
			memcpy(to, from, piece.count * PAGE_BYTES);
		}
	}
	return true;
}

bool memory_drop(struct layerfs_memory *memory, const page_set *pages)
{
	for (size_t i = 0; i < pages->count; i++)
		if (kernel_madvise(memory_page(memory, pages->items[i].page),
				   pages->items[i].count * PAGE_BYTES, MADV_DONTNEED) < 0)
			return false;
	return true;
}

static bool remap(struct layerfs_memory *memory, const struct backing *target,
		  const page_set *pages)
{
	const struct composition composition = memory_composition(memory, target);
	/* The budget may have shrunk since the plan was made to fit it. */
	size_t budget = memory_budget(memory), more = plan_count_mappings(&target->plan, pages);

	if (!memory_has_room(memory, more, MAX(budget, target->plan.segments.count)) ||
	    compose_pages(&composition, pages, NULL) < 0)
		return false;
	budget_account(&memory->mappings, memory->mappings + more);
	for (size_t i = 0; i < pages->count; i++)
		memory_advise(memory, pages->items[i]);
	return true;
}

/* @changes is against @mapped, and is used up. False leaves the memory half done. */
static bool move_pages(struct layerfs_memory *memory, struct backing *target,
		       struct changes *changes, bool by_copying)
{
	page_set *remapped = &changes->foreign, *dirty = &changes->written;
	CLEANUP(array_freep) page_set differing = { 0 };

	if (memory_diff(memory, target, &differing) < 0 ||
	    page_set_unite(remapped, &differing) < 0 ||
	    page_set_unite(remapped, &changes->unmapped) < 0 ||
	    page_set_unite(dirty, &changes->zeroed) < 0 || page_set_subtract(dirty, remapped) < 0)
		return false;
	if (!remap(memory, target, remapped))
		return false;
	return by_copying ? copy_back(memory, target, dirty) : memory_drop(memory, dirty);
}

static bool move_untracked(struct layerfs_memory *memory, struct backing *target)
{
	CLEANUP(changes_free) struct changes changes = { 0 };

	return memory_ask_kernel(memory, &changes, NULL) == 0 &&
	       move_pages(memory, target, &changes, false);
}

static bool move_tracked(struct layerfs_memory *memory, struct backing *target)
{
	CLEANUP(changes_free) struct changes changes = { 0 };
	int ret = memory_changes(memory, &changes, NULL);

	memory_forget(memory, &changes);
	return ret == 0 && move_pages(memory, target, &changes, true);
}

int memory_move(struct layerfs_memory *memory, struct backing *target, struct layerfs_error *err)
{
	bool moved =
		memory->collect ? move_tracked(memory, target) : move_untracked(memory, target);

	/* Whatever keeps the short way from working, mapping everything anew is right. */
	if (!moved)
		return memory_compose(memory, target, err);
	memory_adopt(memory, target);
	return 0;
}

static bool maps_only_current(const struct layerfs_memory *memory)
{
	return memory->mapped == memory->current && memory->foreign.count == 0 &&
	       memory->discarded.count == 0;
}

static bool reset_by_copying(struct layerfs_memory *memory)
{
	CLEANUP(changes_free) struct changes changes = { 0 };

	if (marks_list(memory->marks, &changes.written) < 0 ||
	    !copy_back(memory, memory->current, &changes.written))
		return false;
	memory_forget(memory, &changes);
	return true;
}

int layerfs_memory_reset(struct layerfs_memory *memory, struct layerfs_error *err)
{
	LOCK_SCOPE(&memory->lock);
	int ret = memory_prepare(memory, err);

	if (ret < 0)
		return ret;
	if (memory->collect && maps_only_current(memory) && reset_by_copying(memory))
		return 0;
	return memory_move(memory, memory->current, err);
}

int memory_restore_file(struct layerfs_memory *memory, struct snapshot_file *opened,
			struct layerfs_error *err)
{
	LOCK_SCOPE(&memory->lock);
	CLEANUP(snapshot_file_freep) struct snapshot_file *file = opened;
	int ret = memory_prepare(memory, err);
	struct backing *target;

	if (ret < 0)
		return ret;
	if (file->length != memory->size)
		return error_set(err, -EINVAL, "%s has %" PRIu64 " bytes, but this memory has %zu",
				 file->path, file->length, memory->size);
	ret = backing_new(TAKE_PTR(file), memory_budget(memory), &target, err);
	if (ret < 0)
		return ret;
	memory->made_base = false;
	return memory_move(memory, target, err);
}

int layerfs_memory_restore(struct layerfs_memory *memory, const char *path,
			   struct layerfs_error *err)
{
	struct snapshot_file *file;
	int ret = snapshot_file_open(path, &file, err);

	return ret < 0 ? ret : memory_restore_file(memory, file, err);
}
