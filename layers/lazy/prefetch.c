/* From the pages of a file to the bytes of its lazy layers that reading them will need. */
#include "layers/lazy/lazy.h"
#include "layers/lazy/lazy_blob.h"
#include "layers/lazy/multirange.h"
#include "layers/read/encoding.h"
#include "support/parallel.h"

#define PARALLEL_LAYERS 4

struct layer_plan {
	struct encoding *encoding; /* NULL unless the layer is lazy */
	struct fetch fetch;
	bool wants_frames;
	ARRAY(uint64_t) data_pages;
};

/* Appends the @frames that the plan's pages lie in, or else the blocks that have their hashes. */
static int list_needs(const struct layer_plan *plan, const struct partial *partial, bool frames,
		      section_list *wanted)
{
	for (size_t i = 0; i < plan->data_pages.count; i++) {
		const uint64_t page = plan->data_pages.items[i];
		struct page_location location;
		struct section range;

		if (!frames)
			range = partial_chunk_at(partial,
						 layer_hash_offset(&partial->header, page));
		else if (encoding_locate(plan->encoding, page, 1, &location, BLOB_NO_WAIT, NULL) ==
			 0)
			range = (struct section){ location.frame.offset, location.frame.size };
		else
			continue;
		if ((!wanted->count || wanted->items[wanted->count - 1].offset != range.offset) &&
		    array_push(wanted, range) < 0)
			return -ENOMEM;
	}
	return 0;
}

static int prefetch_layer(void *plans, size_t index, struct layerfs_error *err)
{
	struct layer_plan *plan = (struct layer_plan *)plans + index;
	CLEANUP(partial_close) struct partial partial = PARTIAL_CLOSED;
	CLEANUP(array_freep) section_list wanted = { 0 };
	int ret;

	if (plan->data_pages.count == 0 || fetch_is_failing(&plan->fetch))
		return 0;
	partial = partial_blob_use(lazy_blob_copy(plan->encoding->blob));
	if (partial.fd < 0 || partial_is_superseded(&partial))
		return 0;
	/* Frames are found by the tables and checked by the index, so they come second. */
	if (plan->wants_frames && !partial_has(&partial, partial.header.page_table) &&
	    array_push(&wanted, layer_tables(&partial.header)) < 0)
		return -ENOMEM;
	ret = list_needs(plan, &partial, false, &wanted)
		      ?: fetch_ranges(&plan->fetch, &partial, &wanted, err);
	if (ret == 0 && plan->wants_frames)
		ret = list_needs(plan, &partial, true, &wanted)
			      ?: fetch_ranges(&plan->fetch, &partial, &wanted, err);
	fetch_end_read(&plan->fetch, ret == REMOTE_AWAY || ret == -ETIMEDOUT);
	return ret;
}

/* Returns whether any layer is lazy. */
static bool begin_plans(const struct stack *stack, struct layer_plan *plans,
			const struct read_mode *mode)
{
	bool any = false;

	for (size_t i = 0; i < stack->layer_count; i++) {
		CLEANUP(encoding_unrefp)
		struct encoding *encoding = layer_encoding(stack->layers[i]);

		if (!lazy_blob_copy(encoding->blob))
			continue;
		plans[i].fetch = lazy_blob_fetch(encoding->blob, mode);
		plans[i].encoding = TAKE_PTR(encoding);
		any = true;
	}
	return any;
}

static void plan_page(const struct stack *stack, struct layer_plan *plans, uint64_t page)
{
	size_t at = stack_find(stack, page);
	const struct stack_run *run = &stack->runs[at];
	struct layer_plan *plan;

	if (at == stack->run_count || run->page > page || run->kind == EXTENT_ZERO)
		return;
	plan = &plans[run->kind == EXTENT_COPY ? 0 : run->layer];
	if (plan->encoding)
		array_push(&plan->data_pages, run->data_page + (page - run->page));
}

static void prefetch(const struct stack *stack, const uint64_t *pages, size_t count,
		     bool wants_frames, const struct read_mode *mode)
{
	CLEANUP(freep) struct layer_plan *plans = NULL;

	if (stack->run_count)
		plans = calloc(stack->layer_count, sizeof(*plans));
	if (!plans || !begin_plans(stack, plans, mode))
		/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
		return;
	for (size_t i = 0; i < count; i++)
		plan_page(stack, plans, pages[i]);
	for (size_t i = 0; i < stack->layer_count; i++)
		plans[i].wants_frames = wants_frames;
	parallel_for(stack->layer_count, PARALLEL_LAYERS, prefetch_layer, plans, NULL);
	for (size_t i = 0; i < stack->layer_count; i++) {
		encoding_unref(plans[i].encoding);
		free(plans[i].data_pages.items);
	}
}

void lazy_prefetch(const struct stack *stack, const uint64_t *pages, size_t count,
		   const struct read_mode *mode)
{
	prefetch(stack, pages, count, true, mode);
}

void lazy_prefetch_hashes(const struct stack *stack, const uint64_t *pages, size_t count,
			  const struct read_mode *mode)
{
	prefetch(stack, pages, count, false, mode);
}
