/* A snapshot's file, opened through a mount: which mount, which snapshot, which name. */
#pragma once

#include <fcntl.h>
#include <limits.h>
#include <sys/types.h>

#include "support/cleanup.h"
#include "verify/id.h"

#define NOT_A_SNAPSHOT_FILE "not a snapshot's file under a layerfs mount, like MNT/tags/TAG/memory"

struct snapshot_file {
	char *mount; /* its root, absolute */
	struct layerfs_id id;
	const char *name; /* within the snapshot */
	char *path; /* "MOUNT/snapshots/HEX/NAME": the same file, whatever becomes of the tags */
	uint64_t length;
	dev_t device;
	ino_t inode;
	int fd; /* read-only; it keeps the file from gc */
};

/* Resolves a tag in @path once. -EINVAL if it is not a snapshot's file under a mount. */
int snapshot_file_open(const char *path, struct snapshot_file **file, struct layerfs_error *err);
int snapshot_file_open_in(const char *mount, const struct layerfs_id *id, const char *name,
			  struct snapshot_file **file, struct layerfs_error *err);
void snapshot_file_free(struct snapshot_file *file);
DEFINE_CLEANUP(struct snapshot_file *, snapshot_file_free)

/* Returns a read-only descriptor of the file @name of the same snapshot. */
int snapshot_file_open_beside(const struct snapshot_file *file, const char *name,
			      struct layerfs_error *err);

#define SNAPSHOTS_FOLDER "/snapshots/"
#define CLONES_FOLDER "/clones/"
#define SNAPSHOT_PREFIX_BYTES (strlen(SNAPSHOTS_FOLDER) + ID_HEX_DIGITS + 1)

/* The first place in @path where @folder, an ID and a slash follow each other; or NULL. */
const char *path_find_id(const char *path, const char *folder, struct layerfs_id *id);

/* Returns a read-only descriptor of @path below @mount, or a negative errno. */
int mount_open(const char *mount, const char *path, int flags);
/* The store that @mount serves. The caller frees @store. */
int mount_store_path(const char *mount, char **store, struct layerfs_error *err);
