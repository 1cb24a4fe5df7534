/*
 * A restore, as the mount sees it: the readers of one snapshot's file, flat or composed, from an
 * open until they have all gone or their faults have died down. It has the file's working set and
 * the trace of their reads, and ends by learning from the two. Thread-safe.
 */
#pragma once

#include "fs/cache/learn.h"
#include "fs/tree/worker.h"
#include "layers/records/working_set_copy.h"

/* Where a VM finds the file's pages. */
enum mapping {
	MAPPING_FLAT,
	MAPPING_COMPOSED,
	MAPPING_CLONE, /* a disk, which is read through kept.h */
	MAPPINGS,
};

struct restore {
	struct locator locator;
	struct content *file;
	atomic_bool has_ended, has_huge_readahead;
	_Atomic uint64_t faults; /* reads of its clients, so far */

	/* After restore_load(). */
	struct page_order set;
	size_t probe; /* see learn() */
	struct working_set_copy *copy;

	/* The prefetcher's. */
	atomic_bool is_running[MAPPINGS], has_read;
	atomic_bool is_idle;		 /* see CONTROL_IDLE */
	_Atomic uint64_t waiting_handle; /* the last open, while it has had no prefetch */
	_Atomic int waiting_mapping;
	_Atomic uint64_t starts_at;	/* if no fault comes before */
	atomic_bool is_awaited;		/* a thread sleeps until then */
	atomic_bool is_guess;		/* the flat file was prefetched, and has had no fault */
	_Atomic uint64_t served_handle; /* the last open that has had one */
	_Atomic uint64_t composing_handle;
	atomic_bool is_put_off; /* a flat mapping's, for the sake of that */

	/* Private. */
	struct content *snapshot;
	struct restore *_Atomic predecessor;
	pthread_mutex_t loading;
	atomic_bool was_loaded;
	bool learns;
	atomic_bool is_outdated; /* it has taught much that its own set lacks */
	struct trace trace;
	ARRAY(struct open_file *) members; /* as the trace's readers; NULL once closed */
	size_t users, clients, active_clients, learners;
	uint64_t busy_since, faults_at_tick, faults_learnt;
	LIST_ENTRY(restore) link;
};

/* Those that return a restore return a reference, or NULL. */
void restore_put(struct restore *restore);
DEFINE_CLEANUP(struct restore *, restore_put)

/* A client's @file joins the restore that it is for. A MAPS file only names that. */
struct restore *restore_note_open(struct worker *worker, struct open_file *file, pid_t opener);
/* The prefetcher's @file joins @restore, which may be NULL. */
void restore_join(struct restore *restore, struct open_file *file);
struct restore *restore_note_read(struct worker *worker, struct open_file *file,
				  struct page_range pages, bool is_fault);
void restore_note_close(struct worker *worker, struct open_file *file);
/* Whether @file, and the layers that @thread opens next, are for a restore at all. */
struct restore *restore_expect(struct worker *worker, struct open_file *file, pid_t thread,
			       bool is_expected);
/* One that has no readers, for the set of the snapshot's @file. */
struct restore *restore_get(struct worker *worker, const struct origin *file);

/* Whether restore_load() is likely to find a set. It reads none. */
bool restore_may_have_set(struct worker *worker, const struct restore *restore);
/* Reads the set, the first time. False if there is none. */
bool restore_load(struct worker *worker, struct restore *restore);

/* Clients' files that are in a restore, and ended restores that are still learnt from. */
size_t restores_unfinished(void);
/* Call it now and then. */
void restores_tick(struct worker *worker);
/* At the end. An unmount does not wait for the last closes to be delivered. */
void restores_end_all(struct worker *worker);
