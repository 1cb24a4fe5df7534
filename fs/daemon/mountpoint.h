/* A layerfs mount in the kernel's table: attach it, detach it. */
#pragma once

#include <sys/types.h>

#include "fs/daemon/options.h"
#include "support/mount_table.h"

/* Whether @device shows anywhere in this namespace, as through a bind mount. */
bool mountpoint_shows(dev_t device);
/* Whether no process holds the other end. Waits for the daemon if there is one. */
bool mountpoint_is_stale(const char *path);

/* Returns the descriptor of /dev/fuse. These two use fusermount3 for an ordinary user. */
int mountpoint_attach(const char *path, const char *store, const struct mount_options *options,
		      struct layerfs_error *err);
/* With @lazy, open files stay usable, and the mount ends with the last. Else -EBUSY for them. */
int mountpoint_detach(const char *path, bool lazy, struct layerfs_error *err);
