/* Tags, and the names by which users mean a snapshot. */
#pragma once

#include "layers/store/store.h"

struct tag {
	char *name;
	struct layerfs_id id;
	bool damaged; /* its file cannot be read as a tag, and @id is zero */
};

typedef ARRAY(struct tag) tag_list;

/* Parses a tag's file. */
int tag_parse(const char *text, size_t len, struct layerfs_id *id, struct layerfs_error *err);
/* -ENOENT if there is no such tag, -EBADMSG if it is damaged. */
int tag_read(const struct layerfs_store *store, const char *name, struct layerfs_id *id,
	     struct layerfs_error *err);

/* All tags, sorted by name. */
int tag_list_read(const struct layerfs_store *store, tag_list *tags, struct layerfs_error *err);
void tag_list_free(tag_list *tags);

/* A new string: @name without the blanks around it, or a slash after it. NULL without memory. */
char *name_trim(const char *name);
/*
 * The snapshot that a user means by @name: a tag, an ID or a unique prefix of one, in either case
 * and with blanks around it. -ENOENT or -ENOTUNIQ otherwise.
 */
int name_resolve(const struct layerfs_store *store, const char *name, struct layerfs_id *id,
		 struct layerfs_error *err);
/* The same for a list that ends with NULL, or is NULL. Sorts @ids. */
int names_resolve(const struct layerfs_store *store, const char *const *names, id_list *ids,
		  struct layerfs_error *err);
