/* One mount at one moment: its counters, and who maps which snapshot at what cost in RAM. */
#pragma once

#include <sys/types.h>

#include <layerfs/memory.h>

#include "layers/store/tag.h"

/* A process's private mappings of one snapshot. */
struct mapper {
	struct layerfs_id snapshot; /* zeros if it cannot be told */
	pid_t pid;
	char program[16];
	bool composed;
	struct layerfs_usage usage;
};

struct mapped_snapshot {
	const struct layerfs_id *id; /* NULL if it cannot be told */
	ARRAY(const char *) tags;
	const struct mapper *mappers;
	size_t mapper_count;
	struct layerfs_usage usage;
};

/* A line of MNT/status that holds a number. */
struct counter_value {
	const char *key;
	uint64_t value;
};

struct census {
	const char *path; /* of the mount point */
	dev_t device;
	bool answers; /* if not, at most its mappers are known */

	char *status_text;
	char *store;
	const char *outage; /* why reads wait; NULL if none does */
	ARRAY(struct counter_value) counters;
	tag_list tags;
	ARRAY(struct mapper) mappers;
	ARRAY(struct mapped_snapshot) snapshots; /* the costliest first */
	struct layerfs_usage usage;
};

/*
 * Set the path and the device of a zeroed @census first. Free it also after a failure.
 * -ETIMEDOUT if the mount is silent for @timeout_ms, unless that is 0.
 */
int census_take(struct census *census, uint64_t timeout_ms, struct layerfs_error *err);
void census_free(struct census *census);

/* NULL if the mount has no such counter. */
const struct counter_value *census_counter(const struct census *census, const char *key);

/* The histogram of read latency, in microseconds, is among the counters under these keys. */
#define LATENCY_KEYS "read_latency_us_"
#define LATENCY_COUNT LATENCY_KEYS "count"
#define LATENCY_SUM LATENCY_KEYS "sum"
/* The upper bound of the cumulative bucket that @counter is, or 0 if it is none. */
uint64_t latency_bound(const struct counter_value *counter);

/* The RAM that the mappers see, over the RAM that they take with each page counted once. */
double sharing_factor(const struct layerfs_usage *usage);
