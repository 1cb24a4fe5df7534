#include "layers/read/stack.h"

#include <inttypes.h>

/* Until the copies are resolved, their data_page is a page of the base's file. */
typedef ARRAY(struct stack_run) run_list;

static uint64_t run_end(const struct stack_run *run)
{
	return run->page + run->count;
}

/* Appends what lies of @run within [start, end), if anything. There must be room. */
static void append_part(run_list *list, const struct stack_run *run, uint64_t start, uint64_t end)
{
	struct stack_run part = *run;

	start = MAX(start, run->page);
	end = MIN(end, run_end(run));
	if (start >= end)
		return;
	part.page = start;
	part.count = end - start;
	if (run->kind != EXTENT_ZERO)
		part.data_page += start - run->page;
	list->items[list->count++] = part;
}

static int overlay(const run_list *lower, const run_list *upper, run_list *out)
{
	uint64_t uncovered = 0;
	size_t below = 0;

	/* Each upper run splits at most one lower run in two. */
	if (array_reserve(out, lower->count + 2 * upper->count + 1) < 0)
		return -ENOMEM;
	for (size_t i = 0; i <= upper->count; i++) {
		uint64_t covered = i < upper->count ? upper->items[i].page : UINT64_MAX;

		for (; below < lower->count; below++) {
			append_part(out, &lower->items[below], uncovered, covered);
			if (run_end(&lower->items[below]) > covered)
				break;
		}
		if (i < upper->count) {
			out->items[out->count++] = upper->items[i];
			uncovered = run_end(&upper->items[i]);
		}
	}
	return 0;
}

static int runs_of_layer(const struct layer *layer, size_t position, run_list *out)
{
	if (array_reserve(out, layer->index.extent_count + 1) < 0)
		return -ENOMEM;
	for (size_t i = 0; i < layer->index.extent_count; i++) {
		const struct extent *extent = &layer->extents[i];

		out->items[out->count++] =
			(struct stack_run){ extent->page, extent->count, extent->source,
					    (uint32_t)position, extent->kind };
	}
	return 0;
}

/* By halves, so that E extents in L layers take E log L steps. */
static int resolve(struct layer *const *layers, size_t first, size_t count, run_list *out)
{
	CLEANUP(array_freep) run_list lower = { 0 }, upper = { 0 };

	if (count <= 1)
		return count ? runs_of_layer(layers[first], first, out) : 0;
	if (resolve(layers, first, count / 2, &lower) < 0 ||
	    resolve(layers, first + count / 2, count - count / 2, &upper) < 0)
		return -ENOMEM;
	return overlay(&lower, &upper, out);
}

static int resolve_copy(const struct stack *stack, struct stack_run *run, struct layerfs_error *err)
{
	const struct layer *layer = stack->layers[run->layer];
	const struct extent *source = layer_find_extent(stack->layers[0], run->data_page);

	if (!id_equal(&layer->index.base, &stack->layers[0]->id))
		return error_set(err, -EBADMSG,
				 "layer %s: it copies from layer %s, which is not the bottom layer",
				 id_hex(&layer->id).text, id_hex(&layer->index.base).text);
	if (!source || source->kind != EXTENT_DATA ||
	    run->data_page + run->count > source->page + source->count)
		return error_set(err, -EBADMSG,
				 "layer %s: the copy at offset %" PRIu64
				 " is not of data in its base",
				 id_hex(&layer->id).text, run->page * PAGE_BYTES);
	run->data_page = source->source + (run->data_page - source->page);
	return 0;
}

/* Takes @runs. The copies of layers from position @first_unresolved are yet to be resolved. */
static int set_runs(struct stack *stack, run_list *runs, size_t first_unresolved,
		    struct layerfs_error *err)
{
	stack->runs = TAKE_PTR(runs->items);
	stack->run_count = runs->count;
	for (size_t i = 0; stack->layer_count > 0 && i < stack->run_count; i++) {
		struct stack_run *run = &stack->runs[i];

		if (run->kind != EXTENT_ZERO)
			stack->data_pages += run->count;
		if (run->kind == EXTENT_COPY && run->layer >= first_unresolved &&
		    resolve_copy(stack, run, err) < 0)
			return -EBADMSG;
	}
	return 0;
}

static struct stack *stack_new(uint64_t length, size_t layers)
{
	struct stack *stack = calloc(1, sizeof(*stack) + layers * sizeof(struct layer *));

	if (stack) {
		stack->length = length;
		stack->layers = (struct layer **)(stack + 1);
	}
	return stack;
}

void stack_free(struct stack *stack)
{
	if (!stack)
		return;
	for (size_t i = 0; i < stack->layer_count; i++)
		layer_unref(stack->layers[i]);
	free(stack->runs);
	free(stack);
}

static int check_fits(const struct layer *layer, uint64_t length, struct layerfs_error *err)
{
	if (layer->index.length > length)
		return error_set(err, -EBADMSG,
				 "layer %s: it is longer than the file that it is in",
				 id_hex(&layer->id).text);
	return 0;
}

/*
 * A layer hides an earlier listing of itself, which only the bottom one can outlast, as the source
 * of copies. So this refuses nothing valid, and keeps the work in step with the stored bytes.
 */
static int check_no_repeats(const struct manifest_entry *file, struct layerfs_error *err)
{
	CLEANUP(array_freep) id_list deltas = { 0 };

	for (size_t i = 1; i < file->layer_count; i++)
		if (array_push(&deltas, file->layers[i]) < 0)
			return error_no_memory(err);
	id_list_sort(&deltas);
	if (deltas.count + 1 < file->layer_count)
		return error_set(err, -EBADMSG, "'%s' lists a layer twice", file->path);
	return 0;
}

int stack_open(struct layerfs_store *store, const struct manifest_entry *file, struct stack **out,
	       const struct read_mode *mode, struct layerfs_error *err)
{
	CLEANUP(stack_freep) struct stack *stack = stack_new(file->length, file->layer_count);
	CLEANUP(array_freep) run_list runs = { 0 };
	int ret = stack ? check_no_repeats(file, err) : error_no_memory(err);

	if (ret < 0)
		return ret;
	for (size_t i = 0; i < file->layer_count; i++) {
		ret = layer_open(store, &file->layers[i], &stack->layers[i], mode, err);
		if (ret < 0)
			return ret;
		stack->layer_count++;
		ret = check_fits(stack->layers[i], file->length, err);
		if (ret < 0)
			return ret;
	}
	if (resolve(stack->layers, 0, stack->layer_count, &runs) < 0)
		return error_no_memory(err);
	ret = set_runs(stack, &runs, 0, err);
	if (ret == 0)
		*out = TAKE_PTR(stack);
	return ret;
}

static int drop_hidden_layers(struct stack *stack)
{
	CLEANUP(freep) uint32_t *positions = calloc(stack->layer_count + 1, sizeof(*positions));
	uint32_t kept = 0;

	if (!positions)
		return -ENOMEM;
	/* First whether each layer gives a page, then where it moves to. */
	for (size_t i = 0; i < stack->run_count; i++) {
		positions[stack->runs[i].layer] = true;
		positions[0] |= stack->runs[i].kind == EXTENT_COPY;
	}
	for (size_t i = 0; i < stack->layer_count; i++) {
		if (positions[i]) {
			positions[i] = kept;
			stack->layers[kept++] = stack->layers[i];
		} else {
			layer_unref(stack->layers[i]);
		}
	}
	stack->layer_count = kept;
	for (size_t i = 0; i < stack->run_count; i++)
		stack->runs[i].layer = positions[stack->runs[i].layer];
	/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
	return 0;
}

int stack_extend(const struct stack *below, struct layer *top, uint64_t length, struct stack **out,
		 struct layerfs_error *err)
{
	const struct stack *base = below ? below : &(struct stack){ 0 };
	CLEANUP(stack_freep) struct stack *stack = stack_new(length, base->layer_count + 1);
	CLEANUP(array_freep) run_list upper = { 0 }, runs = { 0 };
	const run_list lower = { .items = base->runs, .count = base->run_count };
	int ret;

	if (!stack || (top && runs_of_layer(top, base->layer_count, &upper) < 0) ||
	    overlay(&lower, &upper, &runs) < 0)
		return error_no_memory(err);
	for (size_t i = 0; i < base->layer_count; i++)
		stack->layers[stack->layer_count++] = layer_ref(base->layers[i]);
	if (top)
		stack->layers[stack->layer_count++] = layer_ref(top);
	ret = set_runs(stack, &runs, base->layer_count, err);
	if (ret < 0)
		return ret;
	if (drop_hidden_layers(stack) < 0)
		return error_no_memory(err);
	*out = TAKE_PTR(stack);
	return 0;
}

int stack_of_layer(struct layer *layer, enum layer_view view, struct stack **out,
		   struct layerfs_error *err)
{
	uint64_t packed_length = layer->index.data_pages * PAGE_BYTES;
	CLEANUP(stack_freep)
	struct stack *stack =
		stack_new(view == LAYER_FLAT ? layer->index.length : packed_length, 1);
	run_list runs = { 0 };

	if (!stack || runs_of_layer(layer, 0, &runs) < 0)
		return error_no_memory(err);
	stack->layers[stack->layer_count++] = layer_ref(layer);
	stack->data_pages = layer->index.data_pages;
	stack->runs = runs.items;
	for (size_t i = 0; view == LAYER_FLAT && i < runs.count; i++)
		if (runs.items[i].kind == EXTENT_DATA)
			stack->runs[stack->run_count++] = runs.items[i];
	if (view == LAYER_PACKED && stack->data_pages > 0)
		stack->runs[stack->run_count++] =
			(struct stack_run){ .count = stack->data_pages, .kind = EXTENT_DATA };
	*out = TAKE_PTR(stack);
	return 0;
}

size_t stack_find(const struct stack *stack, uint64_t page)
{
	size_t low = 0, high = stack->run_count;

	while (low < high) {
		size_t middle = low + (high - low) / 2;

		if (run_end(&stack->runs[middle]) > page)
			high = middle;
		else
			low = middle + 1;
	}
	return low;
}

uint64_t stack_next_data(const struct stack *stack, uint64_t page)
{
	for (size_t i = stack_find(stack, page); i < stack->run_count; i++)
		if (stack->runs[i].kind != EXTENT_ZERO)
			return MAX(page, stack->runs[i].page);
	return pages_in(stack->length);
}

uint64_t stack_next_hole(const struct stack *stack, uint64_t page)
{
	for (size_t i = stack_find(stack, page);
	     i < stack->run_count && stack->runs[i].page <= page &&
	     stack->runs[i].kind != EXTENT_ZERO;
	     i++)
		page = run_end(&stack->runs[i]);
	return MIN(page, pages_in(stack->length));
}

int stack_page_hashes(const struct stack *stack, uint64_t page, size_t count,
		      uint8_t (*hashes)[SHA256_BYTES], const struct read_mode *mode,
		      struct layerfs_error *err)
{
	memset(hashes, 0, count * SHA256_BYTES);
	for (size_t i = stack_find(stack, page);
	     i < stack->run_count && stack->runs[i].page < page + count; i++) {
		const struct stack_run *run = &stack->runs[i];
		uint64_t start = MAX(page, run->page), end = MIN(page + count, run_end(run));
		int ret;

		if (run->kind == EXTENT_ZERO)
			continue;
		ret = layer_page_hashes(stack_run_source(stack, run),
					run->data_page + (start - run->page), end - start,
					hashes + (start - page), mode, err);
		if (ret < 0)
			return ret;
	}
	return 0;
}
