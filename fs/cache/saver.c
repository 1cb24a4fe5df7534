#include "fs/cache/saver.h"

#include <sys/resource.h>
#include <time.h>

#include "fs/daemon/log.h"
#include "layers/records/working_set_copy.h"
#include "layers/records/working_set_write.h"
#include "layers/store/store.h"
#include "support/io.h"
#include "support/thread.h"

/* A learnt set is written at most this often. */
#define REST_NS 5000000000ULL
/* Past either, the oldest learnt sets are forgotten. */
#define MAX_SETS 1024
#define MAX_PAGES ((size_t)16 << 20)
#define NICENESS 10

struct entry {
	struct locator locator;
	struct page_order set;
	bool is_due, is_saving, has_failed;
	uint64_t rests_until;
	TAILQ_ENTRY(entry) link;
};

static struct {
	pthread_mutex_t lock;
	pthread_cond_t changed;
	TAILQ_HEAD(, entry) entries; /* the oldest first */
	size_t count, pages;
	bool has_thread, is_flushing;
} saver = { .lock = PTHREAD_MUTEX_INITIALIZER,
	    .changed = PTHREAD_COND_INITIALIZER,
	    .entries = TAILQ_HEAD_INITIALIZER(saver.entries) };

/* The body may forget the entry. */
#define FOR_EACH_ENTRY(at)                                                                         \
	for (struct entry * next_, *(at) = TAILQ_FIRST(&saver.entries);                            \
	     (at) && (next_ = TAILQ_NEXT(at, link), true); (at) = next_)

static bool is_learnt(const struct entry *entry)
{
	return entry->set.flags & SET_LEARNT;
}

/* Hold the lock for these three. */
static struct entry *find(const struct node_key *file)
{
	FOR_EACH_ENTRY (entry)
		if (key_compare(&entry->locator.key, file) == 0)
			return entry;
	return NULL;
}

static void forget(struct entry *entry)
{
	TAILQ_REMOVE(&saver.entries, entry, link);
	saver.count--;
	saver.pages -= entry->set.pages.count;
	page_order_free(&entry->set);
	free(entry);
}

static size_t count_pending(void)
{
	size_t count = 0;

	FOR_EACH_ENTRY (entry)
		count += entry->is_due || entry->is_saving;
	return count;
}

static bool copy_set(const struct entry *entry, struct page_order *set)
{
	set->flags = entry->set.flags;
	array_append(&set->dropped, entry->set.dropped.items, entry->set.dropped.count);
	return array_append(&set->pages, entry->set.pages.items, entry->set.pages.count) == 0;
}

static int save(struct worker *worker, const struct origin *origin, const struct page_order *set,
		struct layerfs_error *err)
{
	CLEANUP(content_putp) struct content *snapshot = NULL, *file = NULL;
	CLEANUP(working_set_copy_freep) struct working_set_copy *old = NULL;
	const struct manifest_entry *entry;
	int ret = content_get_manifest(&worker->contents, &origin->id, &snapshot, err)
			  ?: content_get_file(&worker->contents, origin, &file, BLOB_NO_WAIT, err);

	if (ret != 0)
		return store_has(worker->store, AREA_SNAPSHOTS, &origin->id) ? ret : 0;
	store_renew_area(worker->store, AREA_LEARNT);
	entry = &snapshot->manifest->entries[origin->entry];
	old = working_set_copy_open(worker->store, entry, file->stack);
	ret = working_set_save(worker->store,
			       &(struct new_set){ &origin->id, entry, file->stack,
						  working_set_copy_supplier(old), &set->pages,
						  set->flags, &set->dropped },
			       err);
	working_sets_trim(worker->store);
	state_count(worker->state, COUNT_WORKING_SETS_SAVED, ret == 0);
	return ret;
}

/* Waits for an entry to write, and copies it. A recorded one stays, for later runs to add to. */
static struct entry *take_due(struct origin *origin, struct page_order *set)
{
	LOCK_SCOPE(&saver.lock);

	for (;;) {
		const uint64_t now = now_ns();
		uint64_t next = UINT64_MAX;

		FOR_EACH_ENTRY (entry) {
			if (entry->rests_until > now && !saver.is_flushing) {
				next = MIN(next, entry->rests_until);
			} else if (entry->is_due) {
				entry->is_due = false;
				entry->is_saving = true;
				*origin = entry->locator.origin;
				copy_set(entry, set);
				return entry;
			} else if (is_learnt(entry) && !entry->has_failed) {
				forget(entry);
			}
		}
		pthread_cond_clockwait(&saver.changed, &saver.lock, CLOCK_MONOTONIC,
				       &(struct timespec){ (time_t)(next / 1000000000),
							   (long)(next % 1000000000) });
	}
}

static void *save_for_ever(void *worker)
{
	setpriority(PRIO_PROCESS, (id_t)gettid(), getpriority(PRIO_PROCESS, 0) + NICENESS);
	for (;;) {
		CLEANUP(page_order_free) struct page_order set = { 0 };
		struct layerfs_error err;
		struct origin origin;
		struct entry *entry = take_due(&origin, &set);
		const int ret =
			set.pages.count ? save(worker, &origin, &set, &err) : error_no_memory(&err);

		if (ret < 0 && !(set.flags & SET_LEARNT))
			log_line(LOG_ERR, "cannot save a working set: %s", err.message);

		LOCK_SCOPE(&saver.lock);
		entry->is_saving = false;
		entry->has_failed = ret < 0;
		entry->rests_until = is_learnt(entry) ? now_ns() + REST_NS : 0;
		pthread_cond_broadcast(&saver.changed);
	}
	return NULL;
}

void saver_put(struct worker *worker, const struct locator *locator, struct page_order *set)
{
	LOCK_SCOPE(&saver.lock);
	struct entry *entry = find(&locator->key);
	pthread_t thread;

	if (entry)
		TAILQ_REMOVE(&saver.entries, entry, link);
	else if ((entry = calloc(1, sizeof(*entry))))
		saver.count++;
	else
		return;
	TAILQ_INSERT_TAIL(&saver.entries, entry, link);
	saver.pages += set->pages.count - entry->set.pages.count;
	page_order_free(&entry->set);
	entry->set = TAKE_VALUE(*set, (struct page_order){ 0 });
	entry->locator = *locator;

	if (!saver.has_thread)
		saver.has_thread = thread_start(&thread, save_for_ever, worker) == 0;
	entry->is_due = saver.has_thread;
	entry->has_failed = !saver.has_thread;
	FOR_EACH_ENTRY (old)
		if ((saver.count > MAX_SETS || saver.pages > MAX_PAGES) && old != entry &&
		    is_learnt(old) && !old->is_saving)
			forget(old);
	pthread_cond_broadcast(&saver.changed);
}

bool saver_get(const struct node_key *file, struct page_order *set)
{
	LOCK_SCOPE(&saver.lock);
	const struct entry *entry = find(file);

	return entry && (!set || copy_set(entry, set));
}

size_t saver_pending(void)
{
	LOCK_SCOPE(&saver.lock);

	return count_pending();
}

size_t saver_failed(void)
{
	LOCK_SCOPE(&saver.lock);
	size_t count = 0;

	FOR_EACH_ENTRY (entry)
		count += entry->has_failed && !is_learnt(entry);
	return count;
}

void saver_flush(void)
{
	LOCK_SCOPE(&saver.lock);

	saver.is_flushing = true;
	pthread_cond_broadcast(&saver.changed);
	while (count_pending() > 0)
		pthread_cond_wait(&saver.changed, &saver.lock);
}
