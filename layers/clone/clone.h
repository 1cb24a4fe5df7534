/*
 * A clone in the store: a folder with a random ID for a name, and a file that gives it its own.
 *
 * Its disks are those of a snapshot, under a stack of generations of writes (overlay.h). Only the
 * top one is written. The head says which they are, and mounts read it for every request, so other
 * processes steer a clone through the store alone.
 *
 * A mount leases the clone's ID while a disk is open. A clone without a name is temporary: it lasts
 * while it is open or held.
 *
 * clones/NAME holds the 64 hex digits of the ID. clones/HEX/head has 80 bytes, and is rewritten in
 * place under flock: "lfsclone", the ID of the snapshot below (32), the bottom and the top
 * generation (8 each), the --only mount that shows it or 0 (8), its user (4), 1 if it has no name
 * and is temporary (4), and the XXH3-64 of all that (8).
 *
 * Other holders lease the ID with the lowest bit of its second byte flipped. gc deletes a
 * folder that has neither lease nor name.
 */
#pragma once

#include <layerfs/clone.h>

#include "layers/store/node_key.h"

struct clone_head {
	struct layerfs_id snapshot;
	uint64_t bottom, top; /* generations; any of them may be empty */
	uint64_t grantee;     /* the --only mount that shows it, or 0 */
	uint32_t owner;	      /* the user who may open its disks */
	uint32_t is_temporary;
};

struct clone {
	struct layerfs_store *store;
	struct layerfs_id id;
	char name[MAX_TAG_BYTES +
		  1];		/* in a mount; the hex ID if it has none, or was opened by ID */
	struct clone_head head; /* as it was opened, or last changed through this */
	int dir_fd, head_fd;
	int holder; /* -1 unless it is held; close-on-exec */
};

/* The new clone is held. Without a @name it is temporary. -EEXIST if @name is taken. */
int clone_create(struct layerfs_snapshot *snapshot, const char *name, uint64_t grantee,
		 struct clone **clone, struct layerfs_error *err);
/* -ENOENT if there is none, -EBADMSG if its name or its head is damaged. */
int clone_open(struct layerfs_store *store, const char *name, struct clone **clone,
	       struct layerfs_error *err);
int clone_open_id(struct layerfs_store *store, const struct layerfs_id *id, struct clone **clone,
		  struct layerfs_error *err);
/* Also deletes a temporary clone that this was the last to hold. */
void clone_close(struct clone *clone);
DEFINE_CLEANUP(struct clone *, clone_close)

/* Keeps it from rm and gc until clone->holder is closed, in any process that inherits it too. */
int clone_hold(struct clone *clone, struct layerfs_error *err);
/* The same, but -EBUSY if it is in use: a disk is open, or somebody else holds it. */
int clone_claim(struct clone *clone, struct layerfs_error *err);
/* Whether anyone but @holder has a disk open, after a moment for a close that is under way. */
bool clone_stays_open(int holder, const struct layerfs_id *id);
/* Whether it is open or held. @holder is any from lease_holder_open(). */
bool clone_is_in_use(int holder, const struct layerfs_id *id);

/* The head as it is now. Thread-safe. */
int clone_read_head(const struct clone *clone, struct clone_head *head, struct layerfs_error *err);
/* Applies @change to the head as it is now, atomically. Durable only after clone_sync(). */
int clone_change_head(struct clone *clone, void (*change)(struct clone_head *, const void *value),
		      const void *value, struct layerfs_error *err);
/* The head, and the names of the files beside it. */
int clone_sync(const struct clone *clone, struct layerfs_error *err);
/* Durably sets who may open its disks, and which --only mount shows it. */
int clone_give(struct clone *clone, uid_t owner, uint64_t grantee, struct layerfs_error *err);

/* Opens a file of the clone's folder, which only the store's owner may read. */
int clone_open_file(const struct clone *clone, const char *name, int flags);

/* What @name stands for, with no look at the clone itself. */
int clone_resolve(const struct layerfs_store *store, const char *name, struct layerfs_id *id,
		  struct layerfs_error *err);
/* Deletes the folder @id, after its @name unless that is NULL. -EBUSY if it is in use. */
int clone_delete(const struct layerfs_store *store, const struct layerfs_id *id, const char *name,
		 struct layerfs_error *err);

bool path_is_below_disks(const char *path);
static inline bool entry_is_disk(const struct manifest_entry *entry)
{
	return !entry->is_directory && path_is_below_disks(entry->path);
}

/* Names a path of the clone @id, whichever snapshot it lies on. */
uint64_t clone_path_number(const struct layerfs_id *id, const char *path);
static inline struct node_key clone_disk_key(const struct layerfs_id *id, const char *path)
{
	return (struct node_key){ NODE_CLONE_DISK, 0, clone_path_number(id, path), *id };
}
/* The entry whose path has that number, or NULL. */
const struct manifest_entry *clone_find_entry(const struct layerfs_id *id,
					      const struct manifest *manifest, uint64_t number);
