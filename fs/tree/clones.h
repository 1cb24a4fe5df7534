/* The part of the tree below clones/. Its directories follow the snapshot that a clone lies on. */
#pragma once

#include "fs/tree/access.h"
#include "fs/tree/content.h"
#include "layers/clone/clone.h"

static inline bool key_is_in_clones(const struct node_key *key)
{
	return key->kind >= NODE_CLONES;
}

/* Like tree_child(). */
int clones_child(struct access *access, struct contents *contents, const struct node_key *directory,
		 const char *name, struct locator *child, struct layerfs_error *err);
/* The manifest that has the names in @directory, and its position there. */
int clones_find_directory(struct access *access, struct contents *contents,
			  const struct node_key *directory, struct content **snapshot,
			  uint32_t *entry, struct layerfs_error *err);

/* The attributes of a disk. All but its size may change. */
struct disk_attributes {
	struct measures measures;
	uid_t owner;
	struct timespec written_at;
};

int clones_stat_disk(struct access *access, struct contents *contents, const struct node_key *disk,
		     struct disk_attributes *attributes, const struct read_mode *mode,
		     struct layerfs_error *err);
