/*
 * Well-formed layers in any order, against a model that paints them page by page. Each byte of the
 * input is a page of a layer: its low bits the kind of extent, the rest a copy's source.
 */
#include "layers/read/diff.h"
#include "tests/fixtures/forge.h"
#include "tests/fuzz/fuzz.h"

#define PAGES ((size_t)16)
#define MAX_LAYERS ((size_t)8)

/* In place of its hash, a data page has its layer and its offset. */
typedef uint8_t page_hashes[PAGES][SHA256_BYTES];

static void make_seeds(void)
{
	static const uint8_t layers[3][PAGES] = {
		{ 1, 1, 1, 1, 0, 1, 1, 0, 0, 1 },
		{ 2, 0, 1, 1, 0, 3 | 0 << 2, 3 | 1 << 2, 3 | 9 << 2 },
		{ 0, 1, 2, 0, 3 | 6 << 2, 0, 1, [PAGES - 1] = 1 },
	};

	for (size_t count = 1; count <= ARRAY_SIZE(layers); count++)
		fuzz_seed(layers, count * PAGES);
}

static void forge(struct forged_layer *layers, size_t number, const uint8_t *codes)
{
	CLEANUP(array_freep) byte_list index = { 0 };
	const struct layerfs_id elsewhere = { { 1 } }, *base = NULL;
	struct extent extents[PAGES];
	size_t count = 0;

	for (size_t page = 0; page < PAGES; page++) {
		struct extent next = { page, 1, (codes[page] >> 2) % PAGES, codes[page] & 3 };

		if (next.kind == EXTENT_COPY)
			base = number ? &layers[0].header.id : &elsewhere;
		if (count > 0 && extent_continues(&extents[count - 1], &next))
			extents[count - 1].count++;
		else if (next.kind)
			extents[count++] = next;
	}
	/* The lengths differ, so that no two layers are the same one. */
	forge_index(&index, PAGES * PAGE_BYTES - number, base, extents, count);
	for (size_t page = 0; page < PAGES; page++)
		if ((codes[page] & 3) == EXTENT_DATA)
			bytes_append(&index, (uint8_t[SHA256_BYTES]){ 1 + number, page },
				     SHA256_BYTES);
	forge_layer(&layers[number], &index, &(struct forged_encoding){ 0 });
}

/* False if a copy that shows has no source. */
static bool paint(const uint8_t *data, size_t count, page_hashes hashes)
{
	memset(hashes, 0, sizeof(page_hashes));
	for (size_t page = 0; page < PAGES; page++) {
		size_t layer = count - 1, source = page;
		uint8_t code;

		while (layer > 0 && !(data[layer * PAGES + page] & 3))
			layer--;
		code = data[layer * PAGES + page];
		if ((code & 3) == EXTENT_COPY) {
			source = (code >> 2) % PAGES;
			code = data[source];
			if (layer == 0 || (code & 3) != EXTENT_DATA)
				return false;
			layer = 0;
		}
		if ((code & 3) == EXTENT_DATA)
			memcpy(hashes[page], (uint8_t[]){ 1 + layer, source }, 2);
	}
	return true;
}

static void check_stack(const struct stack *stack, page_hashes expected)
{
	page_hashes hashes;

	require(stack_page_hashes(stack, 0, PAGES, hashes, BLOB_WAIT, NULL) == 0);
	require(memcmp(hashes, expected, sizeof(hashes)) == 0);
	for (size_t page = 0; page < PAGES; page++) {
		require((stack_next_data(stack, page) == page) == (expected[page][0] != 0));
		require((stack_next_hole(stack, page) == page) == (expected[page][0] == 0));
	}
}

static int note_difference(void *differing, uint64_t page, uint64_t count)
{
	memset((bool *)differing + page, true, count);
	return 0;
}

/* What a writer does: the top layer over the others, without those that then give no page. */
static void check_extension(struct layerfs_store *store, struct manifest_entry file,
			    const struct stack *whole, page_hashes expected)
{
	CLEANUP(stack_freep) struct stack *below = NULL, *extended = NULL;
	bool differing[PAGES] = { 0 };
	page_hashes before;

	file.layer_count--;
	if (stack_open(store, &file, &below, BLOB_WAIT, NULL) < 0)
		return;
	require(stack_extend(below, whole->layers[file.layer_count], file.length, &extended,
			     NULL) == 0);
	check_stack(extended, expected);

	require(stack_page_hashes(below, 0, PAGES, before, BLOB_WAIT, NULL) == 0);
	require(stack_diff(below, extended, note_difference, differing, BLOB_WAIT, NULL) == 0);
	for (size_t page = 0; page < PAGES; page++)
		require(differing[page] == (memcmp(before[page], expected[page], 2) != 0));
}

static bool check(const uint8_t *data, const struct forged_layer *layers, size_t count)
{
	CLEANUP(stack_freep) struct stack *stack = NULL;
	static struct memory_store store;
	struct layerfs_id ids[MAX_LAYERS];
	const struct manifest_entry file = { .length = PAGES * PAGE_BYTES,
					     .layers = ids,
					     .layer_count = count };
	struct layerfs_error err;
	page_hashes expected;
	bool valid = paint(data, count, expected);

	for (size_t i = 0; i < count; i++)
		ids[i] = layers[i].header.id;
	memory_store_init(&store, layers, count);
	require(fuzz_refused(stack_open(&store.store, &file, &stack, BLOB_WAIT, &err), &err) ==
		!valid);
	if (valid) {
		check_stack(stack, expected);
		check_extension(&store.store, file, stack, expected);
	}
	return valid;
}

static bool run(const uint8_t *data, size_t len)
{
	struct forged_layer layers[MAX_LAYERS] = { 0 };
	size_t count = MIN(len / PAGES, MAX_LAYERS);
	bool valid;

	for (size_t i = 0; i < count; i++)
		forge(layers, i, data + i * PAGES);
	valid = count > 0 && check(data, layers, count);
	for (size_t i = 0; i < count; i++)
		forged_layer_free(&layers[i]);
	return valid;
}

FUZZ_TARGET(stack)
