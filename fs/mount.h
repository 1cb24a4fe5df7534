/* What both ways of starting a mount do first. */
#pragma once

#include <layerfs/mount.h>

#include "support/mount_table.h"

/* The absolute path of @given, or of the installed program. Symlinks stay: an upgrade may move one.
 */
int mount_find_program(const char *given, char program[PATH_MAX], struct layerfs_error *err);
/* Detaches stale mounts from the resolved @path. -EBUSY if a daemon still serves there. */
int mount_make_room(const char *path, const char *store, struct layerfs_error *err);
