/* The kernel's table of mounts. Reading it touches none of them. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

#include <layerfs/common.h>

#include "support/array.h"

struct mount_entry {
	dev_t device;
	const char *root; /* what of its file system shows here: "/", but for a bind mount */
	const char *path;
	bool is_layerfs;
	const char *store; /* that a layerfs mount serves; otherwise NULL */
};

/* Zeroed, it is empty. Release it with mount_table_free(), also after a failure. */
struct mount_table {
	ARRAY(struct mount_entry) entries;
	struct libmnt_table *parsed;
};

#define FOR_EACH_MOUNT(entry, table)                                                               \
	for (const struct mount_entry *(entry) = (table)->entries.items;                           \
	     (entry) && (entry) < (table)->entries.items + (table)->entries.count; (entry)++)

/* The table as process @pid sees it, or as this one does if @pid is 0. */
int mount_table_read(pid_t pid, struct mount_table *table, struct layerfs_error *err);
void mount_table_free(struct mount_table *table);

/* The store that the layerfs mount @device serves, which the caller frees. -ENOENT if none does. */
int mount_table_store(dev_t device, char **store);

/* The absolute path of a directory, without symlinks. Works on a mount whose daemon is gone. */
int mountpoint_resolve(const char *path, char resolved[PATH_MAX], struct layerfs_error *err);
/* The device of the layerfs mount on top at the resolved @path. -ENOENT if there is none. */
int mountpoint_device(const char *path, dev_t *device, struct layerfs_error *err);
