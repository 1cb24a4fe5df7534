#include "layers/lazy/multirange.h"

#include "support/parallel.h"

/* With many ranges to a request, a gap costs only the server's seek. With one, a round trip. */
#define SPARE_PERCENT_TOGETHER 20
#define SPARE_PERCENT_SINGLY 100
#define REQUESTS_TOGETHER 8
#define NARROWEST_GAP_BYTES (4 * KIB)
#define WIDEST_GAP_BYTES (4 * MIB)

static int compare_offsets(const void *a, const void *b)
{
	const struct section *left = a, *right = b;

	return (left->offset > right->offset) - (left->offset < right->offset);
}

/* Joins over gaps of up to @gap, or only counts what that would leave. Returns the bytes. */
static uint64_t join_over(section_list *ranges, uint64_t gap, bool dry_run)
{
	uint64_t bytes = 0;
	size_t kept = 0;

	for (size_t i = 0; i < ranges->count;) {
		uint64_t start = ranges->items[i].offset, end = start;

		for (; i < ranges->count && ranges->items[i].offset <= end + gap; i++)
			end = MAX(end, ranges->items[i].offset + ranges->items[i].size);
		bytes += end - start;
		if (!dry_run)
			ranges->items[kept++] = (struct section){ start, end - start };
	}
	if (!dry_run)
		ranges->count = kept;
	return bytes;
}

void ranges_join(section_list *ranges, size_t enough, unsigned spare_percent)
{
	uint64_t budget;

	if (ranges->count == 0)
		return;
	qsort(ranges->items, ranges->count, sizeof(struct section), compare_offsets);
	budget = join_over(ranges, 0, false) * (100 + spare_percent) / 100;
	for (uint64_t gap = NARROWEST_GAP_BYTES;
	     gap <= WIDEST_GAP_BYTES && ranges->count > enough &&
	     join_over(ranges, gap, true) <= budget;
	     gap += gap / 4)
		join_over(ranges, gap, false);
}

struct batch {
	const struct fetch *fetch;
	const struct partial *partial;
	section_list ranges;
	size_t per_request;
};

static int send_request(void *context, size_t index, struct layerfs_error *err)
{
	const struct batch *batch = context;
	struct fetch fetch = *batch->fetch;
	size_t first = index * batch->per_request;

	fetch.backoff = backoff_start(&fetch.backoff);
	return fetch_once(&fetch, batch->partial, batch->ranges.items + first,
			  MIN(batch->per_request, batch->ranges.count - first), err);
}

static int fetch_missing(const struct fetch *fetch, const struct partial *partial,
			 const section_list *wanted, bool together, struct layerfs_error *err)
{
	struct batch batch = { fetch, partial, .per_request = 1 };
	int ret = 0;

	for (size_t i = 0; ret == 0 && i < wanted->count; i++)
		if (partial_list_missing(partial, wanted->items[i], &batch.ranges) < 0)
			ret = error_no_memory(err);
	if (ret == 0 && batch.ranges.count) {
		ranges_join(&batch.ranges, together ? REQUESTS_TOGETHER : PARALLEL_MAX_WIDTH,
			    together ? SPARE_PERCENT_TOGETHER : SPARE_PERCENT_SINGLY);
		if (together)
			batch.per_request = MIN(div_round_up(batch.ranges.count, REQUESTS_TOGETHER),
						MAX_REQUEST_RANGES);
		ret = parallel_for(div_round_up(batch.ranges.count, batch.per_request),
				   together ? REQUESTS_TOGETHER : PARALLEL_MAX_WIDTH, send_request,
				   &batch, err);
	}
	free(batch.ranges.items);
	return ret;
}

int fetch_ranges(const struct fetch *fetch, const struct partial *partial, section_list *wanted,
		 struct layerfs_error *err)
{
	struct fetch first = *fetch;
	int ret = 0;

	ranges_join(wanted, SIZE_MAX, 0);
	for (size_t i = 0; ret == 0 && i < wanted->count; i++)
		ret = fetch_prerequisites(&first, partial, wanted->items[i], err);
	if (ret < 0)
		return ret;
	ret = fetch_missing(fetch, partial, wanted, true, err);
	/* Servers that do not take several ranges at once say so in many ways. */
	if (ret == ONE_RANGE_ONLY || ret == -EBADMSG || ret == REMOTE_AWAY)
		ret = fetch_missing(fetch, partial, wanted, false, err);
	return ret;
}
