#include "layers/records/working_set_copy.h"

#include <fcntl.h>

#include "support/bitmap.h"

/* Reads come nearly in order, so this many unpack each batch once. */
#define KEPT_BATCHES 8
/* Captures are born with a list alone, so the copy may lie some records down. */
#define RECORDS_TRIED 8

/* By what a page is in its layer, which is the same through every file that shows it. */
struct copied_page {
	const struct layer *layer;
	uint32_t data_page;
	uint32_t position; /* in the set */
};

struct unpacked_batch {
	size_t number, pages;
	bool is_loading;
	struct batch_buffer *buffer; /* NULL while it holds no batch */
};

struct working_set_copy {
	struct page_supplier supplier;
	struct working_set *set;
	const struct stack *stack;
	ARRAY(struct copied_page) pages;

	pthread_mutex_t lock;
	pthread_cond_t loaded;
	bool is_read_ahead;
	struct unpacked_batch batches[KEPT_BATCHES];
	struct page_aside {
		bool is_wanted;
		uint8_t *bytes;
	} * aside; /* by position, up to the last that is copied */
	size_t positions;
};

static int compare_pages(const void *left, const void *right)
{
	const struct copied_page *a = left, *b = right;

	if (a->layer != b->layer)
		return (uintptr_t)a->layer < (uintptr_t)b->layer ? -1 : 1;
	return (a->data_page > b->data_page) - (a->data_page < b->data_page);
}

/* Without a layer for a page of zeros, or one that lies above the set. */
static struct copied_page locate(const struct working_set_copy *copy, uint64_t page)
{
	const struct stack *stack = copy->stack;
	const size_t number = stack_find(stack, page);
	const struct stack_run *run = number < stack->run_count ? &stack->runs[number] : NULL;

	if (!run || run->page > page || run->kind == EXTENT_ZERO ||
	    run->layer >= copy->set->name.layers)
		return (struct copied_page){ 0 };
	return (struct copied_page){ stack_run_source(stack, run),
				     (uint32_t)(run->data_page + page - run->page), 0 };
}

static const struct copied_page *find(const struct working_set_copy *copy,
				      struct copied_page wanted)
{
	return bsearch(&wanted, copy->pages.items, copy->pages.count, sizeof(wanted),
		       compare_pages);
}

static void put_aside(struct working_set_copy *copy, const struct unpacked_batch *batch)
{
	const size_t first = batch->number * WORKING_SET_BATCH_PAGES;

	for (size_t i = 0; i < batch->pages && first + i < copy->positions; i++) {
		struct page_aside *page = &copy->aside[first + i];

		if (page->is_wanted && !page->bytes && (page->bytes = malloc(PAGE_BYTES)))
			memcpy(page->bytes, batch->buffer->pages[i], PAGE_BYTES);
	}
}

static bool holds(const struct unpacked_batch *batch, size_t number)
{
	return batch->buffer && batch->number == number;
}

/* Hold the lock, which this lets go meanwhile. False without memory. */
static bool load(struct working_set_copy *copy, size_t number)
{
	struct unpacked_batch *batch = &copy->batches[number % KEPT_BATCHES];
	const bool is_first = !TAKE_VALUE(copy->is_read_ahead, true);

	if (!batch->buffer && !(batch->buffer = batch_buffer_new()))
		return false;
	batch->number = number;
	batch->is_loading = true;
	pthread_mutex_unlock(&copy->lock);
	if (is_first)
		posix_fadvise(copy->set->fd, 0, 0, POSIX_FADV_WILLNEED);
	batch->pages = working_set_unpack(copy->set, number, batch->buffer);
	pthread_mutex_lock(&copy->lock);
	batch->is_loading = false;
	put_aside(copy, batch);
	pthread_cond_broadcast(&copy->loaded);
	return true;
}

/* Hold the lock. Whoever would wait for another thread unpacks the next batch instead. */
static const struct unpacked_batch *find_batch(struct working_set_copy *copy, size_t number)
{
	const struct unpacked_batch *batch = &copy->batches[number % KEPT_BATCHES];
	const struct unpacked_batch *next = &copy->batches[(number + 1) % KEPT_BATCHES];

	while (batch->is_loading || !holds(batch, number)) {
		if (!batch->is_loading) {
			if (!load(copy, number))
				return NULL;
		} else if (next->is_loading || holds(next, number + 1) ||
			   number + 1 == working_set_batches(copy->set) ||
			   !load(copy, number + 1)) {
			pthread_cond_wait(&copy->loaded, &copy->lock);
		}
	}
	return batch;
}

static bool supply(struct page_supplier *supplier, const struct layer *layer, uint64_t data_page,
		   uint8_t *page)
{
	struct working_set_copy *copy = CONTAINER_OF(supplier, struct working_set_copy, supplier);
	const struct copied_page *found =
		find(copy, (struct copied_page){ layer, (uint32_t)data_page, 0 });
	const struct unpacked_batch *batch;

	if (!found)
		return false;

	LOCK_SCOPE(&copy->lock);
	if (copy->aside[found->position].bytes) {
		memcpy(page, copy->aside[found->position].bytes, PAGE_BYTES);
		return true;
	}
	batch = find_batch(copy, found->position / WORKING_SET_BATCH_PAGES);
	if (!batch || found->position % WORKING_SET_BATCH_PAGES >= batch->pages)
		return false;
	memcpy(page, batch->buffer->pages[found->position % WORKING_SET_BATCH_PAGES], PAGE_BYTES);
	return true;
}

static int index_pages(struct working_set_copy *copy)
{
	const struct working_set *set = copy->set;

	for (size_t i = 0; i < set->pages.count; i++) {
		const uint64_t *offsets = &set->batch_offsets[i / WORKING_SET_BATCH_PAGES];
		struct copied_page page = { 0 };

		if (offsets[1] > offsets[0])
			page = locate(copy, set->pages.items[i]);
		page.position = (uint32_t)i;
		if (page.layer && array_push(&copy->pages, page) < 0)
			return -ENOMEM;
		copy->positions = page.layer ? i + 1 : copy->positions;
	}
	if (copy->positions == 0)
		return -ENOENT;
	qsort(copy->pages.items, copy->pages.count, sizeof(*copy->pages.items), compare_pages);
	copy->aside = calloc(copy->positions, sizeof(*copy->aside));
	return copy->aside ? 0 : -ENOMEM;
}

struct working_set_copy *working_set_copy_open(const struct layerfs_store *store,
					       const struct manifest_entry *file,
					       const struct stack *stack)
{
	CLEANUP(working_set_copy_freep) struct working_set_copy *copy = malloc(sizeof(*copy));
	struct manifest_entry below = *file;

	if (!copy)
		return NULL;
	*copy = (struct working_set_copy){ .supplier = { supply },
					   .stack = stack,
					   .lock = PTHREAD_MUTEX_INITIALIZER,
					   .loaded = PTHREAD_COND_INITIALIZER };
	for (int i = 0; i < RECORDS_TRIED && working_set_open(store, &below, &copy->set, NULL) == 0;
	     i++) {
		if (working_set_has_copy(copy->set))
			return index_pages(copy) == 0 ? TAKE_PTR(copy) : NULL;
		below.layer_count = copy->set->name.layers - 1;
		working_set_close(TAKE_PTR(copy->set));
	}
	/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
	return NULL;
}

void working_set_copy_free(struct working_set_copy *copy)
{
	if (!copy)
		return;
	working_set_copy_trim(copy);
	for (size_t i = 0; copy->aside && i < copy->positions; i++)
		free(copy->aside[i].bytes);
	free(copy->aside);
	free(copy->pages.items);
	working_set_close(copy->set);
	free(copy);
}

struct page_supplier *working_set_copy_supplier(struct working_set_copy *copy)
{
	return copy ? &copy->supplier : NULL;
}

static void move_pages(const page_list *from, uint64_t *is_left, uint64_t end, page_list *to)
{
	for (size_t i = 0; i < from->count; i++) {
		const uint64_t page = from->items[i];

		if (page < end && bitmap_has(is_left, page)) {
			bitmap_clear(is_left, page);
			to->items[to->count++] = page;
		}
	}
}

bool working_set_copy_has(const struct working_set_copy *copy, uint64_t page)
{
	return copy && find(copy, locate(copy, page));
}

void working_set_copy_order(const struct working_set_copy *copy, page_list *pages)
{
	const uint64_t end = copy ? pages_in(copy->stack->length) : 0;
	CLEANUP(freep) uint64_t *is_left = copy ? bitmap_new(end) : NULL;
	CLEANUP(array_freep) page_list given = { 0 };

	if (!is_left || array_append(&given, pages->items, pages->count) < 0)
		return; /* NOLINT(clang-analyzer-unix.Malloc) */
	for (size_t i = 0; i < given.count; i++)
		bitmap_set(is_left, given.items[i]);
	pages->count = 0;
	move_pages(&copy->set->pages, is_left, end, pages);
	move_pages(&given, is_left, end, pages);
}

void working_set_copy_set_aside(struct working_set_copy *copy, uint64_t page)
{
	const struct copied_page *found = copy ? find(copy, locate(copy, page)) : NULL;

	if (found)
		copy->aside[found->position].is_wanted = true;
}

void working_set_copy_trim(struct working_set_copy *copy)
{
	if (!copy)
		return;

	LOCK_SCOPE(&copy->lock);
	for (size_t i = 0; i < KEPT_BATCHES; i++)
		if (!copy->batches[i].is_loading)
			batch_buffer_free(TAKE_PTR(copy->batches[i].buffer));
	if (TAKE_VALUE(copy->is_read_ahead, false))
		posix_fadvise(copy->set->fd, 0, 0, POSIX_FADV_DONTNEED);
}
