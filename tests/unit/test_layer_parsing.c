/* Layers that are malformed, though they carry their correct ID, are refused with the cause. */
#include "tests/fixtures/fixture.h"

#include "layers/read/reader.h"
#include "support/bytes.h"
#include "tests/fixtures/sample_layer.h"

#define PAGES ((size_t)16)
#define EXTENT_AT(number, field) (INDEX_HEADER_BYTES + (number)*EXTENT_BYTES + (field))

enum {
	KIND = 0,
	PAGE = 1,
	COUNT = 6,
	SOURCE = 11
};

struct bad_field {
	size_t at, width;
	uint64_t value;
	const char *words;
};

static int open_forged(const struct forged_layer *forged, struct layer **layer,
		       struct layerfs_error *err)
{
	return layer_open_blob(memory_blob(forged->file.items, forged->file.count),
			       &forged->header.id, layer, err);
}

static void bad_index_is_refused_with_its_cause(void **state)
{
	static const struct extent extents[] = {
		{ .kind = EXTENT_DATA, .page = 1, .count = 2 },
		{ .kind = EXTENT_ZERO, .page = 3, .count = 1 },
		{ .kind = EXTENT_COPY, .page = 8, .count = 2, .source = 4 },
		{ .kind = EXTENT_COPY, .page = 10, .count = 6, .source = 0 },
	};
	static const struct bad_field cases[] = {
		{ 0, 1, 'l', NULL },
		{ 0, 1, 'L', "not that of a layer's index" },
		{ 8, 8, MAX_FILE_BYTES, NULL },
		{ 8, 8, MAX_FILE_BYTES + 1, "longer than the limit of 16.0 TiB" },
		{ 8, 8, UINT64_MAX, "longer than the limit" },
		{ 8, 8, (PAGES - 1) * PAGE_BYTES + 1, NULL },
		{ 8, 8, (PAGES - 1) * PAGE_BYTES, "an extent passes the end" },
		{ 16, 8, MAX_LAYER_EXTENTS + 1, "more extents than the limit of 67108864" },
		{ 16, 8, (1ULL << 60) + 4, "more extents than the limit" },
		{ 16, 8, MAX_LAYER_EXTENTS, "counts do not match its size" },
		{ 24, 8, 3, "counts do not match its size" },
		{ 24, 8, (1ULL << 59) + 2, "counts do not match its size" },
		{ 32, 1, 0, "must name a base if, and only if, it has copies" },
		{ EXTENT_AT(0, KIND), 1, 0, "unknown kind 0" },
		{ EXTENT_AT(0, KIND), 1, 4, "unknown kind 4" },
		{ EXTENT_AT(0, COUNT), 5, 0, "an extent is empty" },
		{ EXTENT_AT(0, COUNT), 5, 1, "do not match its count of data pages" },
		{ EXTENT_AT(0, COUNT), 5, 3, "overlap or are out of order" },
		{ EXTENT_AT(0, SOURCE), 5, 1, "no copy has a source" },
		{ EXTENT_AT(1, KIND), 1, EXTENT_DATA, "two of its extents should be one" },
		{ EXTENT_AT(1, PAGE), 5, 0, "overlap or are out of order" },
		{ EXTENT_AT(3, PAGE), 5, (1ULL << 40) - 1, "an extent passes the end" },
		{ EXTENT_AT(3, COUNT), 5, (1ULL << 40) - 1, "an extent passes the end" },
		{ EXTENT_AT(3, SOURCE), 5, 6, "two of its extents should be one" },
	};

	for (const struct bad_field *bad = cases; bad < cases + ARRAY_SIZE(cases); bad++) {
		CLEANUP(forged_layer_free) struct forged_layer forged = { 0 };
		CLEANUP(array_freep) byte_list index = { 0 };
		CLEANUP(layer_unrefp) struct layer *layer = NULL;
		struct layerfs_error err = { 0 };

		forge_index(&index, PAGES * PAGE_BYTES, &(struct layerfs_id){ { 1 } }, extents,
			    ARRAY_SIZE(extents));
		bytes_append(&index, NULL, 2 * SHA256_BYTES);
		store_le(index.items + bad->at, bad->width, bad->value);
		forge_layer(&forged, &index, &(struct forged_encoding){ 0 });
		assert_refused(open_forged(&forged, &layer, &err), bad->words ? -EBADMSG : 0, &err,
			       bad->words ? bad->words : "");
	}
}

static int read_changed_sample(const struct bad_field *bad, size_t section_at,
			       struct layerfs_error *err)
{
	CLEANUP(forged_layer_free) struct forged_layer forged = { 0 };
	CLEANUP(layer_unrefp) struct layer *layer = NULL;
	CLEANUP(stack_freep) struct stack *stack = NULL;
	CLEANUP(reader_freep) struct reader *reader = NULL;
	struct section section = { 0 };
	struct sample_layer sample;
	int ret;

	sample_layer_init(&sample);
	sample_layer_forge(&sample, 0, &forged);
	if (section_at)
		memcpy(&section, (char *)&forged.header + section_at, sizeof(section));
	store_le(forged.file.items + section.offset + bad->at, bad->width, bad->value);
	forge_header_checksum(forged.file.items);

	ret = open_forged(&forged, &layer, err);
	if (ret < 0)
		return ret;
	assert_ok(stack_of_layer(layer, LAYER_FLAT, &stack, err), err);
	assert_ok(reader_new(BLOB_WAIT, &reader, err), err);
	return reader_read_pages(reader, stack, sample.flat, 0, SAMPLE_PAGES, err);
}

/* @section_at is the offset of a section in struct layer_header, or 0 for the header itself. */
static void assert_each_refused(const struct bad_field *cases, size_t section_at, int code)
{
	struct layerfs_error err = { 0 };

	for (const struct bad_field *bad = cases; bad->words; bad++)
		assert_refused(read_changed_sample(bad, section_at, &err), code, &err, bad->words);
}

static void bad_header_is_refused_with_its_cause(void **state)
{
	static const struct bad_field cases[] = {
		{ 0, 1, 'L', "not a layer file" },
		{ 14, 2, 0, "sizes are out of range" },
		{ 14, 2, MAX_FRAME_PAGES + 1, "sizes are out of range" },
		{ 14, 2, 1, "its file is truncated" },
		{ 14, 2, MAX_FRAME_PAGES, "its file is too long" },
		{ 16, 8, 0, "its file holds another layer" },
		{ 48, 8, 1ULL << 62, "sizes are out of range" },
		{ 56, 8, SAMPLE_DATA_PAGES + 1, "sizes are out of range" },
		{ 64, 8, UINT64_MAX, "sizes are out of range" },
		{ 80, 8, INDEX_HEADER_BYTES - 1, "sizes are out of range" },
		{ 80, 8, 1ULL << 62, "sizes are out of range" },
		{ 80, 8, 1ULL << 36, "its file is truncated" },
		{ 0 },
	};

	assert_each_refused(cases, 0, -EBADMSG);
}

static void newer_layer_is_refused_by_name(void **state)
{
	static const struct bad_field cases[] = {
		{ 8, 4, 2, "it has format 2, and this layerfs reads format 1" },
		{ 12, 1, 2, "it has a newer encoding" },
		{ 119, 1, 1, "it has a newer encoding" },
		{ 0 },
	};

	assert_each_refused(cases, 0, -EPROTONOSUPPORT);
}

static void bad_table_entry_fails_its_page_with_the_cause(void **state)
{
	static const struct bad_field page_entries[] = {
		{ 4, 4, SAMPLE_DATA_PAGES, "page at offset 4096: the page table is damaged" },
		{ 12, 4, 0, "page at offset 20480: it does not match its hash" },
		{ 0 },
	};
	static const struct bad_field frame_entries[] = {
		{ 0, 8, LAYER_HEADER_BYTES - 1, "page at offset 0: the frame table is damaged" },
		{ 0, 8, UINT64_MAX, "the frame table is damaged" },
		{ 0, 8, LAYER_HEADER_BYTES + 4 * PAGE_BYTES, "the frame table is damaged" },
		{ 0, 8, LAYER_HEADER_BYTES + 1, "it does not match its hash" },
		{ 8, 4, 0, "the frame table is damaged" },
		{ 8, 4, 2 * PAGE_BYTES + 1, "the frame table is damaged" },
		{ 24, 4, 100, "page at offset 8192: its frame does not decompress" },
		{ 0 },
	};

	assert_each_refused(page_entries, offsetof(struct layer_header, page_table), -EBADMSG);
	assert_each_refused(frame_entries, offsetof(struct layer_header, frame_table), -EBADMSG);
}

static void forge_one_extent(struct forged_layer *layer, const struct layerfs_id *base,
			     struct extent extent)
{
	CLEANUP(array_freep) byte_list index = { 0 };

	forge_index(&index, PAGES * PAGE_BYTES, base, &extent, 1);
	bytes_append(&index, NULL, extent.kind == EXTENT_DATA ? extent.count * SHA256_BYTES : 0);
	forge_layer(layer, &index, &(struct forged_encoding){ 0 });
}

static void layers_that_do_not_fit_together_are_refused(void **state)
{
	enum {
		BASE,
		ZEROS,
		COPY,
		COPY_OF_HOLE,
		COPY_PAST_DATA,
		COPY_OF_ZEROS,
		LAYERS
	};
	static const struct {
		size_t layers[3], count, pages;
		const char *words;
	} cases[] = {
		{ { BASE, ZEROS, COPY }, 3, PAGES, NULL },
		{ { BASE }, 1, PAGES - 1, "it is longer than the file that it is in" },
		{ { COPY }, 1, PAGES, "which is not the bottom layer" },
		{ { ZEROS, BASE, COPY }, 3, PAGES, "which is not the bottom layer" },
		{ { BASE, COPY_OF_HOLE }, 2, PAGES, "is not of data in its base" },
		{ { BASE, COPY_PAST_DATA }, 2, PAGES, "is not of data in its base" },
		{ { ZEROS, COPY_OF_ZEROS }, 2, PAGES, "is not of data in its base" },
		{ { BASE, ZEROS, ZEROS }, 3, PAGES, "twice" },
	};
	struct forged_layer layers[LAYERS] = { 0 };
	const struct layerfs_id *base = &layers[BASE].header.id;
	struct memory_store store;

	forge_one_extent(&layers[BASE], NULL, (struct extent){ 2, 4, 0, EXTENT_DATA });
	forge_one_extent(&layers[ZEROS], NULL, (struct extent){ 2, 2, 0, EXTENT_ZERO });
	forge_one_extent(&layers[COPY], base, (struct extent){ 8, 2, 4, EXTENT_COPY });
	forge_one_extent(&layers[COPY_OF_HOLE], base, (struct extent){ 8, 2, 1, EXTENT_COPY });
	forge_one_extent(&layers[COPY_PAST_DATA], base, (struct extent){ 8, 2, 5, EXTENT_COPY });
	forge_one_extent(&layers[COPY_OF_ZEROS], &layers[ZEROS].header.id,
			 (struct extent){ 8, 2, 2, EXTENT_COPY });
	memory_store_init(&store, layers, LAYERS);

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		CLEANUP(stack_freep) struct stack *stack = NULL;
		struct layerfs_error err = { 0 };
		struct layerfs_id ids[3];
		const struct manifest_entry file = { .length = cases[i].pages * PAGE_BYTES,
						     .layers = ids,
						     .layer_count = cases[i].count };

		for (size_t n = 0; n < cases[i].count; n++)
			ids[n] = layers[cases[i].layers[n]].header.id;
		assert_refused(stack_open(&store.store, &file, &stack, BLOB_WAIT, &err),
			       cases[i].words ? -EBADMSG : 0, &err, cases[i].words ?: "");
	}
	for (size_t i = 0; i < LAYERS; i++)
		forged_layer_free(&layers[i]);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(bad_index_is_refused_with_its_cause),
		cmocka_unit_test(bad_header_is_refused_with_its_cause),
		cmocka_unit_test(newer_layer_is_refused_by_name),
		cmocka_unit_test(bad_table_entry_fails_its_page_with_the_cause),
		cmocka_unit_test(layers_that_do_not_fit_together_are_refused),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
