/* What spares a reader work, shared frames and pages compared with their neighbours, changes no
 * result. */
#include "tests/fixtures/fixture.h"

#include "layers/read/reader.h"
#include "tests/fixtures/forge.h"

/* Twice what the cache holds. */
#define PAGES 4096

static uint8_t pages[PAGES][PAGE_BYTES];
static struct layerfs_error err;
static struct reader *readers[2];
static struct forged_layer forged;
static struct stack *stack;

static int set_up(void **state)
{
	for (size_t i = 0; i < PAGES; i++)
		snprintf((char *)pages[i], PAGE_BYTES, "page %zu", i);
	return reader_new(BLOB_WAIT, &readers[0], &err) ?: reader_new(BLOB_WAIT, &readers[1], &err);
}

static void close_layer(void)
{
	stack_free(TAKE_PTR(stack));
	forged_layer_free(&forged);
	forged = (struct forged_layer){ 0 };
}

static int tear_down(void **state)
{
	close_layer();
	reader_free(readers[0]);
	reader_free(readers[1]);
	return 0;
}

static void open_layer(size_t count, uint32_t frame_pages, bool zstd)
{
	const struct extent all = { .kind = EXTENT_DATA, .count = count };
	CLEANUP(array_freep) byte_list index = { 0 };
	CLEANUP(layer_unrefp) struct layer *layer = NULL;

	close_layer();
	forge_index(&index, count * PAGE_BYTES, NULL, &all, 1);
	for (size_t i = 0; i < count; i++) {
		uint8_t hash[SHA256_BYTES];

		sha256(pages[i], PAGE_BYTES, hash);
		bytes_append(&index, hash, sizeof(hash));
	}
	forge_layer(&forged, &index, &(struct forged_encoding){ pages[0], frame_pages, zstd });
	assert_ok(layer_open_blob(memory_blob(forged.file.items, forged.file.count),
				  &forged.header.id, &layer, &err),
		  &err);
	assert_ok(stack_extend(NULL, layer, count * PAGE_BYTES, &stack, &err), &err);
}

static int read_page(struct reader *reader, size_t number)
{
	uint8_t page[PAGE_BYTES];
	int ret = reader_read_pages(reader, stack, page, number, 1, &err);

	assert_true(ret < 0 || memcmp(page, pages[number], PAGE_BYTES) == 0);
	return ret;
}

static uint64_t take_frames_decoded(void)
{
	return TAKE_VALUE(reader_counts(readers[0])->frames_decoded, 0) +
	       TAKE_VALUE(reader_counts(readers[1])->frames_decoded, 0);
}

static void readers_that_take_turns_decompress_each_frame_once(void **state)
{
	static const uint32_t sizes[] = { 1, 3, 8, MAX_FRAME_PAGES };

	for (size_t size = 0; size < ARRAY_SIZE(sizes); size++) {
		open_layer(PAGES, sizes[size], true);
		for (size_t i = 0; i < PAGES; i++)
			assert_ok(read_page(readers[i % 2], i), &err);
		assert_int_equal(take_frames_decoded(), div_round_up(PAGES, sizes[size]));
	}
}

static void frames_that_push_each_other_out_are_decompressed_again(void **state)
{
	uint64_t seed = 1;

	for (uint32_t size = 2; size <= MAX_FRAME_PAGES; size *= 3) {
		open_layer(PAGES, size, true);
		for (size_t i = 0; i < PAGES; i++)
			assert_ok(read_page(readers[i % 2], seeded_next(&seed) % PAGES), &err);
		assert_in_range(take_frames_decoded(), PAGES / size + 1, PAGES);
	}
}

static void frame_that_another_reader_left_is_no_proof_of_its_checksum(void **state)
{
	open_layer(8, 8, true);
	forged.file.items[forged.header.frame_table.offset + FRAME_ENTRY_BYTES - 1] ^= 1;
	reader_demand_checksums(readers[1]);
	assert_ok(read_page(readers[0], 0), &err);
	assert_refused(read_page(readers[1], 1), -EBADMSG, &err, "its frame is damaged");
}

static void page_with_its_neighbours_hash_or_bytes_needs_both(void **state)
{
	uint8_t both[2 * PAGE_BYTES], *stored;

	open_layer(2, 1, false);
	stored = forged.file.items + forged.header.frames.offset;
	memcpy(stored + PAGE_BYTES, stored, PAGE_BYTES);
	assert_refused(reader_read_pages(readers[0], stack, both, 0, 2, &err), -EBADMSG, &err,
		       "page at offset 4096");

	memcpy(pages[1], pages[0], PAGE_BYTES);
	open_layer(2, 1, false);
	assert_ok(reader_read_pages(readers[0], stack, both, 0, 2, &err), &err);
	forged.file.items[forged.header.frames.offset + sizeof(both) - 1] ^= 1;
	assert_refused(reader_read_pages(readers[0], stack, both, 0, 2, &err), -EBADMSG, &err,
		       "page at offset 4096");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test_setup_teardown(readers_that_take_turns_decompress_each_frame_once,
						set_up, tear_down),
		cmocka_unit_test_setup_teardown(
			frames_that_push_each_other_out_are_decompressed_again, set_up, tear_down),
		cmocka_unit_test_setup_teardown(
			frame_that_another_reader_left_is_no_proof_of_its_checksum, set_up,
			tear_down),
		cmocka_unit_test_setup_teardown(page_with_its_neighbours_hash_or_bytes_needs_both,
						set_up, tear_down),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
