#include "vmm-glue/compose/plan.h"

int plan_uniform(struct plan *plan, uint32_t source, uint64_t page, uint64_t count)
{
	struct segment all = {
		.page = page, .count = count, .source_page = page, .source = source
	};

	plan->segments.count = 0;
	plan->sources.count = 0;
	while (plan->sources.count < SOURCE_FIRST_LAYER)
		if (array_push(&plan->sources, (struct plan_source){ "" }) < 0)
			return -ENOMEM;
	return count ? array_push(&plan->segments, all) : 0;
}

void plan_free(struct plan *plan)
{
	free(plan->segments.items);
	free(plan->sources.items);
	*plan = (struct plan){ 0 };
}

bool plan_source_is_bottom(const struct plan *plan, uint32_t source)
{
	return source >= SOURCE_FIRST_LAYER &&
	       strcmp(strrchr(plan->sources.items[source].path, '/'), "/flat") == 0;
}

static size_t find_segment(const struct plan *plan, uint64_t page)
{
	const struct segment *segments = plan->segments.items;
	size_t first = 0;

	/* Without a branch to mispredict: a reset does this for every page that it copies. */
	for (size_t count = plan->segments.count; count > 1; count -= count / 2)
		first += segments[first + count / 2].page <= page ? count / 2 : 0;
	return first;
}

static struct segment clip(struct segment segment, uint64_t page, uint64_t end)
{
	uint64_t start = MAX(page, segment.page);

	segment.count = MIN(end, segment_end(&segment)) - start;
	segment.source_page += start - segment.page;
	segment.page = start;
	return segment;
}

struct segment plan_piece(const struct plan *plan, uint64_t page, uint64_t end)
{
	if (page >= end)
		return (struct segment){ .page = end };
	return clip(plan->segments.items[find_segment(plan, page)], page, end);
}

void plan_crop(struct plan *plan, uint64_t page, uint64_t count)
{
	size_t first = find_segment(plan, page), last = find_segment(plan, page + count - 1);

	for (size_t i = first; i <= last; i++)
		plan->segments.items[i - first] = clip(plan->segments.items[i], page, page + count);
	plan->segments.count = last - first + 1;
}

struct candidate {
	uint64_t pages;
	size_t position;
};

static int shortest_first(const void *left, const void *right)
{
	const struct candidate *a = left, *b = right;

	if (a->pages != b->pages)
		return a->pages < b->pages ? -1 : 1;
	return (a->position > b->position) - (a->position < b->position);
}

/* Makes one segment of SOURCE_FLAT of each row of two or more chosen ones. */
static void merge_chosen(segment_list *segments, const bool *chosen)
{
	size_t kept = 0;

	for (size_t i = 0; i < segments->count; i++) {
		if (i > 0 && chosen[i] && chosen[i - 1]) {
			struct segment *row = &segments->items[kept - 1];

			row->count += segments->items[i].count;
			row->source = SOURCE_FLAT;
			row->source_page = row->page;
		} else {
			segments->items[kept++] = segments->items[i];
		}
	}
	segments->count = kept;
}

int plan_limit(struct plan *plan, size_t budget)
{
	CLEANUP(freep) struct candidate *candidates = NULL;
	CLEANUP(freep) bool *chosen = NULL;
	size_t count = plan->segments.count, left = count;

	if (count <= MAX(budget, 1))
		return 0;
	candidates = calloc(count, sizeof(*candidates));
	chosen = calloc(count + 1, sizeof(*chosen));
	if (!candidates || !chosen)
		/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
		return -ENOMEM;
	for (size_t i = 0; i < count; i++)
		candidates[i] = (struct candidate){ plan->segments.items[i].count, i };
	array_sort(candidates, count, sizeof(*candidates), shortest_first);

	/* The shortest lose the least sharing. Each saves a mapping for each chosen neighbour. */
	for (size_t i = 0; i < count && left > budget; i++) {
		size_t at = candidates[i].position;

		chosen[at] = true;
		left -= (size_t)(at > 0 && chosen[at - 1]) + (size_t)chosen[at + 1];
	}
	merge_chosen(&plan->segments, chosen);
	return 0;
}

int plan_zeros(const struct plan *plan, page_set *zeros)
{
	for (size_t i = 0; i < plan->segments.count; i++) {
		const struct segment *segment = &plan->segments.items[i];

		if (segment->source == SOURCE_ZERO &&
		    page_set_add(zeros, segment->page, segment->count) < 0)
			return -ENOMEM;
	}
	return 0;
}

int plan_diff(const struct plan *a, const struct plan *b, bool same_flat, page_set *differing)
{
	for (size_t i = 0, j = 0; i < a->segments.count && j < b->segments.count;) {
		const struct segment *x = &a->segments.items[i], *y = &b->segments.items[j];
		uint64_t page = MAX(x->page, y->page), end = MIN(segment_end(x), segment_end(y));
		bool same;

		if (x->source < SOURCE_FIRST_LAYER || y->source < SOURCE_FIRST_LAYER)
			same = x->source == y->source && (x->source == SOURCE_ZERO || same_flat);
		else
			same = x->source_page + y->page == y->source_page + x->page &&
			       strcmp(a->sources.items[x->source].path,
				      b->sources.items[y->source].path) == 0;
		if (!same && page_set_add(differing, page, end - page) < 0)
			return -ENOMEM;
		i += segment_end(x) == end;
		j += segment_end(y) == end;
	}
	return 0;
}

size_t plan_count_mappings(const struct plan *plan, const page_set *pages)
{
	/* Each run may also split a mapping in two. */
	size_t count = pages->count;

	for (size_t i = 0; i < pages->count; i++) {
		FOR_EACH_PIECE (piece, plan, &pages->items[i]) {
			count++;
		}
	}
	return count;
}

void plan_evict(const struct plan *plan, const struct snapshot_file *file, bool with_bottom)
{
	bool uses_flat = false;

	for (size_t i = 0; i < plan->segments.count; i++)
		uses_flat |= plan->segments.items[i].source == SOURCE_FLAT;
	if (uses_flat)
		posix_fadvise(file->fd, 0, 0, POSIX_FADV_DONTNEED);

	for (uint32_t i = SOURCE_FIRST_LAYER; i < plan->sources.count; i++) {
		CLEANUP(closep) int fd = -1;

		if (with_bottom || !plan_source_is_bottom(plan, i))
			fd = mount_open(file->mount, plan->sources.items[i].path, 0);
		if (fd >= 0)
			posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
	}
}
