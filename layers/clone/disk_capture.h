/*
 * Making a clone's writes a layer, while its VM goes on writing:
 *
 *	clone_find_disk()	before the pause, for each of the VM's disks
 *	clone_capture_begin()	before the pause, once for each clone
 *	clone_capture_freeze()	during the pause
 *	clone_capture_add()	after it, for each disk
 *	clone_capture_settle()	after draft_commit()
 *
 * To stop or die at any point loses no write: the next capture takes what this one froze.
 */
#pragma once

#include "layers/clone/clone.h"
#include "layers/write/draft.h"

/*
 * The clone that has the file with the st_ino @inode in any mount of @store, and that disk's path
 * in it, like "disks/root", which the caller frees. -ENOENT if it is no clone's disk.
 */
int clone_find_disk(struct layerfs_store *store, uint64_t inode, struct clone **clone, char **disk,
		    struct layerfs_error *err);

/* 0 if its disks are exactly those of @snapshot, with nothing written. Else -ESTALE, and why. */
int clone_check_unchanged(struct clone *clone, struct layerfs_snapshot *snapshot,
			  struct layerfs_error *err);

struct clone_capture;

/* Holds @clone, which must outlive the capture, and waits for any other capture of it. */
int clone_capture_begin(struct clone *clone, struct clone_capture **capture,
			struct layerfs_error *err);
void clone_capture_free(struct clone_capture *capture);
DEFINE_CLEANUP(struct clone_capture *, clone_capture_free)

/* Takes every write that has returned, on all its disks. It syncs nothing and reads only maps. */
int clone_capture_freeze(struct clone_capture *capture, struct layerfs_error *err);
/* Adds @disk as it was frozen, as @path: a delta over the clone's snapshot, whatever the parent. */
int clone_capture_add(struct clone_capture *capture, const char *disk, struct draft *draft,
		      const char *path, struct layerfs_error *err);
/*
 * Moves the clone onto @committed, and deletes its copy of what was frozen. If @committed does not
 * have just the clone's disks under their own names, the clone gets a snapshot of its own that
 * does. A failure costs only space, so it is a warning.
 */
void clone_capture_settle(struct clone_capture *capture, struct layerfs_snapshot *committed);
