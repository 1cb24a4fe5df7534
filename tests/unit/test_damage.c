/* Every byte of a layer file flipped, and the file cut at every length, in every encoding. */
#include "tests/fixtures/fixture.h"

#include "layers/audit.h"
#include "layers/read/reader.h"
#include "tests/fixtures/sample_layer.h"

#define ALL_PAGES ((1U << SAMPLE_PAGES) - 1)
/* Within a raw frame one byte is like the next. */
#define RAW_FRAME_STRIDE 509

static struct sample_layer sample;
static struct layerfs_error err;
static struct reader *reader;

static int set_up(void **state)
{
	sample_layer_init(&sample);
	return reader_new(BLOB_WAIT, &reader, &err);
}

static int tear_down(void **state)
{
	reader_free(reader);
	return 0;
}

/* NULL if the layer fails its check. */
static struct stack *open_stack(const struct forged_layer *forged, size_t len)
{
	CLEANUP(layer_unrefp) struct layer *layer = NULL;
	struct stack *stack = NULL;
	int ret = layer_open_blob(memory_blob(forged->file.items, len), &forged->header.id, &layer,
				  &err);

	if (ret != -EBADMSG)
		assert_ok(ret ?: stack_extend(NULL, layer, sizeof(sample.flat), &stack, &err),
			  &err);
	return stack;
}

/* A bit for each page that fails its check. All others must be right. */
static unsigned lost_pages(const struct stack *stack)
{
	uint8_t page[PAGE_BYTES];
	unsigned lost = 0;

	for (size_t i = 0; stack && i < SAMPLE_PAGES; i++) {
		int ret = reader_read_pages(reader, stack, page, i, 1, &err);

		if (ret == 0)
			assert_true(memcmp(page, sample.flat[i], PAGE_BYTES) == 0);
		else
			assert_refused(ret, -EBADMSG, &err, "page at offset");
		lost |= (ret != 0) << i;
	}
	return stack ? lost : ALL_PAGES;
}

static bool is_in(struct section section, uint64_t offset)
{
	return offset >= section.offset && offset - section.offset < section.size;
}

/* The pages that rest on one byte of the undamaged file. */
static unsigned pages_at_stake(const struct forged_layer *forged, uint64_t at)
{
	const struct layer_header *header = &forged->header;
	unsigned pages = 0;

	for (size_t i = 0; i < SAMPLE_DATA_PAGES; i++) {
		uint64_t entry =
			header->frame_table.offset + i / header->frame_pages * FRAME_ENTRY_BYTES;
		uint64_t page_entry = header->page_table.offset + i * PAGE_ENTRY_BYTES;
		struct frame_entry frame;

		assert_ok(frame_entry_decode(forged->file.items + entry, header,
					     header->frame_pages, &frame, &err),
			  &err);
		if (is_in((struct section){ frame.offset, frame.size }, at) ||
		    is_in((struct section){ entry, FRAME_ENTRY_BYTES }, at) ||
		    is_in((struct section){ page_entry, PAGE_ENTRY_BYTES }, at))
			pages |= 1U << sample.page_of[i];
	}
	return pages ?: ALL_PAGES;
}

static int audit(const struct forged_layer *forged, size_t len)
{
	return audit_blob(memory_blob(forged->file.items, len), &forged->header.id, NULL, &err);
}

static void flip_and_read(struct forged_layer *forged, size_t at, uint8_t bits)
{
	CLEANUP(stack_freep) struct stack *before = open_stack(forged, forged->file.count);
	CLEANUP(stack_freep) struct stack *after = NULL;
	unsigned at_stake = pages_at_stake(forged, at);

	forged->file.items[at] ^= bits;
	after = open_stack(forged, forged->file.count);
	if (at_stake == ALL_PAGES && after)
		fail_msg("the layer opens with byte %zu of its header or index flipped", at);
	if ((lost_pages(before) | lost_pages(after)) & ~at_stake)
		fail_msg("byte %zu costs pages that do not rest on it", at);
	if (audit(forged, forged->file.count) != -EBADMSG)
		fail_msg("the audit misses byte %zu", at);
	forged->file.items[at] ^= bits;
}

static void at_every_byte(void (*damage)(struct forged_layer *forged, size_t at))
{
	for (size_t encoding = 0; encoding < SAMPLE_ENCODINGS; encoding++) {
		CLEANUP(forged_layer_free) struct forged_layer forged = { 0 };
		CLEANUP(stack_freep) struct stack *whole = NULL;

		sample_layer_forge(&sample, encoding, &forged);
		whole = open_stack(&forged, forged.file.count);
		assert_int_equal(lost_pages(whole), 0);
		assert_ok(audit(&forged, forged.file.count), &err);
		for (size_t at = 0; at < forged.file.count; at++)
			if (encoding > 0 || !is_in(forged.header.frames, at) ||
			    at % RAW_FRAME_STRIDE == 0)
				damage(&forged, at);
	}
}

static void flip(struct forged_layer *forged, size_t at)
{
	flip_and_read(forged, at, 1 << at % 8);
}

static void cut(struct forged_layer *forged, size_t at)
{
	assert_null(open_stack(forged, at));
	assert_refused(audit(forged, at), -EBADMSG, &err, "truncated");
}

static void flipped_bit_costs_only_the_pages_that_rest_on_it(void **state)
{
	at_every_byte(flip);
}

static void truncated_layer_does_not_open(void **state)
{
	at_every_byte(cut);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(flipped_bit_costs_only_the_pages_that_rest_on_it),
		cmocka_unit_test(truncated_layer_does_not_open),
	};

	return cmocka_run_group_tests(tests, set_up, tear_down);
}
