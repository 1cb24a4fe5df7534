/* Any bytes as the working set of one known layer. Whatever is read with it must be that layer's.
 */
#include "layers/records/working_set_copy.h"
#include "layers/records/working_set_write.h"
#include "tests/fixtures/sample_layer.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/scratch_store.h"

static struct sample_layer sample;
static struct forged_layer forged;
static struct manifest_entry file = { "memory", false, sizeof(sample.flat), &forged.header.id, 1 };
static struct layerfs_store *store;
static struct stack *stack;
static struct reader *reader;

static void set_up(void)
{
	static struct memory_store layers;

	sample_layer_init(&sample);
	sample_layer_forge(&sample, 0, &forged);
	memory_store_init(&layers, &forged, 1);
	store = fuzz_store();
	require(reader_new(BLOB_WAIT, &reader, NULL) == 0);
	require(stack_open(&layers.store, &file, &stack, BLOB_WAIT, NULL) == 0);
}

static void make_seeds(void)
{
	static uint64_t pages[] = { 4, 2, 3, 0, 6, SAMPLE_PAGES };
	static const struct layerfs_id snapshot;

	set_up();
	fuzz_put(store->area_fds[AREA_SNAPSHOTS], id_hex(&snapshot).text, "", 0);
	for (size_t count = 1; count <= ARRAY_SIZE(pages); count++) {
		const struct new_set set = { &snapshot, &file, stack,
					     .pages = &(page_list){ pages, count, count } };
		CLEANUP(freep) char *record = NULL;
		size_t len;

		require(working_set_save(store, &set, NULL) == 0);
		require(store_read(store, AREA_WORKING_SETS, id_hex(file.layers).text, MIB, &record,
				   &len, NULL) == 0);
		fuzz_seed(record, len);
	}
}

static bool run(const uint8_t *data, size_t len)
{
	static uint8_t flat[SAMPLE_PAGES][PAGE_BYTES];
	CLEANUP(working_set_closep) struct working_set *set = NULL;
	CLEANUP(array_freep) page_list pages = { 0 };
	struct layerfs_error err;
	struct working_set_copy *copy;

	fuzz_put(store->area_fds[AREA_WORKING_SETS], id_hex(file.layers).text, data, len);
	if (fuzz_refused(working_set_open(store, &file, &set, &err), &err))
		return false;
	require(pages_within(&set->pages, file.length, &pages) == 0);
	copy = working_set_copy_open(store, &file, stack);
	for (size_t i = 0; i < pages.count; i++) {
		require(pages.items[i] < SAMPLE_PAGES);
		if (i % 2)
			working_set_copy_set_aside(copy, pages.items[i]);
	}
	reader_set_supplier(reader, working_set_copy_supplier(copy));
	require(reader_read_pages(reader, stack, flat, 0, SAMPLE_PAGES, NULL) == 0);
	require(memcmp(flat, sample.flat, sizeof(flat)) == 0);
	working_set_copy_free(copy);
	return true;
}

FUZZ_TARGET(working_set)
