/* The snapshots' files that have lately been opened, with their working sets. Thread-safe. */
#pragma once

#include <semaphore.h>

#include "fs/tree/worker.h"
#include "layers/records/working_set_copy.h"

/* Where a VM finds the file's pages. */
enum mapping {
	MAPPING_FLAT,
	MAPPING_COMPOSED,
	MAPPINGS,
};

struct restore {
	struct place place;
	struct content *file;
	/* Once restore_load() has returned true. */
	struct working_set *set;
	struct working_set_copy *copy;

	/* The prefetcher's. */
	atomic_bool is_running[MAPPINGS], has_read;
	atomic_bool was_composed, is_awaited;
	_Atomic uint64_t opened_at, waiting_handle;
	_Atomic int waiting_mapping;
	sem_t queued; /* 0 from the start of a prefetch until its first pages are on their way */

	/* Private. */
	struct layerfs_id owner;
	pthread_mutex_t loading;
	bool was_loaded;
	size_t users;
	uint64_t made_at;
	LIST_ENTRY(restore) link;
};

/* These return a reference, or NULL. This one makes it, if the snapshot's @file has a set. */
struct restore *restore_get(struct worker *worker, const struct origin *file);
struct restore *restore_find(const struct node_key *file);
/* Among those that are mapped from @layer, one that waits for its prefetch, or the newest. */
struct restore *restore_find_composed(const struct layer *layer);
void restore_put(struct restore *restore);
DEFINE_CLEANUP(struct restore *, restore_put)

/* Reads the record, the first time. False if it is of no use. */
bool restore_load(struct worker *worker, struct restore *restore);
/* Call it now and then. */
void restores_expire(void);
