/* Where a process maps snapshots' files privately, flat or composed, and what that costs it. */
#pragma once

#include "support/array.h"
#include "support/vmas.h"

/*
 * A composed range is as its anchor says. A flat one reaches from the first to the last mapping
 * that has its file at the same distance, across whatever was mapped over it in between; what was
 * mapped over its very ends cannot be told from a neighbour.
 */
struct mapped_range {
	char *path;	      /* "MOUNT/snapshots/HEX/NAME", as /proc shows it */
	struct layerfs_id id; /* zeros if a jail spells @path in another way */
	dev_t device;	      /* of the mount */
	ino_t inode;
	uint64_t start, end;
	uint64_t offset; /* of @start in the file */
	bool composed;
	struct layerfs_usage usage; /* after ranges_measure() */
};

typedef ARRAY(struct mapped_range) range_list;

/* The memfd that holds a memory's written pages after a capture in two steps. */
#define CAPTURE_COPY_NAME "layerfs-capture"

/* In order of address. It goes by the spelling of paths: check the device, or open the path. */
int ranges_find(pid_t pid, range_list *ranges, struct layerfs_error *err);
/* The same, for one who knows the devices of the mounts already. */
int ranges_find_on(pid_t pid, const dev_t *devices, size_t count, range_list *ranges,
		   struct layerfs_error *err);
int ranges_measure(pid_t pid, range_list *ranges, struct layerfs_error *err);
void range_list_free(range_list *ranges);

/* Returns 0 to go on. Anything else ends the visits, and is its result. */
typedef int (*range_visitor)(void *context, pid_t pid, const struct mapped_range *range,
			     struct layerfs_error *err);

/* Visits the measured ranges on @device, of every process that we may inspect. */
int ranges_each_on_host(dev_t device, range_visitor visit, void *context,
			struct layerfs_error *err);

void usage_add(struct layerfs_usage *sum, const struct layerfs_usage *part);
