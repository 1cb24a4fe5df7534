#include "fs/cache/record.h"

#include <search.h>

#include "fs/daemon/log.h"
#include "layers/read/map_entry.h"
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
	struct content *flat; /* the snapshot's file */
	/* What was opened: a view of this layer of it, or with NULL that file itself. */
	const struct layer *layer;
	enum layer_view view;
	uint64_t node_id;
	struct recorded_file *file;
	pthread_mutex_t lock;
	page_list touched; /* in the opened file */
	LIST_ENTRY(recording) link;
};

/* Held while a set is saved, too, so that the end of the worker waits for that. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *recorded_files;
static LIST_HEAD(, recording) recordings;
/* A composed mapping opens MAPS/FILE, and then the files of that one's layers. */
static struct origin last_mapped;
/* Read without the lock. */
static atomic_size_t open_count, unsaved_count;

static int compare_pages(const void *a, const void *b)
{
	uint64_t left = *(const uint64_t *)a, right = *(const uint64_t *)b;

	return (left > right) - (left < right);
}

/* Also drops repeats, and what a set has no room for. */
static void sort_pages(page_list *pages)
{
	size_t kept = 1;

	if (pages->count == 0)
		return;
	qsort(pages->items, pages->count, sizeof(*pages->items), compare_pages);
	for (size_t i = 1; i < pages->count; i++)
		if (pages->items[i] != pages->items[kept - 1])
			pages->items[kept++] = pages->items[i];
	pages->count = MIN(kept, MAX_WORKING_SET_PAGES);
}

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
	content_put(recording->flat);
	free(recording->touched.items);
	free(recording);
}
DEFINE_CLEANUP(struct recording *, recording_free)

static struct origin find_origin(const struct place *opened)
{
	LOCK_SCOPE(&lock);

	if (opened->key.kind == NODE_MAP)
		last_mapped = opened->origin;
	return opened->origin.kind == ORIGIN_LAYER ? last_mapped : opened->origin;
}

static bool is_recorded(uint64_t node_id)
{
	for (struct recording *at = LIST_FIRST(&recordings); at; at = LIST_NEXT(at, link))
		if (at->node_id == node_id)
			return true;
	return false;
}

void record_open(struct worker *worker, struct open_file *file, const struct read_mode *mode)
{
	CLEANUP(recording_freep) struct recording *recording = NULL;
	const struct place *opened = &file->handle->place;
	const struct stack *stack = file->content->stack;
	struct origin origin;

	origin = find_origin(opened);
	if (!stack || stack->layer_count == 0 || origin.kind == ORIGIN_NONE)
		return;
	recording = calloc(1, sizeof(*recording));
	if (!recording ||
	    content_get_file(&worker->contents, &origin, &recording->flat, mode, NULL) < 0)
		return;
	recording->layer = opened->origin.kind == ORIGIN_LAYER ? stack->layers[0] : NULL;
	recording->view = opened->key.kind == NODE_PAGES ? LAYER_PACKED : LAYER_FLAT;
	recording->node_id = file->handle->node_id;
	pthread_mutex_init(&recording->lock, NULL);

	LOCK_SCOPE(&lock);
	recording->file = find_or_add(&recording->flat->key);
	if (!recording->file)
		return;
	file->starts_cold = !is_recorded(recording->node_id);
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

	if (touched->count >= 2 * MAX_WORKING_SET_PAGES)
		sort_pages(touched);
	for (uint64_t page = offset / PAGE_BYTES; page < pages_in(offset + len); page++)
		if (array_push(touched, page) < 0)
			return;
}

/* Adds the pages of the snapshot's file that the @touched ones of a layer's file give. */
static void add_composed(const struct recording *recording, page_list *pages)
{
	const struct stack *stack = recording->flat->stack;
	const page_list *touched = &recording->touched;
	struct map_entry entry;

	for (uint64_t page = 0; page < pages_in(stack->length); page += entry.count) {
		entry = longest_map_entry_at(stack, page);
		if (entry.layer != recording->layer || entry.view != recording->view)
			continue;
		for (size_t i = pages_search(touched->items, touched->count, entry.source);
		     i < touched->count && touched->items[i] < entry.source + entry.count; i++)
			if (array_push(pages, page + (touched->items[i] - entry.source)) < 0)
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
	sort_pages(touched);
	if (recording->layer) {
		add_composed(recording, pages);
	} else if (array_reserve(pages, touched->count) == 0) {
		memcpy(pages->items + pages->count, touched->items,
		       touched->count * sizeof(uint64_t));
		pages->count += touched->count;
	}
	sort_pages(pages);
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
	if (working_set_save(worker->store, recording->flat->stack, file->pages.items,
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
