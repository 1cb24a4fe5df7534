#include "fs/cache/prefetch.h"

#include "fs/cache/kept.h"
#include "fs/cache/populate.h"
#include "fs/cache/pressure.h"
#include "layers/read/map_entry.h"
#include "support/io.h"

/* Time to map a writable descriptor, which empties the cache, or to open MAPS/FILE after FILE. */
#define FIRST_FAULT_NS 5000000ULL
/* A wrong guess at the flat file of several layers has to be undone. */
#define FIRST_FLAT_FAULT_NS 30000000ULL
/* A set goes in rounds, between which it is fetched, paused or given up. The first is short. */
#define FIRST_ROUND_PAGES 4096
#define ROUND_PAGES 16384
/* So many are sorted, so that neighbours make one request. */
#define SORTED_PAGES 256
#define KEPT_AT_ONCE ((size_t)64)
#define WINDOW_PROBES 8
#define MIN_PROBE_STEP ((size_t)4)
#define PRESSURE_PAUSE_US 100000
#define PRESSURE_PAUSES 10
/* Of a layer without a set, the hashes of so many data pages are loaded before the first fault. */
#define HASHES_AHEAD_FROM 4096
#define HASHES_AHEAD_TO ((uint64_t)1 << 19)

static atomic_size_t running;

size_t prefetch_running(void)
{
	return running;
}

static int add_file(struct worker *worker, struct population *population, struct locator locator)
{
	if (array_reserve(&population->files, 1) < 0)
		return -ENOMEM;
	return array_push(
		&population->files,
		(struct file_pages){ .path = tree_path_of_data(&worker->contents, &locator) });
}

static int add_composed(struct worker *worker, struct population *population,
			const struct stack *stack, const page_list *pages)
{
	/* For each layer, the position of its file plus one. */
	CLEANUP(freep) size_t *positions = calloc(stack->layer_count + 1, sizeof(*positions));
	int ret = positions ? 0 : -ENOMEM;

	for (size_t i = 0; ret == 0 && i < pages->count; i++) {
		const struct map_entry entry = map_entry_at(stack, pages->items[i]);
		const enum node_kind kind = entry.view == LAYER_PACKED ? NODE_PAGES : NODE_FLAT;

		if (entry.layer && !positions[entry.depth]) {
			ret = add_file(worker, population,
				       locator_of(kind, &entry.layer->id, TOP_ENTRY));
			positions[entry.depth] = population->files.count;
		}
		if (entry.layer && ret == 0)
			ret = array_push(&population->files.items[positions[entry.depth] - 1].pages,
					 entry.source);
	}
	return ret; /* NOLINT(clang-analyzer-unix.Malloc) */
}

/* Takes @population, which says what the pages are read for and has no files yet. */
static int prefetch_pages(struct worker *worker, struct population population,
			  const struct locator *locator, const struct stack *composed,
			  const page_list *pages)
{
	int ret = 0;

	if (composed)
		ret = add_composed(worker, &population, composed, pages);
	else if (pages->count > 0 || population.evicts)
		ret = add_file(worker, &population, *locator)
			      ?: array_append(&population.files.items->pages, pages->items,
					      pages->count);
	if (ret == 0)
		ret = populate(worker, &population);
	population_free(&population);
	return ret;
}

static int compare_pages(const void *a, const void *b)
{
	const uint64_t left = *(const uint64_t *)a, right = *(const uint64_t *)b;

	return (left > right) - (left < right);
}

static void sort_in_pieces(page_list *pages, size_t piece)
{
	for (size_t i = 0; i < pages->count; i += piece)
		qsort(pages->items + i, MIN(piece, pages->count - i), sizeof(*pages->items),
		      compare_pages);
}

static void fetch_sorted(typeof(lazy_prefetch) *fetch, const struct stack *stack,
			 const page_list *pages, const struct read_mode *mode)
{
	CLEANUP(array_freep) page_list sorted = { 0 };

	if (array_append(&sorted, pages->items, pages->count) == 0)
		sort_in_pieces(&sorted, sorted.count);
	fetch(stack, sorted.items, sorted.count, mode);
}

int prefetch_warm(struct worker *worker, struct restore *restore, const struct locator *locator,
		  const struct content *file, enum mapping mapping, page_list *pages,
		  const struct read_mode *mode)
{
	const struct population warming = { READER_WARMING, restore, .awaits_each = true };

	fetch_sorted(lazy_prefetch, file->stack, pages, mode);
	sort_in_pieces(pages, SORTED_PAGES);
	return prefetch_pages(worker, warming, locator,
			      mapping == MAPPING_COMPOSED ? file->stack : NULL, pages);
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

/* A reader's faults on these show how much of a window it has used. */
static void leave_out_probes(page_list *pages)
{
	const size_t count = TAKE_VALUE(pages->count, 0);
	const size_t step = MAX(count / WINDOW_PROBES, MIN_PROBE_STEP);

	for (size_t i = 0; i < count; i++)
		if ((i + 1) % step != 0)
			pages->items[pages->count++] = pages->items[i];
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
	if (next->probes_window)
		leave_out_probes(&pages);
	prefetch_pages(worker, (struct population){ .reader = READER_SCAN_WINDOW, next->restore },
		       &next->scanned, NULL, &pages);
	running--;
}

/* False if a hash cannot be had: each page would meet the same damage or outage again. */
static bool load_hashes(const struct stack *stack, const page_list *pages,
			const struct read_mode *mode)
{
	uint8_t hash[1][SHA256_BYTES];
	int ret = 0;

	for (size_t i = 0; ret == 0 && i < pages->count; i++)
		ret = stack_page_hashes(stack, pages->items[i], 1, hash, mode, NULL);
	return ret == 0;
}

static const struct layer *lowest_lazy_layer(const struct worker *worker, const struct stack *stack)
{
	for (size_t i = 0; i < stack->layer_count; i++)
		if (!store_has(worker->store, AREA_LAYERS, &stack->layers[i]->id))
			return stack->layers[i];
	return NULL;
}

/* A few at a time, so that one that cannot be had costs little. */
static void keep_some(struct worker *worker, struct restore *restore, struct reader *reader,
		      const uint64_t *pages, size_t count, uint8_t *buf)
{
	const struct stack *stack = restore->file->stack;
	uint64_t missing[KEPT_AT_ONCE];
	size_t found = 0;

	for (size_t i = 0; i < count; i++) {
		bool is_missing;

		kept_read(stack, (struct page_range){ pages[i], 1 }, buf, &is_missing);
		missing[found] = pages[i];
		found += is_missing;
	}
	if (found == 0 || reader_gather(reader, stack, buf, missing, found, NULL) < 0)
		return;
	for (size_t i = 0; i < found; i++)
		kept_add(stack, (struct page_range){ missing[i], 1 }, buf + i * PAGE_BYTES, false);
	state_count(worker->state, COUNT_PAGES_PREFETCHED, found);
	state_count(worker->state, COUNT_PREFETCHES, !atomic_exchange(&restore->has_read, true));
}

static void keep_pages(struct worker *worker, struct restore *restore, const page_list *pages)
{
	struct handle handle = { .locator = restore->locator };
	struct open_file file = { .handle = &handle, .reader = READER_WORKING_SET };
	CLEANUP(freep) uint8_t *buf = malloc(KEPT_AT_ONCE * PAGE_BYTES);
	CLEANUP(reader_freep) struct reader *reader = NULL;

	if (!buf || reader_new(BLOB_NO_WAIT, &reader, NULL) < 0)
		return; // NOLINT(clang-analyzer-unix.Malloc)
	reader_set_supplier(reader, working_set_copy_supplier(restore->copy));
	restore_join(restore, &file);
	for (size_t i = 0; i < pages->count; i++) {
		if (i % KEPT_AT_ONCE == 0)
			keep_some(worker, restore, reader, pages->items + i,
				  MIN(KEPT_AT_ONCE, pages->count - i), buf);
		restore_put(restore_note_read(worker, &file,
					      (struct page_range){ pages->items[i], 1 }, false));
	}
	restore_note_close(worker, &file);
	worker_collect_counts(worker, reader);
}

static void prefetch_part(struct worker *worker, struct restore *restore, enum mapping mapping,
			  const page_list *pages, size_t position)
{
	const struct population set = { READER_WORKING_SET, restore, .position = position,
					.awaits_each = restore->has_huge_readahead };

	if (mapping == MAPPING_CLONE)
		keep_pages(worker, restore, pages);
	else
		prefetch_pages(worker, set, &restore->locator,
			       mapping == MAPPING_COMPOSED ? restore->file->stack : NULL, pages);
}

/* What the record has a copy of goes first, and need not wait for a remote. */
static bool prefetch_round(struct worker *worker, struct restore *restore, enum mapping mapping,
			   size_t first, size_t end, const struct read_mode *mode)
{
	CLEANUP(array_freep) page_list here = { 0 }, remote = { 0 }, fetched = { 0 };
	const struct stack *stack = restore->file->stack;
	const bool may_be_remote = lowest_lazy_layer(worker, stack);
	int ret = 0;

	for (size_t i = first; ret == 0 && i < end; i++) {
		const uint64_t page = restore->set.pages.items[i];
		const bool is_remote = may_be_remote && stack_next_data(stack, page) == page &&
				       !working_set_copy_has(restore->copy, page);

		if (is_remote)
			ret = array_push(&fetched, page);
		if (ret == 0 && i % PROBED_GROUP_PAGES != restore->probe)
			ret = array_push(is_remote ? &remote : &here, page);
	}
	sort_in_pieces(&here, SORTED_PAGES);
	sort_in_pieces(&remote, SORTED_PAGES);
	if (may_be_remote)
		fetch_sorted(lazy_prefetch_hashes, stack, &here, mode);
	if (ret < 0 || !load_hashes(stack, &here, mode))
		return false;
	prefetch_part(worker, restore, mapping, &here, first);
	fetch_sorted(lazy_prefetch, stack, &fetched, mode);
	prefetch_part(worker, restore, mapping, &remote, first);
	return true;
}

static bool await_memory(struct worker *worker, struct pressure *pressure)
{
	for (int i = 0; i < PRESSURE_PAUSES; i++) {
		if (!pressure_is_high(pressure))
			return true;
		state_count(worker->state, COUNT_PREFETCH_PAUSES, 1);
		usleep(PRESSURE_PAUSE_US);
	}
	return false;
}

/* True if the caller is now to call prefetch_set(). */
static bool claim(struct restore *restore, enum mapping mapping)
{
	const uint64_t waiting = atomic_exchange(&restore->waiting_handle, 0);

	if (waiting)
		restore->served_handle = waiting;
	if (atomic_exchange(&restore->is_running[mapping], true))
		return false;
	running++;
	return true;
}

static void prefetch_set(struct worker *worker, struct restore *restore, enum mapping mapping,
			 const struct read_mode *mode)
{
	const size_t count = restore->set.pages.count;
	const struct layer *lazy = lowest_lazy_layer(worker, restore->file->stack);
	struct pressure pressure = { 0 };

	/* With a copy, the first request would be for a fault, and wait for the handshakes. */
	if (lazy && restore->copy)
		lazy_connect(worker->lazy, &lazy->id);
	for (size_t first = 0, end; first < count && !(first && restore->has_ended); first = end) {
		end = MIN(count, first + (first ? ROUND_PAGES : FIRST_ROUND_PAGES));
		if (!await_memory(worker, &pressure) ||
		    !prefetch_round(worker, restore, mapping, first, end, mode))
			break;
	}
	working_set_copy_trim(restore->copy);
	restore->is_running[mapping] = false;
	running--;
}

static void load_first_hashes(const struct stack *stack)
{
	uint8_t hash[1][SHA256_BYTES];

	for (size_t i = 0; i < stack->layer_count; i++)
		for (uint64_t page = HASHES_AHEAD_FROM;
		     page < MIN(stack->layers[i]->index.data_pages, HASHES_AHEAD_TO);
		     page += HASHES_AHEAD_FROM)
			if (layer_page_hashes(stack->layers[i], page, 1, hash, BLOB_NO_WAIT, NULL) <
			    0)
				return;
}

static bool is_open(struct worker *worker, uint64_t handle)
{
	return handle && handles_find(&worker->handles, handle);
}

/* One thread waits for all opens of the file, and the last of them decides. */
static void await_first_fault(struct worker *worker, struct prefetch *next)
{
	struct restore *restore = next->restore;
	const bool has_set = restore_load(worker, restore);

	for (uint64_t now; (now = now_ns()) < restore->starts_at;)
		usleep((useconds_t)(MIN(restore->starts_at - now, FIRST_FAULT_NS) / 1000 + 1));
	restore->is_awaited = false;
	if (!is_open(worker, restore->waiting_handle))
		return;
	next->mapping = (enum mapping)restore->waiting_mapping;
	if (!has_set)
		load_first_hashes(restore->file->stack);
	else if (is_open(worker, restore->waiting_handle) && claim(restore, next->mapping))
		next->is_due = true;
	restore->is_guess = next->is_due && next->mapping == MAPPING_FLAT && restore->faults == 0;
}

/* Nobody maps the flat file after all, so its pages would be a second copy. */
static void undo_guess(struct worker *worker, struct restore *restore)
{
	while (restore->is_running[MAPPING_FLAT])
		usleep(1000);
	if (restore->has_read)
		prefetch_pages(worker, (struct population){ READER_WARMING, .evicts = true },
			       &restore->locator, NULL, &(page_list){ 0 });
}

void prefetch_run(struct worker *worker, struct prefetch *next)
{
	if (next->was_opened || next->is_due || next->undoes_guess || next->window.count > 0)
		thread_will_block(next->thread);
	if (next->undoes_guess)
		undo_guess(worker, next->restore);
	if (next->was_opened)
		await_first_fault(worker, next);
	if (next->is_due)
		prefetch_set(worker, next->restore, next->mapping, &next->thread->mode);
	if (next->window.count > 0)
		prefetch_window(worker, next);
	running -= (size_t)next->was_opened + next->undoes_guess;
	restore_put(next->restore);
}

void prefetch_cancel(struct prefetch *next, bool is_idle)
{
	if (is_idle)
		next->restore->is_idle = true;
	next->restore->waiting_handle = 0;
	next->undoes_guess = atomic_exchange(&next->restore->is_guess, false);
	running += next->undoes_guess;
}

void prefetch_note_composing(struct worker *worker, const struct open_file *file)
{
	CLEANUP(restore_putp)
	struct restore *restore = restore_get(worker, &file->handle->locator.origin);

	if (!restore || restore->file->stack->layer_count == 1)
		return;
	restore->composing_handle = file->handle->number;
	restore->waiting_handle = 0;
}

static enum mapping mapping_of(const struct open_file *file)
{
	return file->handle->locator.origin.kind == ORIGIN_LAYER ? MAPPING_COMPOSED : MAPPING_FLAT;
}

void prefetch_note_open(struct worker *worker, const struct open_file *file, struct prefetch *next)
{
	struct restore *restore = next->restore;
	const struct stack *stack = restore->file->stack;
	const bool is_flat = mapping_of(file) == MAPPING_FLAT;

	if (file->handle->locator.key.kind == NODE_MAP) {
		if (stack->layer_count > 1)
			prefetch_cancel(next, false);
		return;
	}
	if (is_flat)
		restore->is_idle = false;
	if (restore->is_idle || (is_flat && is_open(worker, restore->composing_handle)) ||
	    (stack->data_pages < HASHES_AHEAD_FROM && !restore_may_have_set(worker, restore)))
		return;
	restore->waiting_mapping = (int)mapping_of(file);
	restore->starts_at = now_ns() + (is_flat && stack->layer_count > 1 ? FIRST_FLAT_FAULT_NS
									   : FIRST_FAULT_NS);
	restore->waiting_handle = file->handle->number;
	next->was_opened = !atomic_exchange(&restore->is_awaited, true);
	running += next->was_opened;
}

void prefetch_note_clone(struct worker *worker, struct prefetch *next)
{
	next->mapping = MAPPING_CLONE;
	next->is_due = restore_load(worker, next->restore) && claim(next->restore, MAPPING_CLONE);
}

static bool starts_prefetch(struct worker *worker, struct restore *restore,
			    const struct open_file *file, bool is_first)
{
	if (mapping_of(file) == MAPPING_COMPOSED) {
		restore->is_put_off = false;
		/* Once for all the layers of a mapping: later handles have higher numbers. */
		return is_first && file->handle->number > restore->served_handle;
	}
	restore->is_guess = false;
	if (!is_open(worker, restore->composing_handle))
		return atomic_exchange(&restore->is_put_off, false) || is_first;
	if (is_first)
		restore->is_put_off = true;
	return false;
}

void prefetch_note_read(struct worker *worker, const struct open_file *file, bool is_first,
			struct prefetch *next)
{
	struct restore *restore = next->restore;

	if (!restore_load(worker, restore))
		return;
	if (file->reader == READER_WORKING_SET && !atomic_exchange(&restore->has_read, true))
		state_count(worker->state, COUNT_PREFETCHES, 1);
	if (file->reader != READER_CLIENT)
		return;
	state_count(worker->state, COUNT_READS_WAITED, 1);
	next->mapping = mapping_of(file);
	next->is_due =
		starts_prefetch(worker, restore, file, is_first) && claim(restore, next->mapping);
}
