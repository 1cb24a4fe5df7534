#include "fs/cache/trace.h"

#include "layers/read/map_entry.h"

/* Threads may note their requests in either order. */
#define DISORDER_PAGES 256
/* A sweep of this length is a scan. A guest's own long runs are read ahead of, and need no set. */
#define SCAN_BY_FAULTS_PAGES 4096
#define SCAN_BY_CALLS_PAGES 128
#define SCAN_START_PAGES 16
/* Every other page is no scan. */
#define SCAN_DENSITY_PERCENT 60

void trace_add(struct trace *trace, uint32_t reader, struct page_range pages, bool is_fault)
{
	struct trace_read *last =
		trace->reads.count ? &trace->reads.items[trace->reads.count - 1] : NULL;

	if (last && last->reader == reader && last->is_fault == is_fault &&
	    (uint64_t)last->page + last->count == pages.page &&
	    last->count + pages.count <= UINT32_MAX)
		last->count += (uint32_t)pages.count;
	else
		array_push(&trace->reads,
			   (struct trace_read){ (uint32_t)pages.page, (uint32_t)pages.count,
						reader & INT32_MAX, is_fault });
}

int trace_copy(const struct trace *trace, struct trace *copy)
{
	*copy = (struct trace){ .goes_on = true };
	return array_append(&copy->readers, trace->readers.items, trace->readers.count)
		       ?: array_append(&copy->reads, trace->reads.items, trace->reads.count);
}

void trace_free(struct trace *trace)
{
	free(trace->readers.items);
	free(trace->reads.items);
	*trace = (struct trace){ 0 };
}

/* Reads of one reader that ascend, with or without gaps: cached pages do not show. */
struct sweep {
	uint64_t start, end, pages;
	bool has_calls;
};

struct sweeps {
	ARRAY(struct sweep) all;
	uint32_t *of_read;
	struct {
		size_t sweep; /* its latest, plus one */
		uint64_t pages, pages_by_calls;
	} * of_reader;
};

static void sweeps_free(struct sweeps *sweeps)
{
	free(sweeps->all.items);
	free(sweeps->of_read);
	free(sweeps->of_reader);
}

static int find_sweeps(const struct trace *trace, struct sweeps *sweeps)
{
	sweeps->of_read = calloc(trace->reads.count + 1, sizeof(*sweeps->of_read));
	sweeps->of_reader = calloc(trace->readers.count + 1, sizeof(*sweeps->of_reader));
	if (!sweeps->of_read || !sweeps->of_reader ||
	    array_reserve(&sweeps->all, trace->reads.count) < 0)
		return -ENOMEM;
	for (size_t i = 0; i < trace->reads.count; i++) {
		const struct trace_read *read = &trace->reads.items[i];
		const uint64_t end = (uint64_t)read->page + read->count;
		const bool is_call =
			!read->is_fault && !trace->readers.items[read->reader].has_huge_readahead;
		size_t *latest = &sweeps->of_reader[read->reader].sweep;
		struct sweep *sweep;

		if (*latest == 0 || end + DISORDER_PAGES < sweeps->all.items[*latest - 1].end) {
			sweeps->all.items[sweeps->all.count++] = (struct sweep){ .start = end };
			*latest = sweeps->all.count;
		}
		sweep = &sweeps->all.items[*latest - 1];
		sweep->start = MIN(sweep->start, read->page);
		sweep->end = MAX(sweep->end, end);
		sweep->pages += read->count;
		sweep->has_calls |= is_call;
		sweeps->of_reader[read->reader].pages_by_calls += is_call ? read->count : 0;
		sweeps->of_read[i] = (uint32_t)(*latest - 1);
		sweeps->of_reader[read->reader].pages += read->count;
	}
	return 0;
}

static enum touch classify(const struct trace *trace, const struct sweeps *sweeps, size_t number,
			   const struct stack *stack)
{
	const struct trace_read *read = &trace->reads.items[number];
	const struct trace_reader *reader = &trace->readers.items[read->reader];
	const struct sweep *sweep = &sweeps->all.items[sweeps->of_read[number]];
	/* A scan may skip holes. */
	const uint64_t whole = MAX(stack->data_pages, pages_in(stack->length) / 8);
	const uint64_t span = sweep->end - sweep->start;
	const uint64_t pages = sweeps->of_reader[read->reader].pages;
	/* Between cached pages, read(2) asks for single ones too. */
	const bool makes_calls = sweeps->of_reader[read->reader].pages_by_calls > pages / 4;

	if (reader->is_prefetcher)
		return TOUCH_PREFETCH;
	if ((reader->has_huge_readahead && !read->is_fault) || (trace->goes_on && makes_calls))
		return TOUCH_SCAN;
	if ((sweep->has_calls || makes_calls) &&
	    (sweep->start == 0 || sweep->pages >= SCAN_BY_CALLS_PAGES || span > whole / 2))
		return TOUCH_SCAN;
	if (sweep->pages >=
		    MIN(trace->goes_on ? SCAN_START_PAGES : SCAN_BY_FAULTS_PAGES, whole / 2) &&
	    sweep->pages > MIN(span, whole) * SCAN_DENSITY_PERCENT / 100)
		return TOUCH_SCAN;
	/* One that several threads make, or that a running guest interrupts, has no long sweep. */
	if (pages > whole / 2 && (makes_calls || read->count > 1))
		return TOUCH_SCAN;
	return read->is_fault && !makes_calls ? TOUCH_FAULT : TOUCH_READ_CALL;
}

/* The map of a composed mapping, sorted so that it leads from a layer's file back to the stack. */
struct source {
	struct map_entry entry;
	uint64_t page;
};
typedef ARRAY(struct source) source_list;

static int compare_sources(const void *left, const void *right)
{
	const struct map_entry *a = left, *b = right;

	if (a->layer != b->layer)
		return (uintptr_t)a->layer < (uintptr_t)b->layer ? -1 : 1;
	return (a->source > b->source) - (a->source < b->source);
}

static int list_sources(const struct stack *stack, source_list *sources)
{
	for (struct source at = { 0 }; at.page < pages_in(stack->length);
	     at.page += at.entry.count) {
		at.entry = longest_map_entry_at(stack, at.page);
		/* The others are found by their own number, and would overlap these. */
		if (at.entry.layer &&
		    (at.entry.view == LAYER_PACKED || at.entry.source != at.page) &&
		    array_push(sources, at) < 0)
			return -ENOMEM;
	}
	array_sort(sources->items, sources->count, sizeof(*sources->items), compare_sources);
	return 0;
}

/* A page that shows page @source of @layer's file, or UINT64_MAX. */
static uint64_t page_from(const struct stack *stack, const source_list *sources,
			  const struct layer *layer, uint64_t source)
{
	const struct map_entry wanted = { .layer = layer, .source = source };
	const struct source *found;
	size_t low = 0, high = sources->count;

	if (source < pages_in(stack->length)) {
		const struct map_entry same = map_entry_at(stack, source);

		if (compare_sources(&same, &wanted) == 0)
			return source;
	}
	while (low < high) {
		const size_t middle = low + (high - low) / 2;

		if (compare_sources(&sources->items[middle], &wanted) <= 0)
			low = middle + 1;
		else
			high = middle;
	}
	found = low > 0 ? &sources->items[low - 1] : NULL;
	if (!found || found->entry.layer != layer ||
	    source >= found->entry.source + found->entry.count)
		return UINT64_MAX;
	return found->page + (source - found->entry.source);
}

int trace_each(const struct trace *trace, const struct stack *stack,
	       void (*visit)(void *context, uint64_t page, enum touch touch), void *context)
{
	CLEANUP(sweeps_free) struct sweeps sweeps = { 0 };
	CLEANUP(array_freep) source_list sources = { 0 };
	bool is_composed = false;

	for (size_t i = 0; i < trace->readers.count; i++)
		is_composed |= trace->readers.items[i].layer != NULL;
	if (find_sweeps(trace, &sweeps) < 0 || (is_composed && list_sources(stack, &sources) < 0))
		return -ENOMEM; /* NOLINT(clang-analyzer-unix.Malloc) */
	for (size_t i = 0; i < trace->reads.count; i++) {
		const struct trace_read *read = &trace->reads.items[i];
		const struct layer *layer = trace->readers.items[read->reader].layer;
		const enum touch touch = classify(trace, &sweeps, i, stack);

		for (uint64_t at = read->page; at < (uint64_t)read->page + read->count; at++) {
			const uint64_t page = layer ? page_from(stack, &sources, layer, at) : at;

			if (page < pages_in(stack->length))
				visit(context, page, touch);
		}
	}
	return 0;
}
