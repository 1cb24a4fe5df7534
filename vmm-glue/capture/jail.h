/* Files for a VMM that may have another root, other mounts and another user. It is not trusted. */
#pragma once

#include <limits.h>
#include <sys/types.h>

#include <layerfs/common.h>

/* An empty file of the VMM's own user. Zeroed, there is none. */
struct scratch_file {
	char path[PATH_MAX]; /* for the VMM */
	int folder, fd;
};

/* In @folder, as the VMM names it. @name may be NULL. Returns 0 or a negative errno. */
int scratch_file_create(struct scratch_file *file, pid_t pid, const char *folder, const char *name);
void scratch_file_remove(struct scratch_file *file);

/*
 * Sets @path to where the VMM finds the snapshot or clone in the mount's @folder. If it finds it
 * nowhere, that one folder is bound into its mount namespace, and goes with that.
 */
int jail_show(pid_t pid, const char *folder, char path[PATH_MAX], struct layerfs_error *err);
