/* One mount at one moment: its counters, and who maps which snapshot at what cost in RAM. */
#pragma once

#include <sys/types.h>

#include <layerfs/memory.h>

#include "layers/control.h"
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
struct census {
	const char *path; /* of the mount point */
	dev_t device;
	bool answers; /* if not, at most its mappers are known */

	char *store;
	struct control_status status;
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

/* The RAM that the mappers see, over the RAM that they take with each page counted once. */
double sharing_factor(const struct layerfs_usage *usage);
