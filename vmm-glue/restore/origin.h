/* What a guest is restored from: a snapshot in a mount, and a clone for its disks. */
#pragma once

#include <layerfs/vmm.h>

#include "layers/clone/clone.h"
#include "layers/read/snapshot.h"

/* Zeroed, it is empty. Release it with origin_close(), also after a failure. */
struct origin {
	struct layerfs_snapshot *snapshot;
	uint64_t memory_bytes;
	char mount[PATH_MAX];
	char *folder;	     /* "MOUNT/snapshots/HEX" */
	struct clone *clone; /* held; NULL if there is no call for one */
	char *clone_folder;  /* NULL without disks */
	bool is_new_clone;   /* then it is deleted, unless origin_keep() is called */
};

int origin_open(struct origin *origin, struct layerfs_snapshot *snapshot, const char *mount,
		struct layerfs_error *err);
/* Makes the clone, or takes that of @name if it has just the snapshot's disks. @name may be NULL.
 */
int origin_clone(struct origin *origin, const char *name, uid_t owner, struct layerfs_error *err);
/* The ID of disk number @index, or NULL past the last. */
const char *origin_disk(const struct origin *origin, size_t index);
bool origin_has_disk(const struct origin *origin, const char *id);
static inline void origin_keep(struct origin *origin)
{
	origin->is_new_clone = false;
}
void origin_close(struct origin *origin);
