#include "layers/write/merge.h"

#include "layers/write/source_stack.h"

/*
 * Each class of size has deltas 16 times as large as the last, and holds twice as many: a page is
 * stored again once for each class, and large deltas, which cost most to merge, wait longest.
 */
#define FIRST_CLASS_LAYERS ((size_t)16)
#define SIZE_STEP_BITS 4
/* A delta that gives at most one in so many of its pages is mostly overwritten. */
#define OVERWRITTEN_RATIO 4

enum {
	CLASS_OVERWRITTEN,
	CLASS_SMALLEST,
	CLASS_COUNT = CLASS_SMALLEST + 64 / SIZE_STEP_BITS,
};

static unsigned class_of(const struct layer *layer, uint64_t given_pages)
{
	unsigned class = CLASS_SMALLEST;

	if (layer->index.data_pages > 0 &&
	    given_pages * OVERWRITTEN_RATIO <= layer->index.data_pages)
		return CLASS_OVERWRITTEN;
	while (given_pages >>= SIZE_STEP_BITS)
		class ++;
	return class;
}

static size_t capacity_of(unsigned class)
{
	return FIRST_CLASS_LAYERS << (MAX(class, CLASS_SMALLEST) - CLASS_SMALLEST);
}

/* Returns how many it has chosen, or -ENOMEM. The bottom layer is shared, and so stays. */
static ssize_t choose(const struct stack *stack, bool *chosen)
{
	CLEANUP(freep) uint64_t *given = calloc(stack->layer_count, sizeof(*given));
	size_t members[CLASS_COUNT] = { 0 };
	ssize_t count = 0;

	if (!given)
		return -ENOMEM;
	for (size_t i = 0; i < stack->run_count; i++)
		if (stack->runs[i].kind != EXTENT_ZERO)
			given[stack->runs[i].layer] += stack->runs[i].count;
	for (size_t i = 1; i < stack->layer_count; i++)
		members[class_of(stack->layers[i], given[i])]++;
	for (size_t i = 1; i < stack->layer_count; i++) {
		const unsigned class = class_of(stack->layers[i], given[i]);

		chosen[i] = members[class] >= capacity_of(class);
		count += chosen[i];
	}
	/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
	return count;
}

/* No other layer gives those pages, so the new one may go on top, where it hides the chosen. */
static int write_merged(struct staging *staging, const struct writer_options *options,
			const bool *chosen, struct stack **merged, struct layerfs_error *err)
{
	const struct stack *stack = options->parent;
	const struct writer_options as_given = { .compression = options->compression,
						 .progress = options->progress,
						 .keeps_zero_runs = true };
	CLEANUP(source_freep) struct page_source *source = NULL;
	CLEANUP(layer_unrefp) struct layer *layer = NULL;
	int ret = stack_source_new(stack, stack->length,
				   &(struct stack_source_options){ .only_layers = chosen }, &source,
				   err);

	if (ret == 0)
		ret = writer_write(staging, source, &as_given, &layer, err);
	return ret ?: stack_extend(stack, layer, stack->length, merged, err);
}

static void fetch_chosen(const struct writer_options *options, const bool *chosen)
{
	for (size_t i = 0; i < options->parent->run_count; i++) {
		const struct stack_run *run = &options->parent->runs[i];

		if (chosen[run->layer] && run->kind != EXTENT_ZERO)
			options->fetcher->fetch(options->fetcher, options->name,
						(struct page_range){ run->page, run->count });
	}
}

int merge_old_deltas(struct staging *staging, const struct writer_options *options,
		     struct stack **merged, struct layerfs_error *err)
{
	CLEANUP(freep) bool *chosen = NULL;
	ssize_t count;
	int ret;

	*merged = NULL;
	if (options->parent->layer_count <= FIRST_CLASS_LAYERS)
		return 0;
	chosen = calloc(options->parent->layer_count, sizeof(*chosen));
	count = chosen ? choose(options->parent, chosen) : -ENOMEM;
	if (count <= 0)
		/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
		return count < 0 ? error_no_memory(err) : 0;
	ret = write_merged(staging, options, chosen, merged, err);
	if (ret != -EREMOTE || !options->fetcher)
		return ret;
	fetch_chosen(options, chosen);
	return write_merged(staging, options, chosen, merged, err);
}
