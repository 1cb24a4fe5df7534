#include "vmm-glue/remap/view.h"

#include "support/error.h"
#include "vmm-glue/compose/compose.h"
#include "vmm-glue/process/pages.h"

/* The kernel reads no more for one MADV_WILLNEED than its readahead would. */
#define PREFETCH_PAGES 32
#define COMPARED_AT_ONCE 64

static size_t mapped_bytes(const struct snapshot_view *view)
{
	return pages_in(view->file->length) * PAGE_BYTES;
}

int view_open(struct snapshot_view *view, const struct snapshot_file *file, const struct plan *plan,
	      struct page_range range, struct layerfs_error *err)
{
	struct composition composition = {
		.prot = PROT_READ, .advice = 1U << MADV_RANDOM, .plan = plan, .file = file
	};
	void *bytes;

	view->file = file;
	bytes = kernel_mmap(NULL, mapped_bytes(view), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1,
			    0);
	if (bytes == MAP_FAILED)
		return error_errno(err, "cannot map %s", file->path);
	view->bytes = bytes;
	composition.origin = (uintptr_t)bytes;
	return compose_range(&composition, range, err);
}

void view_close(struct snapshot_view *view)
{
	if (view->bytes)
		kernel_munmap(TAKE_PTR(view->bytes), mapped_bytes(view));
}

void view_prefetch(const struct snapshot_view *view, const page_set *pages)
{
	for (size_t i = 0; i < pages->count; i++) {
		const uint64_t end = range_end(&pages->items[i]);

		for (uint64_t page = pages->items[i].page; page < end; page += PREFETCH_PAGES)
			kernel_madvise(view->bytes + page * PAGE_BYTES,
				       MIN(end - page, PREFETCH_PAGES) * PAGE_BYTES, MADV_WILLNEED);
	}
}

static int find_cached(const struct snapshot_view *view, page_set *cached)
{
	const size_t len = mapped_bytes(view);
	uint8_t *states = malloc(len / PAGE_BYTES);
	void *flat = kernel_mmap(NULL, len, PROT_NONE, MAP_PRIVATE, view->file->fd, 0);
	int ret = states && flat != MAP_FAILED && mincore(flat, len, states) == 0 ? 0 : -ENOMEM;

	for (uint64_t page = 0; ret == 0 && page < len / PAGE_BYTES; page++)
		if (states[page] & 1)
			ret = page_set_add(cached, page, 1);
	if (flat != MAP_FAILED)
		kernel_munmap(flat, len);
	free(states);
	return ret;
}

int view_inherit_cache(const struct snapshot_view *view, const page_set *pages, page_set *cached)
{
	if (find_cached(view, cached) < 0 || page_set_intersect(cached, pages) < 0)
		return -ENOMEM;
	view_prefetch(view, cached);
	for (size_t i = 0; i < cached->count; i++)
		process_fault_in(view->bytes + cached->items[i].page * PAGE_BYTES,
				 cached->items[i].count);
	return 0;
}

struct batch {
	struct source_run runs[COMPARED_AT_ONCE];
	size_t count;
	uint64_t pages;
	uint8_t bytes[COMPARED_AT_ONCE * PAGE_BYTES];
};

static int compare_batch(const struct snapshot_view *view, pid_t pid, uint64_t origin,
			 struct batch *batch, page_set *equal)
{
	const size_t count = TAKE_VALUE(batch->count, 0);
	const uint8_t *theirs = batch->bytes;

	batch->pages = 0;
	if (count == 0 || process_read(pid, origin, batch->runs, count, batch->bytes, NULL) < 0)
		return 0;
	for (const struct source_run *run = batch->runs; run < batch->runs + count; run++) {
		const uint8_t *ours = view->bytes + run->page * PAGE_BYTES;
		const uint64_t readable = process_fault_in(ours, run->count);

		for (uint64_t i = 0; i < readable; i++)
			if (memcmp(ours + i * PAGE_BYTES, theirs + i * PAGE_BYTES, PAGE_BYTES) ==
				    0 &&
			    page_set_add(equal, run->page + i, 1) < 0)
				return -ENOMEM;
		theirs += run->count * PAGE_BYTES;
	}
	return 0;
}

int view_find_equal(const struct snapshot_view *view, pid_t pid, uint64_t origin,
		    const page_set *pages, page_set *equal)
{
	CLEANUP(freep) struct batch *batch = malloc(sizeof(*batch));

	if (!batch)
		return -ENOMEM;
	batch->count = batch->pages = 0;
	for (size_t i = 0; i < pages->count; i++) {
		for (uint64_t page = pages->items[i].page; page < range_end(&pages->items[i]);) {
			const uint64_t count = MIN(range_end(&pages->items[i]) - page,
						   COMPARED_AT_ONCE - batch->pages);

			batch->runs[batch->count++] = (struct source_run){ page, count, false };
			batch->pages += count;
			page += count;
			if (batch->pages == COMPARED_AT_ONCE &&
			    compare_batch(view, pid, origin, batch, equal) < 0)
				return -ENOMEM; /* NOLINT(clang-analyzer-unix.Malloc) */
		}
	}
	/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
	return compare_batch(view, pid, origin, batch, equal);
}
