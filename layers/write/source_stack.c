#include "layers/write/source_stack.h"

#include "layers/read/diff.h"
#include "layers/read/reader.h"

struct stack_source {
	struct runs_source list;
	const struct stack *stack;
	uint64_t end; /* page */
	bool demand_checksums;
	ARRAY(struct source_run) runs;
	struct reader *readers[PIPELINE_MAX_THREADS];
};

static int load(struct page_source *source, struct page_batch *batch, unsigned thread,
		struct layerfs_error *err)
{
	struct stack_source *from = CONTAINER_OF(source, struct stack_source, list.source);
	struct reader **reader = &from->readers[thread];
	uint64_t pages[BATCH_PAGES];
	size_t count = 0, excess = from->end * PAGE_BYTES - source->length;
	int ret;

	if (!*reader && reader_new(BLOB_WAIT, reader, err) < 0)
		return -ENOMEM;
	if (from->demand_checksums)
		reader_demand_checksums(*reader);
	for (size_t i = 0; i < batch->run_count; i++)
		for (uint64_t n = 0; !batch->runs[i].zero && n < batch->runs[i].count; n++)
			pages[count++] = batch->runs[i].page + n;
	reader_mode(*reader)->ahead = MAX_AHEAD_PAGES;
	ret = reader_gather(*reader, from->stack, batch->buffer, pages, count, err);
	/* A source that is shorter than its stack may end within a page. */
	if (count > 0 && pages[count - 1] + 1 == from->end)
		memset(batch->buffer + count * PAGE_BYTES - excess, 0, excess);
	return ret;
}

static void release(struct page_source *source)
{
	struct stack_source *from = CONTAINER_OF(source, struct stack_source, list.source);

	for (size_t i = 0; i < PIPELINE_MAX_THREADS; i++)
		reader_free(from->readers[i]);
	free(from->runs.items);
	free(from);
}

static int add_run(void *context, uint64_t page, uint64_t count)
{
	struct stack_source *from = context;

	if (page >= from->end)
		return 0;
	return array_push(
		&from->runs,
		(struct source_run){ .page = page, .count = MIN(count, from->end - page) });
}

static int add_runs_of(struct stack_source *from, const bool *layers)
{
	for (size_t i = 0; i < from->stack->run_count; i++) {
		const struct stack_run *run = &from->stack->runs[i];

		if (layers[run->layer] &&
		    array_push(&from->runs, (struct source_run){ run->page, run->count,
								 run->kind == EXTENT_ZERO }) < 0)
			return -ENOMEM;
	}
	return 0;
}

int stack_source_new(const struct stack *stack, uint64_t length,
		     const struct stack_source_options *options, struct page_source **source,
		     struct layerfs_error *err)
{
	const struct stack *base = options && options->base ? options->base : &(struct stack){ 0 };
	struct stack_source *from = calloc(1, sizeof(*from));
	int ret;

	if (!from)
		return error_no_memory(err);
	from->stack = stack;
	from->end = pages_in(length);
	from->demand_checksums = options && options->demand_checksums;
	ret = options && options->only_layers
		      ? add_runs_of(from, options->only_layers)
		      : stack_diff(stack, base, add_run, from, BLOB_WAIT, err);
	if (ret < 0) {
		release(&from->list.source);
		return ret == -ENOMEM ? error_no_memory(err) : ret;
	}
	runs_source_init(&from->list, length, from->runs.items, from->runs.count, NULL);
	from->list.source.load = load;
	from->list.source.free = release;
	*source = &from->list.source;
	return 0;
}
