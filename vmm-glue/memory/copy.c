/*
 * The copy that a capture in two steps makes of the written pages. The new snapshot cannot be
 * mapped once it exists, because the VM is running by then. So the copy is a file, and is mapped in
 * their place at once: a page that is dropped later falls back to what was captured. The file never
 * changes after that, since a forked child maps it too.
 */
#include "vmm-glue/memory/copy.h"

#include <fcntl.h>

#include "support/error.h"
#include "vmm-glue/compose/budget.h"
#include "vmm-glue/compose/kernel.h"
#include "vmm-glue/memory/mappings.h"
#include "vmm-glue/process/pages.h"
#include "vmm-glue/process/ranges.h"

/* Returns the file. */
static int make_copy(const struct layerfs_memory *memory, const page_set *written,
		     const run_list *runs, struct packed_pages *copy, struct layerfs_error *err)
{
	CLEANUP(closep) int fd = memfd_create(CAPTURE_COPY_NAME, MFD_CLOEXEC);
	size_t len = page_set_pages(written) * PAGE_BYTES;
	uint8_t *to = MAP_FAILED;
	int ret = 0;

	/* One call for all the pages is cheaper than a fault for each. */
	if (fd >= 0 && TEMP_FAILURE_RETRY(fallocate(fd, 0, 0, (off_t)len)) == 0)
		to = kernel_mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd,
				 0);
	if (to == MAP_FAILED)
		return error_errno(err, "cannot copy %s of changed pages", size_text(len).text);
	*copy = (struct packed_pages){ to, len };

	/* What the kernel reports may be protected, or be anything that was mapped over the memory.
	 */
	if (!memory->collect)
		ret = process_read(0, (uintptr_t)memory->address, runs->items, runs->count, to,
				   err);
	for (size_t i = 0; memory->collect && i < written->count; i++)
		to = mempcpy(to, memory_page(memory, written->items[i].page),
			     written->items[i].count * PAGE_BYTES);
	return ret < 0 ? ret : TAKE_FD(fd);
}

/* Maps @pages from @fd, where they lie packed, or zeros if that is -1. */
static int map_runs(struct layerfs_memory *memory, const page_set *pages, int fd,
		    struct layerfs_error *err)
{
	const struct composition composition = memory_composition(memory, memory->current);
	uint64_t offset = 0;

	for (size_t i = 0; i < pages->count; i++) {
		const struct page_range run = pages->items[i];

		if (fd < 0 ? compose_zeros(&composition, run) < 0
			   : kernel_mmap(memory_page(memory, run.page), run.count * PAGE_BYTES,
					 composition.prot,
					 composition.flags | MAP_PRIVATE | MAP_FIXED, fd,
					 offset) == MAP_FAILED)
			return error_errno(err, "cannot map the captured pages");
		budget_account(&memory->mappings, memory->mappings + 2);
		memory_advise(memory, run);
		offset += run.count * PAGE_BYTES;
	}
	return 0;
}

int memory_copy_changes(struct layerfs_memory *memory, const struct changes *changes,
			const run_list *runs, struct packed_pages *copy, struct layerfs_error *err)
{
	CLEANUP(array_freep)
	page_set captured = { 0 }, merged = { 0 }, stale = { 0 }, foreign = { 0 };
	CLEANUP(closep) int fd = -1;
	/* Half as many again, for a snapshot whose own mappings have used the budget up. */
	size_t budget = budget_allowance(memory->mappings) / 2 * 3, more;
	int ret;

	/* @merged are zeros by KSM's doing. @stale includes the last copy, which thereby goes. */
	if (page_set_unite(&captured, &changes->written) < 0 ||
	    page_set_unite(&captured, &changes->zeroed) < 0 ||
	    page_set_unite(&merged, &changes->zeroed) < 0 ||
	    page_set_subtract(&merged, &changes->foreign) < 0 ||
	    memory_diff(memory, memory->current, &stale) < 0 ||
	    page_set_unite(&stale, &changes->foreign) < 0 ||
	    page_set_subtract(&stale, &captured) < 0)
		return error_no_memory(err);
	more = 2 * (changes->written.count + merged.count) +
	       plan_count_mappings(&memory->current->plan, &stale);
	if (!memory_has_room(memory, more, budget))
		return 0;

	if (changes->written.count) {
		fd = make_copy(memory, &changes->written, runs, copy, err);
		if (fd < 0)
			return fd;
	}
	if (page_set_unite(&foreign, &captured) < 0 ||
	    page_set_unite(&memory->foreign, &stale) < 0 ||
	    page_set_unite(&memory->foreign, &captured) < 0 ||
	    page_set_unite(&memory->unsettled, &captured) < 0)
		return error_no_memory(err);
	/* Each step maps the bytes that are there already, so no failure changes one. */
	ret = memory_remap(memory, &stale, err);
	if (ret == 0)
		ret = map_runs(memory, &changes->written, fd, err);
	if (ret == 0)
		ret = map_runs(memory, &merged, -1, err);
	if (ret < 0)
		return ret;

	memory_adopt(memory, memory->current);
	page_set_replace(&memory->foreign, &foreign);
	page_set_replace(&memory->unsettled, &captured);
	return 1;
}
