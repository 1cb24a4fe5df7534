/* The kernel's table of mounts. Reading it touches none of them. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

struct mount_entry {
	dev_t device;
	const char *root; /* what of its file system shows here: "/", but for a bind mount */
	const char *path;
	bool is_layerfs;
	const char *store; /* that a layerfs mount serves; otherwise NULL */
};

/* The table as process @pid sees it, or as this one does if @pid is 0. The caller frees it. */
int mount_table_read(pid_t pid, char **table);
/* Takes the next line off @rest, into which @entry then points. False at the end. */
bool mount_table_next(char **rest, struct mount_entry *entry);

/* The store that the layerfs mount @device serves, which the caller frees. -ENOENT if none does. */
int mount_table_store(dev_t device, char **store);
