#include "layers/read/map_entry.h"

/*
 * A guest's memory has thousands of small holes. The bottom layer's flat file has them too, so they
 * need not each cost a mapping of their own.
 */
#define SMALL_HOLE_PAGES (2 * MIB / PAGE_BYTES)

/* The hole that lies before run number @next. */
static struct map_entry hole_at(const struct stack *stack, size_t next, uint64_t page)
{
	uint64_t start = next ? stack->runs[next - 1].page + stack->runs[next - 1].count : 0;
	uint64_t end = next < stack->run_count ? stack->runs[next].page : pages_in(stack->length);
	struct map_entry hole = { .count = end - page };

	if (stack->layer_count && end - start < SMALL_HOLE_PAGES &&
	    end <= pages_in(stack->layers[0]->index.length)) {
		hole.layer = stack->layers[0];
		hole.view = LAYER_FLAT;
		hole.source = page;
	}
	return hole;
}

struct map_entry map_entry_at(const struct stack *stack, uint64_t page)
{
	size_t number = stack_find(stack, page);
	const struct stack_run *run;
	struct map_entry entry = { 0 };

	if (number == stack->run_count || stack->runs[number].page > page)
		return hole_at(stack, number, page);
	run = &stack->runs[number];
	entry.count = run->page + run->count - page;
	if (run->kind == EXTENT_ZERO)
		return entry;

	entry.depth = run->kind == EXTENT_COPY ? 0 : run->layer;
	entry.layer = stack->layers[entry.depth];
	entry.view = entry.layer == stack->layers[0] ? LAYER_FLAT : LAYER_PACKED;
	if (run->kind == EXTENT_COPY) {
		const struct extent *copy = layer_find_extent(stack->layers[run->layer], page);

		entry.source = copy->source + (page - copy->page);
	} else {
		entry.source =
			entry.view == LAYER_FLAT ? page : run->data_page + (page - run->page);
	}
	return entry;
}

struct map_entry longest_map_entry_at(const struct stack *stack, uint64_t page)
{
	struct map_entry entry = map_entry_at(stack, page);

	while (page + entry.count < pages_in(stack->length)) {
		struct map_entry next = map_entry_at(stack, page + entry.count);

		if (next.layer != entry.layer ||
		    (next.layer && next.source != entry.source + entry.count))
			break;
		entry.count += next.count;
	}
	return entry;
}
