#include "fs/cache/restores.h"

#include <search.h>

#include "fs/cache/saver.h"
#include "fs/daemon/log.h"
#include "support/io.h"

#define SECOND_NS 1000000000ULL
/* It ends when its faults have died down, but the first request may take a while to come. */
#define SHORTEST_NS (30 * SECOND_NS)
#define LONGEST_NS (600 * SECOND_NS)
#define QUIET_FAULTS_A_SECOND 64
#define UNREAD_NS (5 * SECOND_NS)
#define RECENT_MAPS 256
/* A set that has grown to so much of its size is worth a new restore. */
#define OUTDATING_PERCENT 125

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t learnt = PTHREAD_COND_INITIALIZER;
static void *by_key;		      /* the latest of each file, until it has been learnt from */
static LIST_HEAD(, restore) restores; /* that have not ended */
static atomic_size_t unfinished;
/* A composed mapping opens MAPS/FILE, and then the files of that one's layers. */
static struct recent_map {
	pid_t opener;
	struct origin origin;
} recent_maps[RECENT_MAPS];

/* Hold the lock. */
static struct restore *use(struct restore *restore)
{
	if (restore)
		restore->users++;
	return restore;
}

static bool was_last_user(struct restore *restore)
{
	LOCK_SCOPE(&lock);

	return --restore->users == 0;
}

void restore_put(struct restore *restore)
{
	while (restore && was_last_user(restore)) {
		struct restore *predecessor = restore->predecessor;

		working_set_copy_free(restore->copy);
		page_order_free(&restore->set);
		trace_free(&restore->trace);
		free(restore->members.items);
		content_put(restore->file);
		content_put(restore->snapshot);
		free(restore);
		restore = predecessor;
	}
}

static struct restore *restore_of(const struct open_file *file)
{
	LOCK_SCOPE(&lock);

	return use(file->restore);
}

/* Takes *@snapshot and *@file if there is none yet. The list holds a reference. */
static struct restore *find_or_add(const struct origin *origin, struct content **snapshot,
				   struct content **file)
{
	LOCK_SCOPE(&lock);
	struct restore **found = tfind(&(*file)->key, &by_key, key_compare), *restore;

	if (found && !(*found)->has_ended)
		return use(*found);
	restore = malloc(sizeof(*restore));
	if (!restore)
		return NULL;
	*restore = (struct restore){ .locator = { (*file)->key, *origin },
				     .probe = NO_PROBES,
				     .loading = PTHREAD_MUTEX_INITIALIZER,
				     .users = 2,
				     .busy_since = now_ns() };
	if (found) {
		restore->predecessor = use(TAKE_VALUE(*found, restore));
	} else if (!tsearch(restore, &by_key, key_compare)) {
		free(restore);
		return NULL;
	}
	restore->snapshot = TAKE_PTR(*snapshot);
	restore->file = TAKE_PTR(*file);
	LIST_INSERT_HEAD(&restores, restore, link);
	return restore;
}

static struct restore *get_latest(struct worker *worker, const struct origin *origin)
{
	CLEANUP(content_putp) struct content *snapshot = NULL, *file = NULL;

	if (origin->kind != ORIGIN_SNAPSHOT ||
	    content_get_manifest(&worker->contents, &origin->id, &snapshot, NULL) < 0 ||
	    content_get_file(&worker->contents, origin, &file, BLOB_NO_WAIT, NULL) < 0 ||
	    file->stack->layer_count == 0)
		return NULL;
	return find_or_add(origin, &snapshot, &file);
}

static const struct manifest_entry *entry_of(const struct restore *restore)
{
	return &restore->snapshot->manifest->entries[restore->locator.origin.entry];
}

bool restore_may_have_set(struct worker *worker, const struct restore *restore)
{
	struct set_name name;

	if (restore->was_loaded)
		return restore->set.pages.count > 0;
	return restore->predecessor || saver_get(&restore->locator.key, NULL) ||
	       working_set_find(worker->store, entry_of(restore), &name);
}

static void choose_probes(struct restore *restore)
{
	restore->probe = arc4random_uniform(PROBED_GROUP_PAGES);
	for (size_t i = restore->probe; i < restore->set.pages.count; i += PROBED_GROUP_PAGES)
		working_set_copy_set_aside(restore->copy, restore->set.pages.items[i]);
}

/* A set that a user recorded is prefetched whole, and only a child adds to it. */
static void load_set(struct worker *worker, struct restore *restore)
{
	CLEANUP(working_set_closep) struct working_set *stored = NULL;
	const struct manifest_entry *entry = entry_of(restore);
	struct layerfs_error err;
	const int ret = working_set_open(worker->store, entry, &stored, &err);
	const bool is_own = stored && stored->name.layers == entry->layer_count;
	const bool is_recorded = is_own && !(stored->flags & SET_LEARNT);
	bool is_probed = true, is_guess = false;

	if (ret < 0 && ret != -ENOENT)
		log_warning(err.message);
	restore->learns = !is_recorded && !worker->state->options.no_learning;
	if (is_recorded || !saver_get(&restore->locator.key, &restore->set)) {
		is_probed = stored && stored->flags & SET_LEARNT;
		is_guess = stored && stored->flags & SET_DOUBTED && !working_set_has_copy(stored);
		restore->set.flags =
			is_own ? stored->flags : SET_LEARNT | (stored ? SET_DOUBTED : 0);
		if (stored && pages_within(&stored->pages, entry->length, &restore->set.pages) == 0)
			pages_within(&stored->dropped, entry->length, &restore->set.dropped);
	}
	if (restore->set.pages.count == 0 || !worker->state->options.prefetch)
		return;
	restore->copy = working_set_copy_open(worker->store, entry, restore->file->stack);
	/* A capture sees what was touched, but not when. Its parent may have learnt that since. */
	if (is_guess)
		working_set_copy_order(restore->copy, &restore->set.pages);
	if (restore->learns && is_probed)
		choose_probes(restore);
}

/* Returns it, once its lesson is with the saver. */
static struct restore *await_predecessor(struct restore *restore)
{
	LOCK_SCOPE(&lock);

	while (restore->predecessor && restore->predecessor->learners > 0)
		pthread_cond_wait(&learnt, &lock);
	return atomic_exchange(&restore->predecessor, NULL);
}

bool restore_load(struct worker *worker, struct restore *restore)
{
	if (!restore->was_loaded) {
		LOCK_SCOPE(&restore->loading);

		restore_put(await_predecessor(restore));
		if (!restore->was_loaded && worker->state->options.record) {
			restore->learns = true;
			saver_get(&restore->locator.key, &restore->set);
		} else if (!restore->was_loaded) {
			load_set(worker, restore);
		}
		restore->was_loaded = true;
	}
	return restore->set.pages.count > 0;
}

/* The layer that @file is of, if a composed mapping of @stack takes pages from that file. */
static const struct layer *mapped_layer(const struct open_file *file, const struct stack *stack)
{
	const struct layer *layer = file->content->stack->layers[0];

	for (size_t i = 0; i < stack->layer_count; i++)
		if (stack->layers[i] == layer &&
		    (i > 0) == (file->handle->locator.key.kind == NODE_PAGES))
			return layer;
	return NULL;
}

static bool is_shared(const struct open_file *file)
{
	for (struct restore *at = LIST_FIRST(&restores); at; at = LIST_NEXT(at, link))
		for (size_t i = 0; i < at->members.count; i++)
			if (at->members.items[i] && at->members.items[i] != file &&
			    at->members.items[i]->handle->node_id == file->handle->node_id)
				return true;
	return false;
}

void restore_join(struct restore *restore, struct open_file *file)
{
	const bool is_layer = file->handle->locator.origin.kind == ORIGIN_LAYER;
	struct trace_reader reader = { .is_prefetcher = file->reader != READER_CLIENT };

	if (!restore || (is_layer && !(reader.layer = mapped_layer(file, restore->file->stack))))
		return;

	LOCK_SCOPE(&lock);
	if (file->restore || restore->has_ended || array_reserve(&restore->members, 1) < 0 ||
	    array_push(&restore->trace.readers, reader) < 0)
		return;
	file->restore = restore;
	file->member = (uint32_t)restore->members.count;
	file->restored = restore->locator.origin;
	file->is_active = false;
	restore->members.items[restore->members.count++] = file;
	restore->clients += !reader.is_prefetcher;
	unfinished += !reader.is_prefetcher;
}

/* It ended between the two steps, if the file is then in none. */
static struct restore *join_latest(struct worker *worker, struct open_file *file,
				   struct origin origin)
{
	CLEANUP(restore_putp) struct restore *restore = NULL;

	do {
		restore_put(restore);
		restore = restore_get(worker, &origin);
		restore_join(restore, file);
	} while (restore && restore->has_ended && !file->restore);
	return restore_of(file);
}

static struct origin find_origin(const struct locator *opened, pid_t opener)
{
	struct recent_map *recent = &recent_maps[(uint32_t)opener % RECENT_MAPS];
	LOCK_SCOPE(&lock);

	if (opened->key.kind == NODE_MAP)
		*recent = (struct recent_map){ opener, opened->origin };
	if (opened->origin.kind != ORIGIN_LAYER)
		return opened->origin;
	return recent->opener == opener ? recent->origin : (struct origin){ 0 };
}

struct restore *restore_note_open(struct worker *worker, struct open_file *file, pid_t opener)
{
	const struct origin origin = find_origin(&file->handle->locator, opener);
	const struct stack *stack = file->content->stack;
	struct restore *restore;

	if (file->handle->locator.key.kind == NODE_MAP)
		return restore_get(worker, &origin);
	if (!stack || stack->layer_count == 0)
		return NULL;
	restore = join_latest(worker, file, origin);
	if (restore && worker->state->options.record) {
		LOCK_SCOPE(&lock);

		file->starts_cold = !is_shared(file);
	}
	return restore;
}

struct restore *restore_note_read(struct worker *worker, struct open_file *file,
				  struct page_range pages, bool is_fault)
{
	struct restore *restore;

	if (file->may_rejoin && atomic_exchange(&file->may_rejoin, false))
		restore_put(join_latest(worker, file, file->restored));
	if (!file->restore)
		return NULL;

	LOCK_SCOPE(&lock);
	restore = file->restore;
	if (!restore)
		return NULL;
	if (file->reader == READER_CLIENT) {
		restore->active_clients += !atomic_exchange(&file->is_active, true);
		if (restore->faults++ == 0)
			restore->busy_since = now_ns();
	}
	if (file->has_huge_readahead)
		restore->has_huge_readahead =
			restore->trace.readers.items[file->member].has_huge_readahead = true;
	if (pages.count > 0 && (!restore->was_loaded || restore->learns))
		trace_add(&restore->trace, file->member, pages, is_fault);
	return use(restore);
}

/* Hold the lock. */
static void leave(struct restore *restore, struct open_file *file)
{
	restore->members.items[file->member] = NULL;
	if (file->reader == READER_CLIENT) {
		restore->clients--;
		restore->active_clients -= file->is_active;
		unfinished--;
	}
	/* Last: a close that finds this takes no lock, and the record may be another file's. */
	file->restore = NULL;
}

struct restore *restore_expect(struct worker *worker, struct open_file *file, pid_t thread,
			       bool is_expected)
{
	const struct origin *origin = &file->handle->locator.origin;
	struct restore *restore = restore_get(worker, origin);

	if (is_expected && file->content && file->content->stack)
		restore_join(restore, file);

	LOCK_SCOPE(&lock);
	recent_maps[(uint32_t)thread % RECENT_MAPS] =
		(struct recent_map){ thread, is_expected ? *origin : (struct origin){ 0 } };
	for (size_t i = 0; restore && !is_expected && i < restore->members.count; i++)
		if (restore->members.items[i] && !restore->members.items[i]->is_active)
			leave(restore, restore->members.items[i]);
	return restore;
}

/* Hold the lock, and then call finish(). A VM that has hardly run, or is cut short, rejoins. */
static void end(struct restore *restore)
{
	restore->learners++;
	unfinished++;
	restore->has_ended = true;
	LIST_REMOVE(restore, link);
	for (size_t i = 0; i < restore->members.count; i++) {
		struct open_file *file = restore->members.items[i];

		if (!file)
			continue;
		file->may_rejoin = file->reader == READER_CLIENT &&
				   (!file->is_active || restore->faults < MIN_RESTORE_PAGES ||
				    restore->is_outdated);
		leave(restore, file);
	}
}

static void learn_from(struct worker *worker, struct restore *restore, const struct trace *trace)
{
	CLEANUP(page_order_free) struct page_order better = { 0 };

	restore_load(worker, restore);
	if (!restore->learns || !learn(&restore->set, trace->goes_on ? NO_PROBES : restore->probe,
				       trace, restore->file->stack, &better))
		return;
	if (better.pages.count > restore->set.pages.count * OUTDATING_PERCENT / 100)
		restore->is_outdated = true;
	saver_put(worker, &restore->locator, &better);
}

static void await_other_learner(const struct restore *restore)
{
	LOCK_SCOPE(&lock);

	while (restore->learners > 1)
		pthread_cond_wait(&learnt, &lock);
}

static void end_learning(struct restore *restore)
{
	LOCK_SCOPE(&lock);
	struct restore **latest = tfind(restore, &by_key, key_compare);

	if (--restore->learners == 0 && restore->has_ended && latest && *latest == restore)
		tdelete(restore, &by_key, key_compare);
	pthread_cond_broadcast(&learnt);
}

static void finish(struct worker *worker, struct restore *restore)
{
	restore_put(await_predecessor(restore));
	await_other_learner(restore);
	if (restore->faults > 0)
		learn_from(worker, restore, &restore->trace);
	end_learning(restore);
	unfinished--;
	restore_put(restore);
}

static bool end_if_outdated(struct restore *restore)
{
	LOCK_SCOPE(&lock);

	if (!restore->is_outdated || restore->has_ended)
		return false;
	end(restore);
	return true;
}

/* A VM that stays alive keeps its restore going, but the next must have what that has taught. */
struct restore *restore_get(struct worker *worker, const struct origin *origin)
{
	CLEANUP(restore_putp) struct restore *restore = get_latest(worker, origin);

	if (!restore || !end_if_outdated(restore))
		return TAKE_PTR(restore);
	finish(worker, restore);
	return get_latest(worker, origin);
}

/* Returns the restore, if that ends it. A file that is merely held open keeps none going. */
static struct restore *note_close(struct open_file *file)
{
	LOCK_SCOPE(&lock);
	struct restore *restore = file->restore;

	if (!restore)
		return NULL;
	leave(restore, file);
	if (file->reader != READER_CLIENT ||
	    (file->is_active ? restore->active_clients : restore->clients) > 0)
		return NULL;
	end(restore);
	return restore;
}

void restore_note_close(struct worker *worker, struct open_file *file)
{
	struct restore *ended = file->restore ? note_close(file) : NULL;

	if (ended)
		finish(worker, ended);
}

size_t restores_unfinished(void)
{
	return unfinished;
}

static bool begin_learning(struct restore *restore, struct trace *so_far)
{
	LOCK_SCOPE(&lock);

	return !restore->has_ended && trace_copy(&restore->trace, so_far) == 0 &&
	       ++restore->learners;
}

/* Its VM may run for long, and meanwhile the next can have what is known so far. */
static void learn_so_far(struct worker *worker, struct restore *restore)
{
	CLEANUP(trace_free) struct trace trace = { 0 };

	if (begin_learning(restore, &trace)) {
		learn_from(worker, restore, &trace);
		end_learning(restore);
	}
}

typedef ARRAY(struct restore *) restore_list;

static bool is_being_prefetched(const struct restore *restore)
{
	for (size_t i = 0; i < MAPPINGS; i++)
		if (restore->is_running[i])
			return true;
	return false;
}

static void find_due(bool is_recording, bool ends_all, restore_list *ended, restore_list *quiet)
{
	LOCK_SCOPE(&lock);
	const uint64_t now = now_ns();

	for (struct restore *at = LIST_FIRST(&restores), *next; at; at = next) {
		const uint64_t faults = at->faults, age = now - at->busy_since;
		const bool is_quiet =
			faults - TAKE_VALUE(at->faults_at_tick, faults) < QUIET_FAULTS_A_SECOND;
		const bool is_old = age > (faults == 0 ? UNREAD_NS
					   : is_quiet  ? SHORTEST_NS
						       : LONGEST_NS);

		next = LIST_NEXT(at, link);
		if (is_recording && at->clients > 0 && !ends_all)
			continue;
		if (ends_all || (is_old && !is_being_prefetched(at))) {
			if (array_push(ended, at) == 0)
				end(at);
		} else if (is_quiet && faults > at->faults_learnt + at->faults_learnt / 16 &&
			   array_push(quiet, at) == 0) {
			use(at)->faults_learnt = faults;
		}
	}
}

static void tend(struct worker *worker, bool ends_all)
{
	CLEANUP(array_freep) restore_list ended = { 0 }, quiet = { 0 };

	find_due(worker->state->options.record, ends_all, &ended, &quiet);
	for (size_t i = 0; i < ended.count; i++)
		finish(worker, ended.items[i]);
	for (size_t i = 0; i < quiet.count; i++) {
		learn_so_far(worker, quiet.items[i]);
		restore_put(quiet.items[i]);
	}
}

void restores_tick(struct worker *worker)
{
	static uint64_t last;

	if (now_ns() - last < SECOND_NS / 2)
		return;
	last = now_ns();
	tend(worker, false);
}

void restores_end_all(struct worker *worker)
{
	tend(worker, true);
	while (unfinished > 0)
		usleep(1000);
	saver_flush();
}
