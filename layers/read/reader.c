#include "layers/read/reader.h"

#include <inttypes.h>

#include "layers/read/check.h"

/* Enough to fill the hash lanes, and few enough to stay in the CPU's cache until then. */
#define GROUP_PAGES MAX_CHECKED_PAGES

struct reader {
	struct decoder *decoder;
	struct read_mode mode;
	struct page_supplier *supplier;
	struct reader_counts counts;

	/* Data pages that wait to be read together, from any layers. */
	size_t count;
	const struct stack *stack;
	uint64_t next_page; /* in @stack, after the last of them */
	struct layer *layers[GROUP_PAGES];
	uint64_t data_pages[GROUP_PAGES];
	uint8_t *buffers[GROUP_PAGES];
	struct page_location locations[GROUP_PAGES];
	uint8_t expected[GROUP_PAGES][SHA256_BYTES];

	uint8_t partial_page[PAGE_BYTES];
};

int reader_new(const struct read_mode *mode, struct reader **out, struct layerfs_error *err)
{
	CLEANUP(reader_freep) struct reader *reader = calloc(1, sizeof(*reader));

	if (reader)
		reader->decoder = decoder_new();
	if (!reader || !reader->decoder)
		/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
		return error_no_memory(err);
	reader->mode = *mode;
	*out = TAKE_PTR(reader);
	return 0;
}

void reader_free(struct reader *reader)
{
	if (reader)
		decoder_free(reader->decoder);
	free(reader);
}

struct reader_counts *reader_counts(struct reader *reader)
{
	return &reader->counts;
}

struct read_mode *reader_mode(struct reader *reader)
{
	return &reader->mode;
}

void reader_set_supplier(struct reader *reader, struct page_supplier *supplier)
{
	reader->supplier = supplier;
}

void reader_demand_checksums(struct reader *reader)
{
	decoder_demand_checksums(reader->decoder);
}

/* How many of the group's pages, from @first and before @end, follow each other in one layer. */
static size_t consecutive(const struct reader *reader, size_t first, size_t end)
{
	size_t i = first + 1;

	while (i < end && reader->layers[i] == reader->layers[first] &&
	       reader->data_pages[i] == reader->data_pages[i - 1] + 1)
		i++;
	return i - first;
}

static int expect(struct reader *reader, size_t first, size_t end, struct layerfs_error *err)
{
	for (size_t i = first, count; i < end; i += count) {
		int ret;

		count = consecutive(reader, i, end);
		ret = layer_page_hashes(reader->layers[i], reader->data_pages[i], count,
					&reader->expected[i], &reader->mode, err);
		if (ret < 0)
			return ret;
	}
	return 0;
}

/* Of the file's pages that will be read next, how many of @layer's lie close behind @data_page. */
static uint64_t ahead_in_layer(const struct reader *reader, const struct layer *layer,
			       uint64_t data_page)
{
	const struct stack *stack = reader->stack;
	const uint64_t end = reader->next_page + reader->mode.ahead;
	uint64_t reached = data_page + 1;

	for (size_t i = stack_find(stack, reader->next_page);
	     i < stack->run_count && stack->runs[i].page < end; i++) {
		const struct stack_run *run = &stack->runs[i];

		if (run->kind == EXTENT_DATA && stack->layers[run->layer] == layer &&
		    run->data_page <= reached + GROUP_PAGES)
			reached = MAX(reached, run->data_page + MIN(run->count, end - run->page));
	}
	return MIN(reached - (data_page + 1), reader->mode.ahead);
}

/* The pages are all of the layer that @encoding holds. */
static int decode(struct reader *reader, struct encoding *encoding, size_t first, size_t end,
		  struct layerfs_error *err)
{
	struct read_mode mode = reader->mode;
	int ret = 0;

	if (mode.ahead && encoding->blob->is_lazy)
		mode.ahead =
			ahead_in_layer(reader, reader->layers[first], reader->data_pages[end - 1]);
	for (size_t i = first, count; ret == 0 && i < end; i += count) {
		count = consecutive(reader, i, end);
		ret = encoding_locate(encoding, reader->data_pages[i], count, &reader->locations[i],
				      &reader->mode, err);
	}
	if (ret == 0)
		ret = decoder_decode(reader->decoder, encoding, &reader->locations[first],
				     &reader->buffers[first], end - first, &reader->counts, &mode,
				     err);
	return ret;
}

static int check(struct reader *reader, size_t first, size_t end, struct layerfs_error *err)
{
	if (pages_check((const uint8_t *const *)&reader->buffers[first], &reader->expected[first],
			end - first) != 0)
		return error_set(err, -EBADMSG, "it does not match its hash");
	reader->counts.pages_verified += end - first;
	return 0;
}

/* Returns a bit for each page of the group that it has filled. */
static uint64_t take_supplied(struct reader *reader)
{
	struct page_supplier *supplier = reader->supplier;
	uint64_t supplied = 0;

	for (size_t i = 0; supplier && i < reader->count; i++)
		if (supplier->supply(supplier, reader->layers[i], reader->data_pages[i],
				     reader->buffers[i]))
			supplied |= (uint64_t)1 << i;
	return supplied;
}

static int read_together(struct reader *reader, struct layerfs_error *err)
{
	int ret = expect(reader, 0, reader->count, err);
	const uint64_t supplied = ret == 0 ? take_supplied(reader) : 0;

	for (size_t first = 0, end; ret == 0 && first < reader->count; first = end) {
		CLEANUP(encoding_unrefp) struct encoding *encoding = NULL;

		end = first + 1;
		if (supplied >> first & 1)
			continue;
		while (end < reader->count && reader->layers[end] == reader->layers[first] &&
		       !(supplied >> end & 1))
			end++;
		encoding = layer_encoding(reader->layers[first]);
		ret = decode(reader, encoding, first, end, err);
	}
	return ret < 0 ? ret : check(reader, 0, reader->count, err);
}

struct lone_page {
	struct reader *reader;
	size_t at;
};

static int read_lone_page(struct encoding *encoding, void *context, struct layerfs_error *err)
{
	const struct lone_page *page = context;
	int ret = decode(page->reader, encoding, page->at, page->at + 1, err);

	if (ret == 0)
		ret = check(page->reader, page->at, page->at + 1, err);
	if (ret == -EBADMSG)
		encoding_reject_page(encoding, page->reader->data_pages[page->at]);
	return ret;
}

static uint64_t offset_of_data_page(const struct layer *layer, uint64_t data_page)
{
	const struct extent *extent = layer->extents;

	while (extent->kind != EXTENT_DATA || data_page >= extent->source + extent->count)
		extent++;
	return (extent->page + (data_page - extent->source)) * PAGE_BYTES;
}

/* After a failure: find the page at fault, and give its layer a second chance. */
static int read_one_by_one(struct reader *reader, struct layerfs_error *err)
{
	for (size_t i = 0; i < reader->count; i++) {
		struct layer *layer = reader->layers[i];
		struct lone_page page = { reader, i };
		int ret = expect(reader, i, i + 1, err);

		if (ret < 0)
			return error_context(err, ret, "page at offset %" PRIu64,
					     offset_of_data_page(layer, reader->data_pages[i]));
		ret = layer_try_encodings(layer, &reader->mode, read_lone_page, &page, err);
		if (ret < 0)
			return error_context(err, ret, "layer %s: page at offset %" PRIu64,
					     id_hex(&layer->id).text,
					     offset_of_data_page(layer, reader->data_pages[i]));
	}
	return 0;
}

static int read_group(struct reader *reader, struct layerfs_error *err)
{
	int ret = reader->count ? read_together(reader, err) : 0;

	if (is_damage(ret))
		ret = read_one_by_one(reader, err);
	reader->count = 0;
	return ret;
}

/* Zeros the pages that are zeros, and adds the others to the group, reading it when it is full. */
static int want_pages(struct reader *reader, const struct stack *stack, uint8_t *buf, uint64_t page,
		      size_t count, struct layerfs_error *err)
{
	uint64_t at = page, end = page + count;

	for (size_t i = stack_find(stack, page); i < stack->run_count && stack->runs[i].page < end;
	     i++) {
		const struct stack_run *run = &stack->runs[i];
		uint64_t start = MAX(page, run->page);

		if (run->kind == EXTENT_ZERO)
			continue;
		memset(buf + (at - page) * PAGE_BYTES, 0, (start - at) * PAGE_BYTES);
		for (at = start; at < MIN(end, run->page + run->count); at++) {
			int ret;

			reader->stack = stack;
			reader->next_page = at + 1;
			reader->layers[reader->count] = stack_run_source(stack, run);
			reader->data_pages[reader->count] = run->data_page + (at - run->page);
			reader->buffers[reader->count++] = buf + (at - page) * PAGE_BYTES;
			ret = reader->count == GROUP_PAGES ? read_group(reader, err) : 0;
			if (ret < 0)
				return ret;
		}
	}
	memset(buf + (at - page) * PAGE_BYTES, 0, (end - at) * PAGE_BYTES);
	return 0;
}

static int past_the_end(const struct stack *stack, struct layerfs_error *err)
{
	return error_set(err, -ERANGE, "the read passes the end of the file, at %" PRIu64 " bytes",
			 stack->length);
}

int reader_read_pages(struct reader *reader, const struct stack *stack, void *buf, uint64_t page,
		      size_t count, struct layerfs_error *err)
{
	int ret;

	if (page > pages_in(stack->length) || count > pages_in(stack->length) - page)
		return past_the_end(stack, err);
	ret = want_pages(reader, stack, buf, page, count, err);
	return ret < 0 ? ret : read_group(reader, err);
}

int reader_gather(struct reader *reader, const struct stack *stack, void *buf,
		  const uint64_t *pages, size_t count, struct layerfs_error *err)
{
	for (size_t i = 0; i < count; i++)
		if (pages[i] >= pages_in(stack->length))
			return past_the_end(stack, err);
	for (size_t first = 0, end; first < count; first = end) {
		int ret;

		for (end = first + 1; end < count && pages[end] == pages[end - 1] + 1;)
			end++;
		ret = want_pages(reader, stack, (uint8_t *)buf + first * PAGE_BYTES, pages[first],
				 end - first, err);
		if (ret < 0)
			return ret;
	}
	return read_group(reader, err);
}

int reader_read(struct reader *reader, const struct stack *stack, void *buf, size_t len,
		uint64_t offset, struct layerfs_error *err)
{
	if (offset > stack->length || len > stack->length - offset)
		return past_the_end(stack, err);
	for (size_t done = 0, part; done < len; done += part) {
		uint64_t page = (offset + done) / PAGE_BYTES;
		size_t skip = (offset + done) % PAGE_BYTES;
		size_t whole = skip ? 0 : (len - done) / PAGE_BYTES;
		uint8_t *to = (uint8_t *)buf + done;
		int ret = reader_read_pages(reader, stack, whole ? to : reader->partial_page, page,
					    MAX(whole, 1), err);

		if (ret < 0)
			return ret;
		part = whole ? whole * PAGE_BYTES : MIN(len - done, PAGE_BYTES - skip);
		if (!whole)
			memcpy(to, reader->partial_page + skip, part);
	}
	return 0;
}
