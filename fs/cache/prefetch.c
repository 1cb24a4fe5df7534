#include "fs/cache/prefetch.h"

#include <time.h>

#include "fs/cache/populate.h"
#include "fs/daemon/threads.h"
#include "layers/read/map_entry.h"
#include "support/io.h"

/* Ample time to open MAPS/FILE after FILE. The flat file's pages would then be a second copy. */
#define FIRST_FAULT_NS 100000000ULL
/* A fault that is held back finds its next pages on their way, and need not read around them. */
#define LONGEST_HOLD_NS 20000000L

static atomic_size_t running;

size_t prefetch_running(void)
{
	return running;
}

static int add_flat(struct worker *worker, struct population *population, const struct place *place,
		    const uint64_t *pages, size_t count)
{
	struct file_pages file = { .path = tree_path_of_data(&worker->contents, place) };

	if (array_reserve(&file.pages, count) < 0 || array_reserve(&population->files, 1) < 0) {
		free(file.path);
		free(file.pages.items);
		return -ENOMEM;
	}
	memcpy(file.pages.items, pages, count * sizeof(*pages));
	file.pages.count = count;
	return array_push(&population->files, file);
}

static int add_composed(struct worker *worker, struct population *population,
			const struct stack *stack, const uint64_t *pages, size_t count)
{
	/* For each layer, the position of its file plus one. */
	CLEANUP(freep) size_t *positions = calloc(stack->layer_count + 1, sizeof(*positions));
	int ret = positions ? 0 : -ENOMEM;

	for (size_t i = 0; ret == 0 && i < count; i++) {
		const struct map_entry entry = map_entry_at(stack, pages[i]);

		if (!entry.layer)
			continue;
		if (!positions[entry.depth]) {
			const struct place file = place_of(entry.depth ? NODE_PAGES : NODE_FLAT,
							   &entry.layer->id, TOP_ENTRY);

			if (array_push(&population->files, (struct file_pages){ 0 }) < 0)
				return -ENOMEM;
			positions[entry.depth] = population->files.count;
			population->files.items[population->files.count - 1].path =
				tree_path_of_data(&worker->contents, &file);
		}
		ret = array_push(&population->files.items[positions[entry.depth] - 1].pages,
				 entry.source);
	}
	return ret;
}

/* Takes @population, which says what the pages are read for and has no files yet. */
static int prefetch_pages(struct worker *worker, struct population population,
			  const struct place *place, const struct stack *composed,
			  const uint64_t *pages, size_t count)
{
	int ret = 0;

	population.prefetched_for = place->key;
	if (count > 0)
		ret = composed ? add_composed(worker, &population, composed, pages, count)
			       : add_flat(worker, &population, place, pages, count);
	if (ret == 0)
		ret = populate(worker, &population);
	population_free(&population);
	return ret;
}

int prefetch_warm(struct worker *worker, const struct place *place, const struct content *file,
		  enum mapping mapping, const uint64_t *pages, size_t count,
		  const struct read_mode *mode)
{
	lazy_prefetch(file->stack, pages, count, mode);
	return prefetch_pages(worker, (struct population){ .reader = READER_WARMING }, place,
			      mapping == MAPPING_COMPOSED ? file->stack : NULL, pages, count);
}

static page_list list_range(struct page_range range, const struct content *content)
{
	const uint64_t end = MIN(range.page + range.count, pages_in(content->measures.size));
	page_list pages = { 0 };

	for (uint64_t page = range.page; page < end && array_push(&pages, page) == 0;)
		page++;
	return pages;
}

void prefetch_from_remote(const struct content *content, struct page_range range,
			  const struct read_mode *mode)
{
	CLEANUP(array_freep) page_list pages = list_range(range, content);

	if (content->stack)
		lazy_prefetch(content->stack, pages.items, pages.count, mode);
}

static void prefetch_window(struct worker *worker, const struct prefetch *next)
{
	CLEANUP(content_putp) struct content *content = NULL;
	CLEANUP(array_freep) page_list pages = { 0 };

	if (content_get(&worker->contents, &next->scanned, &content, &next->thread->mode, NULL) < 0)
		return;
	running++;
	state_count(worker->state, COUNT_SCAN_WINDOWS, 1);
	prefetch_from_remote(content, next->window, &next->thread->mode);
	pages = list_range(next->window, content);
	prefetch_pages(worker, (struct population){ .reader = READER_SCAN_WINDOW }, &next->scanned,
		       NULL, pages.items, pages.count);
	running--;
}

/* False if the set's hashes cannot be had: each page would meet the same damage or outage again. */
static bool prepare(struct worker *worker, struct restore *restore, const struct read_mode *mode)
{
	return restore_load(worker, restore) &&
	       working_set_load_hashes(restore->file->stack, restore->set->pages,
				       restore->set->count, mode) == 0;
}

/* Leaves in @pages those of the set that only a lazy layer has, and fetches them. */
static void fetch_uncopied(struct worker *worker, const struct restore *restore, page_list *pages,
			   const struct read_mode *mode)
{
	const struct stack *stack = restore->file->stack;
	bool is_lazy = false;

	for (size_t i = 0; !is_lazy && i < stack->layer_count; i++)
		is_lazy = !store_has(worker->store, AREA_LAYERS, &stack->layers[i]->id);
	if (is_lazy && working_set_copy_lacks(restore->copy, pages) == 0)
		lazy_prefetch(stack, pages->items, pages->count, mode);
}

/* True if the caller is now to call prefetch_set(). */
static bool claim(struct restore *restore, enum mapping mapping)
{
	restore->waiting_handle = 0;
	if (atomic_exchange(&restore->is_running[mapping], true))
		return false;
	running++;
	restore->has_read = false;
	while (sem_trywait(&restore->queued) == 0)
		continue;
	return true;
}

/* What is here goes first. Its reads wait for no remote, so the rest is read again once fetched. */
static void prefetch_set(struct worker *worker, struct restore *restore, enum mapping mapping,
			 const struct read_mode *mode)
{
	const struct population set = { .reader = READER_WORKING_SET, .queued = &restore->queued };
	const struct stack *composed = mapping == MAPPING_COMPOSED ? restore->file->stack : NULL;
	CLEANUP(array_freep) page_list rest = { 0 };
	const bool is_ready = prepare(worker, restore, mode);

	if (is_ready)
		prefetch_pages(worker, set, &restore->place, composed, restore->set->pages,
			       restore->set->count);
	sem_post(&restore->queued);
	if (is_ready) {
		fetch_uncopied(worker, restore, &rest, mode);
		prefetch_pages(worker, set, &restore->place, composed, rest.items, rest.count);
		working_set_copy_trim(restore->copy);
	}
	restore->is_running[mapping] = false;
	running--;
}

static bool is_waiting(struct worker *worker, const struct restore *restore)
{
	const uint64_t handle = restore->waiting_handle;

	return handle && handles_find(&worker->handles, handle);
}

/* One thread waits for all opens of the file, and the last of them decides. */
static void await_first_fault(struct worker *worker, struct prefetch *next)
{
	CLEANUP(array_freep) page_list fetched = { 0 };
	struct restore *restore = next->restore;

	if (atomic_exchange(&restore->is_awaited, true))
		return;
	if (prepare(worker, restore, &next->thread->mode))
		fetch_uncopied(worker, restore, &fetched, &next->thread->mode);
	while (is_waiting(worker, restore) && now_ns() - restore->opened_at < FIRST_FAULT_NS)
		usleep(FIRST_FAULT_NS / 1000 / 10);
	restore->is_awaited = false;
	next->mapping = (enum mapping)restore->waiting_mapping;
	next->is_due = is_waiting(worker, restore) && next->mapping != MAPPINGS &&
		       claim(restore, next->mapping);
}

void prefetch_run(struct worker *worker, struct prefetch *next)
{
	if (next->was_opened || next->is_due || next->window.count > 0)
		thread_will_block(next->thread);
	if (next->was_opened) {
		await_first_fault(worker, next);
		running--;
	}
	if (next->is_due)
		prefetch_set(worker, next->restore, next->mapping, &next->thread->mode);
	if (next->window.count > 0)
		prefetch_window(worker, next);
	restore_put(next->restore);
}

void prefetch_note_open(struct worker *worker, struct open_file *file, bool is_writable,
			struct prefetch *next)
{
	const struct place *place = &file->handle->place;
	struct restore *restore;

	if (!worker->state->options.prefetch || file->reader != READER_CLIENT)
		return;
	file->is_unread = file->content->stack;
	if (place->origin.kind != ORIGIN_SNAPSHOT ||
	    (place->key.kind != NODE_STACK && place->key.kind != NODE_MAP))
		return;
	next->restore = restore = restore_get(worker, &place->origin);
	if (!restore)
		return;
	running++;
	next->was_opened = true;
	restore->opened_at = now_ns();
	if (place->key.kind == NODE_MAP) {
		restore->was_composed = true;
		restore->waiting_mapping = MAPPING_COMPOSED;
	} else {
		/* To map a writable descriptor empties the cache, so only a fault will do. */
		restore->waiting_mapping = is_writable ? MAPPINGS : MAPPING_FLAT;
		restore->waiting_handle = file->handle->number;
	}
}

static void await_queued(struct thread *thread, struct restore *restore)
{
	struct timespec until;

	if (sem_trywait(&restore->queued) < 0) {
		thread_will_block(thread);
		clock_gettime(CLOCK_MONOTONIC, &until);
		until.tv_sec += (until.tv_nsec + LONGEST_HOLD_NS) / 1000000000;
		until.tv_nsec = (until.tv_nsec + LONGEST_HOLD_NS) % 1000000000;
		sem_clockwait(&restore->queued, CLOCK_MONOTONIC, &until);
	}
	sem_post(&restore->queued);
}

struct page_supplier *prefetch_note_read(struct worker *worker, struct open_file *file,
					 struct prefetch *next)
{
	const struct place *place = &file->handle->place;
	const bool is_first = file->is_unread && atomic_exchange(&file->is_unread, false);
	const struct stack *stack = file->content->stack;
	struct restore *restore;

	next->mapping = place->origin.kind == ORIGIN_LAYER ? MAPPING_COMPOSED : MAPPING_FLAT;
	if (file->reader != READER_CLIENT)
		restore = restore_find(&file->prefetched_for);
	else if (next->mapping == MAPPING_COMPOSED)
		restore = restore_find_composed(stack->layers[0]);
	else
		restore =
			is_first ? restore_get(worker, &place->origin) : restore_find(&place->key);
	next->restore = restore;
	if (!restore || !restore_load(worker, restore))
		return NULL;

	if (file->reader == READER_WORKING_SET && !atomic_exchange(&restore->has_read, true))
		state_count(worker->state, COUNT_PREFETCHES, 1);
	next->is_due = is_first && claim(restore, next->mapping);
	if (file->reader == READER_CLIENT && !next->is_due)
		await_queued(next->thread, restore);
	return working_set_copy_supplier(restore->copy);
}

void prefetch_cancel(const struct open_file *file)
{
	CLEANUP(restore_putp) struct restore *restore = restore_find(&file->handle->place.key);

	if (restore)
		restore->waiting_handle = 0;
}
