#include "layers/records/working_set_copy.h"

#include <fcntl.h>

/* Reads come nearly in order, so this many unpack each batch once. */
#define KEPT_BATCHES 4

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
	const struct working_set *set;
	const struct stack *stack;
	size_t layers; /* of @stack, that the set was recorded over */
	ARRAY(struct copied_page) pages;

	pthread_mutex_t lock;
	pthread_cond_t loaded;
	bool is_read_ahead;
	struct unpacked_batch batches[KEPT_BATCHES];
};

static int compare_pages(const void *left, const void *right)
{
	const struct copied_page *a = left, *b = right;

	if (a->layer != b->layer)
		return (uintptr_t)a->layer < (uintptr_t)b->layer ? -1 : 1;
	return (a->data_page > b->data_page) - (a->data_page < b->data_page);
}

/* NULL for a page of zeros. */
static const struct stack_run *run_at(const struct stack *stack, uint64_t page)
{
	const size_t number = stack_find(stack, page);
	const struct stack_run *run = number < stack->run_count ? &stack->runs[number] : NULL;

	return run && run->page <= page && run->kind != EXTENT_ZERO ? run : NULL;
}

static bool is_copied(const struct working_set_copy *copy, size_t position,
		      const struct stack_run *run)
{
	const uint64_t *offsets = &copy->set->batch_offsets[position / WORKING_SET_BATCH_PAGES];

	return run->layer < copy->layers && offsets[1] > offsets[0];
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
	const struct copied_page wanted = { layer, (uint32_t)data_page, 0 }, *found = NULL;
	const struct unpacked_batch *batch;

	if (copy->pages.count > 0)
		found = bsearch(&wanted, copy->pages.items, copy->pages.count, sizeof(wanted),
				compare_pages);
	if (!found)
		return false;

	LOCK_SCOPE(&copy->lock);
	batch = find_batch(copy, found->position / WORKING_SET_BATCH_PAGES);
	if (!batch || found->position % WORKING_SET_BATCH_PAGES >= batch->pages)
		return false;
	memcpy(page, batch->buffer->pages[found->position % WORKING_SET_BATCH_PAGES], PAGE_BYTES);
	return true;
}

struct working_set_copy *working_set_copy_new(const struct working_set *set,
					      const struct stack *stack,
					      const struct layerfs_id *owner)
{
	struct working_set_copy *copy = malloc(sizeof(*copy));

	if (!copy)
		return NULL;
	*copy = (struct working_set_copy){ .supplier = { supply },
					   .set = set,
					   .stack = stack,
					   .layers = stack->layer_count,
					   .lock = PTHREAD_MUTEX_INITIALIZER,
					   .loaded = PTHREAD_COND_INITIALIZER };
	while (copy->layers > 0 && !id_equal(&stack->layers[copy->layers - 1]->id, owner))
		copy->layers--;
	if (array_reserve(&copy->pages, set->count) < 0)
		return copy;
	for (size_t i = 0; i < set->count; i++) {
		const struct stack_run *run = run_at(stack, set->pages[i]);

		if (run && is_copied(copy, i, run))
			copy->pages.items[copy->pages.count++] = (struct copied_page){
				stack_run_source(stack, run),
				(uint32_t)(run->data_page + set->pages[i] - run->page), (uint32_t)i
			};
	}
	if (copy->pages.count > 0)
		qsort(copy->pages.items, copy->pages.count, sizeof(*copy->pages.items),
		      compare_pages);
	return copy;
}

void working_set_copy_free(struct working_set_copy *copy)
{
	if (!copy)
		return;
	working_set_copy_trim(copy);
	free(copy->pages.items);
	free(copy);
}

struct page_supplier *working_set_copy_supplier(struct working_set_copy *copy)
{
	return &copy->supplier;
}

int working_set_copy_lacks(const struct working_set_copy *copy, page_list *pages)
{
	for (size_t i = 0; i < copy->set->count; i++) {
		const struct stack_run *run = run_at(copy->stack, copy->set->pages[i]);

		if (run && !is_copied(copy, i, run) && array_push(pages, copy->set->pages[i]) < 0)
			return -ENOMEM;
	}
	return 0;
}

void working_set_copy_trim(struct working_set_copy *copy)
{
	LOCK_SCOPE(&copy->lock);

	for (size_t i = 0; i < KEPT_BATCHES; i++)
		if (!copy->batches[i].is_loading)
			batch_buffer_free(TAKE_PTR(copy->batches[i].buffer));
	if (TAKE_VALUE(copy->is_read_ahead, false))
		posix_fadvise(copy->set->fd, 0, 0, POSIX_FADV_DONTNEED);
}
