#include "fs/cache/record.h"

#include <search.h>

#include "fs/cache/page_list.h"
#include "fs/daemon/log.h"
#include "fs/daemon/threads.h"
#include "layers/records/working_set.h"

/* Of one snapshot's file. */
struct recorded_file {
	struct node_key key;
	page_list pages; /* sorted */
	bool is_unsaved;
	size_t readers;
};

/* Of one handle. */
struct recording {
	struct purpose purpose;
	struct recorded_file *file;
	pthread_mutex_t lock;
	page_list touched; /* in the opened file */
	LIST_ENTRY(recording) link;
};

/* Held while a set is saved, too, so that the end of the worker waits for that. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *recorded_files;
static LIST_HEAD(, recording) recordings;
/* Read without the lock. */
static atomic_size_t open_count, unsaved_count;

static struct recorded_file *find_or_add(const struct node_key *key)
{
	struct recorded_file *fresh = calloc(1, sizeof(*fresh)), **found = NULL;

	if (fresh) {
		fresh->key = *key;
		found = tsearch(fresh, &recorded_files, key_compare);
	}
	if (!found || *found != fresh)
		free(fresh);
	return found ? *found : NULL;
}

static void recording_free(struct recording *recording)
{
	purpose_release(&recording->purpose);
	free(recording->touched.items);
	free(recording);
}
DEFINE_CLEANUP(struct recording *, recording_free)

void record_open(struct worker *worker, struct open_file *file, const struct opener *opener)
{
	CLEANUP(recording_freep) struct recording *recording = calloc(1, sizeof(*recording));

	if (!recording || !purpose_find(&worker->tree.contents, file, opener, &recording->purpose))
		return;
	pthread_mutex_init(&recording->lock, NULL);
	threads_will_block();

	LOCK_SCOPE(&lock);
	recording->file = find_or_add(&recording->purpose.file->key);
	if (!recording->file)
		return;
	recording->file->readers++;
	open_count++;
	LIST_INSERT_HEAD(&recordings, recording, link);
	file->recording = TAKE_PTR(recording);
}

void record_read(struct open_file *file, uint64_t offset, size_t len)
{
	struct recording *recording = file->recording;
	page_list *touched = &recording->touched;
	LOCK_SCOPE(&recording->lock);

	if (touched->count >= 2 * MAX_WORKING_SET_PAGES) {
		page_list_sort(touched);
		touched->count = MIN(touched->count, MAX_WORKING_SET_PAGES);
	}
	for (uint64_t page = offset / PAGE_BYTES; page < pages_in(offset + len); page++)
		if (array_push(touched, page) < 0)
			return;
}

/* Adds the pages of the snapshot's file that the @touched ones of a layer's file give. */
static void add_composed(const struct purpose *purpose, const page_list *touched, page_list *pages)
{
	const struct stack *stack = purpose->file->stack;
	struct piece piece;

	for (uint64_t page = 0; page < pages_in(stack->length); page += piece.count) {
		piece = longest_piece_at(stack, page);
		if (piece.layer != purpose->layer || piece.view != purpose->view)
			continue;
		for (size_t i = page_list_search(touched, piece.source);
		     i < touched->count && touched->items[i] < piece.source + piece.count; i++)
			if (array_push(pages, page + (touched->items[i] - piece.source)) < 0)
				return;
	}
}

static void merge(struct recording *recording)
{
	page_list *touched = &recording->touched, *pages = &recording->file->pages;
	size_t before = pages->count;
	LOCK_SCOPE(&recording->lock);

	if (touched->count == 0)
		return;
	page_list_sort(touched);
	if (recording->purpose.layer) {
		add_composed(&recording->purpose, touched, pages);
	} else if (array_reserve(pages, touched->count) == 0) {
		memcpy(pages->items + pages->count, touched->items,
		       touched->count * sizeof(uint64_t));
		pages->count += touched->count;
	}
	page_list_sort(pages);
	pages->count = MIN(pages->count, MAX_WORKING_SET_PAGES);
	if (pages->count > before && !recording->file->is_unsaved) {
		recording->file->is_unsaved = true;
		unsaved_count++;
	}
}

/* Hold the lock. */
static void finish(struct worker *worker, struct recording *recording)
{
	struct recorded_file *file = recording->file;
	struct layerfs_error err;

	LIST_REMOVE(recording, link);
	merge(recording);
	if (--file->readers > 0 || !file->is_unsaved)
		return;
	if (working_set_save(worker->store, recording->purpose.file->stack, file->pages.items,
			     file->pages.count, &err) < 0) {
		log_line(LOG_ERR, "cannot save a working set: %s", err.message);
		return;
	}
	file->is_unsaved = false;
	unsaved_count--;
	state_count(worker->state, COUNT_WORKING_SETS_SAVED, 1);
}

void record_close(struct worker *worker, struct open_file *file)
{
	CLEANUP(recording_freep)
	struct recording *recording = atomic_exchange(&file->recording, NULL);

	if (!recording)
		return;
	threads_will_block();
	LOCK_SCOPE(&lock);
	finish(worker, recording);
	open_count--;
}

size_t record_open_files(void)
{
	return open_count;
}

size_t record_unsaved_sets(void)
{
	return unsaved_count;
}

void record_save_all(struct worker *worker)
{
	/* Never unlocked: a thread that is still closing a file must not finish it again. */
	pthread_mutex_lock(&lock);
	while (!LIST_EMPTY(&recordings))
		finish(worker, LIST_FIRST(&recordings));
}
