/*
 * The mount tree: what each directory holds and where each link points. Thread-safe.
 *
 * The kernel caches pages by inode, so equal stacks are one inode under every name, the "flat" of a
 * base among them. An image is always an inode of its own. Holes come from the checked index.
 */
#pragma once

#include "fs/tree/access.h"
#include "fs/tree/content.h"

/* As one request sees it. */
struct tree {
	struct access *access;
	struct contents *contents;
	const struct read_mode *mode;
};

/* -ENOENT if @directory holds no such name. */
int tree_child(struct tree *tree, const struct node_key *directory, const char *name,
	       struct locator *child, struct layerfs_error *err);
/* The same for a name from tree_each_name(), with no second look at the store if it is an ID. */
int tree_listed_child(struct tree *tree, const struct node_key *directory, const char *name,
		      struct node_key *key);
/* Whether a name may come to mean something else, or its origin matters to the next open. */
bool tree_name_is_volatile(const struct node_key *child);

int tree_measure(struct tree *tree, const struct locator *locator, struct measures *measures,
		 struct layerfs_error *err);
int tree_link_target(struct tree *tree, const struct node_key *link, char target[PATH_MAX],
		     struct layerfs_error *err);

/* A path below the root of a file with data, through its origin, as a new string; or NULL. */
char *tree_path_of_data(struct contents *contents, const struct locator *locator);

/*
 * -ENOENT unless the origin of @locator is in the store now, and is one of its key. -ESTALE if the
 * kernel has to look its name up again.
 */
int tree_check_origin(struct tree *tree, const struct locator *locator, struct layerfs_error *err);

/* Calls @visit with every name that tree_child() may find in @directory, and perhaps others. */
int tree_each_name(struct tree *tree, const struct node_key *directory,
		   int (*visit)(void *context, const char *name, struct layerfs_error *err),
		   void *context, struct layerfs_error *err);
