/* Clones: named, writable views of a snapshot's disks, which a mount shows as clones/NAME. */
#ifndef LAYERFS_CLONE_H
#define LAYERFS_CLONE_H

#include <layerfs/store.h>

/* A snapshot's disks are its files below this directory. */
#define LAYERFS_DISKS_DIRECTORY "disks"

struct layerfs_clone_options {
	/* A mount that is limited to some snapshots shows just the clones that were made for it. */
	const char *mount;
	uint64_t flags; /* none yet */
	uint64_t reserved[8];
};

/**
 * layerfs_clone_create() - Make a clone, in a time that does not depend on the snapshot's size
 * @name: spelled like a tag
 * @options: may be NULL
 *
 * The clone is durable, belongs to the caller's user, and keeps its snapshot from gc.
 *
 * Return: 0, -EEXIST if there is a clone of that name, or another negative errno.
 */
LAYERFS_API int layerfs_clone_create(struct layerfs_snapshot *snapshot, const char *name,
				     const struct layerfs_clone_options *options,
				     struct layerfs_error *error);

/* Sets the option "mount" of an existing clone, as a new mount needs. -EBUSY while it is in use. */
LAYERFS_API int layerfs_clone_show_in(struct layerfs_store *store, const char *name,
				      const char *mount, struct layerfs_error *error);

/* Deletes a clone and its writes. -ENOENT if there is none, -EBUSY while it is in use. */
LAYERFS_API int layerfs_clone_remove(struct layerfs_store *store, const char *name,
				     struct layerfs_error *error);

struct layerfs_clone_capture_options {
	struct layerfs_compression compression;
	const struct layerfs_tag_options *tagging;
	uint64_t flags; /* none yet */
	uint64_t reserved[8];
};

/**
 * layerfs_clone_capture() - Store a clone's disks as a snapshot, on which the clone then lies
 * @tag, @options, @id: as for layerfs_import()
 *
 * The cost follows what was written. A failure loses none of it.
 *
 * Return: 0, -EBUSY while one of the disks is open, or another negative errno.
 */
LAYERFS_API int layerfs_clone_capture(struct layerfs_store *store, const char *name,
				      const char *tag,
				      const struct layerfs_clone_capture_options *options,
				      struct layerfs_id *id, struct layerfs_error *error);

struct layerfs_clone_info {
	const char *name;
	const char *damage;	    /* NULL, or why it cannot be used; the rest may then be zero */
	struct layerfs_id snapshot; /* that it lies on */
	uint64_t stored_bytes;	    /* of its writes */
	bool in_use;
	bool is_temporary; /* it ends with its VM */
	uint64_t reserved[8];
};

/* Calls @visit for each clone, in order of name, until it returns other than 0. Returns that. */
LAYERFS_API int layerfs_clone_list(struct layerfs_store *store,
				   int (*visit)(void *context,
						const struct layerfs_clone_info *clone,
						struct layerfs_error *error),
				   void *context, struct layerfs_error *error);

#endif
