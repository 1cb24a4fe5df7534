/* A file that is read through a mount has the bytes of a snapshot. These tell a draft of which. */
#pragma once

#include "layers/write/draft.h"

struct mounted_file {
	const char *store; /* that its mount serves */
	uint64_t inode;
	const char *path; /* by which it was opened */
};

/* @store is the draft's. */
int mounted_file_note(struct draft *draft, struct layerfs_store *store,
		      const struct mounted_file *file, struct layerfs_error *err);
/* The same for whatever @path leads to, if that is on a mount. */
int mounted_path_note(struct draft *draft, struct layerfs_store *store, const char *path,
		      struct layerfs_error *err);
