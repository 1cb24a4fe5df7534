/* layerfs_diff(): the pages in which two stacks differ, as ranges of their files' bytes. */
#include <layerfs/inspect.h>

#include "layers/read/diff.h"
#include "layers/read/snapshot.h"

struct ranges {
	int (*visit)(void *context, uint64_t offset, uint64_t length);
	void *context;
	uint64_t common, longest; /* the lengths of the two files */
	bool reached_end;
};

/* One that reaches the end of the shorter file goes on to the end of the longer. */
static int visit_pages(void *context, uint64_t page, uint64_t count)
{
	struct ranges *ranges = context;
	uint64_t start = MIN(page * PAGE_BYTES, ranges->common), end = (page + count) * PAGE_BYTES;

	if (ranges->reached_end)
		return 0;
	ranges->reached_end = end >= ranges->common;
	end = ranges->reached_end ? ranges->longest : end;
	return end > start ? ranges->visit(ranges->context, start, end - start) : 0;
}

int layerfs_diff(struct layerfs_snapshot *a, struct layerfs_snapshot *b, const char *file,
		 int (*visit)(void *context, uint64_t offset, uint64_t length), void *context,
		 struct layerfs_error *err)
{
	uint64_t size_a = 0, size_b = 0;
	const bool in_a = layerfs_snapshot_file_size(a, file, &size_a, err) == 0;
	const bool in_b = layerfs_snapshot_file_size(b, file, &size_b, err) == 0;
	struct ranges ranges = { visit, context, MIN(size_a, size_b), MAX(size_a, size_b), false };
	const struct stack *of_a, *of_b;
	int ret = in_a || in_b ? 0 : -ENOENT;

	if (in_a && in_b)
		ret = snapshot_stack(a, file, &of_a, err) ?: snapshot_stack(b, file, &of_b, err) ?:
			stack_diff(of_a, of_b, visit_pages, &ranges, BLOB_WAIT, err);
	return ret != 0 ? ret : visit_pages(&ranges, pages_in(ranges.common), 0);
}
