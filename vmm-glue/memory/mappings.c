#include "vmm-glue/memory/mappings.h"

#include "support/vmas.h"
#include "vmm-glue/compose/anchor.h"
#include "vmm-glue/compose/budget.h"
#include "vmm-glue/compose/kernel.h"

size_t memory_budget(const struct layerfs_memory *memory)
{
	size_t asked = memory->options.max_mappings;

	return asked ? asked : budget_allowance(memory->mappings);
}

struct composition memory_composition(const struct layerfs_memory *memory,
				      const struct backing *backing)
{
	return (struct composition){ .origin = (uintptr_t)memory->address,
				     .prot = PROT_READ | PROT_WRITE,
				     .flags = MAP_NORESERVE,
				     .plan = &backing->plan,
				     .file = backing->file };
}

void memory_advise(const struct layerfs_memory *memory, struct page_range range)
{
	if (memory->options.flags & LAYERFS_MAP_MERGEABLE)
		kernel_madvise(memory_page(memory, range.page), range.count * PAGE_BYTES,
			       MADV_MERGEABLE);
}

bool memory_has_room(struct layerfs_memory *memory, size_t more, size_t budget)
{
	if (memory->mappings + more > budget && more <= budget)
		budget_account(&memory->mappings,
			       process_count_vmas(0, (uintptr_t)memory->address,
						  (uintptr_t)memory_page(memory, memory->pages))
				       ?: memory->mappings);
	return memory->mappings + more <= budget;
}

int memory_diff(const struct layerfs_memory *memory, const struct backing *target, page_set *pages)
{
	const struct snapshot_file *ours = memory->mapped->file, *theirs = target->file;

	if (target == memory->mapped)
		return 0;
	if (ours && theirs && ours->device != theirs->device)
		return page_set_add(pages, 0, memory->pages);
	return plan_diff(&memory->mapped->plan, &target->plan,
			 ours && theirs && ours->inode == theirs->inode, pages);
}

void memory_adopt(struct layerfs_memory *memory, struct backing *target)
{
	if (memory->mapped != target) {
		anchor_free(TAKE_PTR(memory->anchor));
		/* Without one, only those who look from outside miss something. */
		if (target->file && memory->pages)
			memory->anchor =
				anchor_create(target->file->fd, (uintptr_t)memory->address,
					      (uintptr_t)memory_page(memory, memory->pages), 0);
		if (memory->mapped != memory->current)
			backing_free(memory->mapped);
	}
	if (memory->current != target)
		backing_free(memory->current);
	memory->mapped = memory->current = target;
	memory->unsettled.count = 0;
	memory->foreign.count = 0;
	memory->crowded = false;
}

int memory_remap(struct layerfs_memory *memory, const page_set *pages, struct layerfs_error *err)
{
	struct composition composition = memory_composition(memory, memory->current);
	int ret;

	composition.piecewise = true;
	ret = compose_pages(&composition, pages, err);
	budget_account(&memory->mappings,
		       memory->mappings + plan_count_mappings(&memory->current->plan, pages));
	for (size_t i = 0; i < pages->count; i++)
		memory_advise(memory, pages->items[i]);
	return ret;
}

int memory_compose(struct layerfs_memory *memory, struct backing *target, struct layerfs_error *err)
{
	const struct composition composition = memory_composition(memory, target);
	const struct page_range all = { 0, memory->pages };
	int ret = compose_range(&composition, all, NULL);

	if (ret < 0) {
		backing_flatten(target);
		ret = compose_flat(&composition, all, err);
	}
	memory_advise(memory, all);
	budget_account(&memory->mappings, target->plan.segments.count);
	memory_adopt(memory, target);
	return ret;
}
