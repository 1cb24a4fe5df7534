#include "layers/read/piece.h"

/*
 * A guest's memory has thousands of small holes. The bottom layer's flat file has them too, so they
 * need not each cost a mapping of their own.
 */
#define SMALL_HOLE_PAGES (2 * MIB / PAGE_BYTES)

/* The hole that lies before run number @next. */
static struct piece hole_at(const struct stack *stack, size_t next, uint64_t page)
{
	uint64_t start = next ? stack->runs[next - 1].page + stack->runs[next - 1].count : 0;
	uint64_t end = next < stack->run_count ? stack->runs[next].page : pages_in(stack->length);
	struct piece hole = { .count = end - page };

	if (stack->layer_count && end - start < SMALL_HOLE_PAGES &&
	    end <= pages_in(stack->layers[0]->index.length)) {
		hole.layer = stack->layers[0];
		hole.view = LAYER_FLAT;
		hole.source = page;
	}
	return hole;
}

struct piece piece_at(const struct stack *stack, uint64_t page)
{
	size_t number = stack_find(stack, page);
	const struct stack_run *run;
	struct piece piece = { 0 };

	if (number == stack->run_count || stack->runs[number].page > page)
		return hole_at(stack, number, page);
	run = &stack->runs[number];
	piece.count = run->page + run->count - page;
	if (run->kind == EXTENT_ZERO)
		return piece;

	piece.depth = run->kind == EXTENT_COPY ? 0 : run->layer;
	piece.layer = stack->layers[piece.depth];
	piece.view = piece.layer == stack->layers[0] ? LAYER_FLAT : LAYER_PACKED;
	if (run->kind == EXTENT_COPY) {
		const struct extent *copy = layer_find_extent(stack->layers[run->layer], page);

		piece.source = copy->source + (page - copy->page);
	} else {
		piece.source =
			piece.view == LAYER_FLAT ? page : run->data_page + (page - run->page);
	}
	return piece;
}

struct piece longest_piece_at(const struct stack *stack, uint64_t page)
{
	struct piece piece = piece_at(stack, page);

	while (page + piece.count < pages_in(stack->length)) {
		struct piece next = piece_at(stack, page + piece.count);

		if (next.layer != piece.layer ||
		    (next.layer && next.source != piece.source + piece.count))
			break;
		piece.count += next.count;
	}
	return piece;
}
