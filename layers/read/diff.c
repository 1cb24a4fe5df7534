#include "layers/read/diff.h"

#define HASHES_AT_ONCE ((size_t)256)

struct differences {
	int (*visit)(void *context, uint64_t page, uint64_t count);
	void *context;
	uint64_t page, count; /* the range that is still growing */
};

static int flush(struct differences *found)
{
	return found->count ? found->visit(found->context, found->page, found->count) : 0;
}

static int note_difference(struct differences *found, uint64_t page, uint64_t count)
{
	int ret = 0;

	if (found->page + found->count != page) {
		ret = flush(found);
		found->page = page;
		found->count = 0;
	}
	found->count += count;
	return ret;
}

/* Where a stack takes its pages from, up to @end. */
struct origin {
	const struct layer *layer; /* NULL for zeros */
	uint64_t data_page, end;
};

/* @position is that of a run at or before @page, and moves on with it. */
static struct origin origin_at(const struct stack *stack, size_t *position, uint64_t page)
{
	for (; *position < stack->run_count; ++*position) {
		const struct stack_run *run = &stack->runs[*position];

		if (run->page + run->count <= page || run->kind == EXTENT_ZERO)
			continue;
		if (run->page > page)
			return (struct origin){ .end = run->page };
		return (struct origin){ stack_run_source(stack, run),
					run->data_page + (page - run->page),
					run->page + run->count };
	}
	return (struct origin){ .end = UINT64_MAX };
}

static int compare_hashes(struct differences *found, const struct stack *a, const struct stack *b,
			  uint64_t page, size_t count, const struct read_mode *mode,
			  struct layerfs_error *err)
{
	uint8_t of_a[HASHES_AT_ONCE][SHA256_BYTES], of_b[HASHES_AT_ONCE][SHA256_BYTES];
	int ret = stack_page_hashes(a, page, count, of_a, mode, err);

	if (ret == 0)
		ret = stack_page_hashes(b, page, count, of_b, mode, err);
	for (size_t i = 0; ret == 0 && i < count; i++)
		if (memcmp(of_a[i], of_b[i], SHA256_BYTES) != 0)
			ret = note_difference(found, page + i, 1);
	return ret;
}

int stack_diff(const struct stack *a, const struct stack *b,
	       int (*visit)(void *context, uint64_t page, uint64_t count), void *context,
	       const struct read_mode *mode, struct layerfs_error *err)
{
	struct differences found = { .visit = visit, .context = context };
	size_t in_a = 0, in_b = 0;
	int ret = 0;

	for (uint64_t page = 0, end; ret == 0 && page != UINT64_MAX; page = end) {
		struct origin from_a = origin_at(a, &in_a, page),
			      from_b = origin_at(b, &in_b, page);

		end = MIN(from_a.end, from_b.end);
		if (!from_a.layer || !from_b.layer) {
			if (from_a.layer || from_b.layer)
				ret = note_difference(&found, page, end - page);
		} else if (from_a.data_page != from_b.data_page ||
			   !id_equal(&from_a.layer->id, &from_b.layer->id)) {
			end = MIN(end, page + HASHES_AT_ONCE);
			ret = compare_hashes(&found, a, b, page, end - page, mode, err);
		}
	}
	return ret != 0 ? ret : flush(&found);
}
