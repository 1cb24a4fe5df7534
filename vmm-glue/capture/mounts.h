/* The mounts whose files a process may map: those in view, and those that serve on without a name.
 */
#pragma once

#include "layers/store/lease.h"

struct known_mount {
	dev_t device;
	char *store;
	char *path; /* of its root; NULL if we cannot get in */
};

/* Zeroed, it is empty. */
struct known_mounts {
	ARRAY(struct known_mount) list;
	device_list devices; /* of @list */
};

/* Looks at the stores that are mounted for us or for @pid, and at @store, which may be NULL. */
int mounts_find(pid_t pid, const char *store, struct known_mounts *mounts,
		struct layerfs_error *err);
/* NULL if there is none. */
const struct known_mount *mounts_lookup(const struct known_mounts *mounts, dev_t device);
void mounts_free(struct known_mounts *mounts);
