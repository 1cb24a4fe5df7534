/* The store's directory: its areas, and the objects in them as plain files. */
#pragma once

#include <sys/stat.h>

#include <layerfs/store.h>

#include "layers/store/limits.h"
#include "support/array.h"
#include "support/cleanup.h"
#include "support/progress.h"
#include "verify/id.h"

/*
 * Subdirectories, in the order in which a commit makes them durable. The name of a record begins
 * with the hex ID of the layer or snapshot that owns it, and gc deletes it with its owner.
 */
enum store_area {
	AREA_LAYERS,
	AREA_PARTIAL,	   /* records of layers: what a remote has, and what was fetched of it */
	AREA_WORKING_SETS, /* records of layers */
	AREA_LEARNT,	   /* working sets that are only a cache; see struct set_name */
	AREA_SIGNATURES,   /* records of snapshots */
	AREA_IMAGES,	   /* records of snapshots */
	AREA_PROVENANCE,   /* records of snapshots */
	AREA_CAPTURES,	   /* records of snapshots: whose last capture each is */
	AREA_SNAPSHOTS,	   /* manifests */
	AREA_TAGS,
	AREA_TMP,
	AREA_CLONES,
	AREA_COUNT,
};

#define FORMAT_FILE "format"
#define FORMAT_PREFIX "layerfs-store " /* of its one line, before the number */

struct blob_opener;

struct layerfs_store {
	char *path; /* absolute */
	int fd;
	int area_fds[AREA_COUNT]; /* -1 for one that a read-only store lacks */
	bool is_new;		  /* there was none when it was opened */
	bool is_absent;		  /* and none was made */
	bool is_view; /* of the remote that @path names, whose layers only @opener can read */

	pthread_mutex_t layers_lock;
	void *open_layers; /* a tsearch() tree, by ID */

	/* The owner may set these before it shares the store. Each may be zero. */
	struct progress *progress;
	void (*warn)(void *context, const char *message);
	void *warn_context;
	void *fetcher; /* ended at close, by the library that started it */
	void (*stop_fetcher)(void *fetcher);
	bool drops_behind;	    /* see struct file_cache */
	struct blob_opener *opener; /* where stored bytes come from; never NULL */
};

/*
 * Unless it is to @create one, a store that is not there opens as new: it lists as empty, and is
 * good for nothing else. -EDESTADDRREQ if @path is a remote's address.
 */
int store_open(const char *path, bool create, struct layerfs_store **store,
	       struct layerfs_error *err);
/* Makes the directory of @area again, if it has been deleted since. Thread-safe. */
void store_renew_area(const struct layerfs_store *store, enum store_area area);

/* Another handle, which has no layer open and fetches nothing, with the same listeners. */
int store_reopen(const struct layerfs_store *store, struct layerfs_store **again,
		 struct layerfs_error *err);

const char *store_area_name(enum store_area area);
void store_warn(const struct layerfs_store *store, const char *format, ...) PRINTF_LIKE(2, 3);

/* Returns a read-only descriptor. -ENOENT, or -EBADMSG for what is not a regular file. */
int store_open_object(const struct layerfs_store *store, enum store_area area, const char *name,
		      struct stat *st, struct layerfs_error *err);
/*
 * Gives the new file @fd the owner and the readers of @area's directory, so that a store stays as
 * private or as shared as its owner made it, whoever writes to it and with whatever umask. A new
 * folder gets only the owner.
 */
int store_inherit_access(const struct layerfs_store *store, enum store_area area, int fd);
/* If root has made @fd in the folder @dir_fd, gives it to that folder's owner. */
int store_inherit_owner(int dir_fd, int fd);
/* Makes the names in @area durable. */
int store_sync(const struct layerfs_store *store, enum store_area area, struct layerfs_error *err);

/* Reads a whole object into a new, NUL-terminated buffer. -ENOENT, or -EFBIG past @limit. */
int store_read(const struct layerfs_store *store, enum store_area area, const char *name,
	       size_t limit, char **bytes, size_t *len, struct layerfs_error *err);
bool store_has(const struct layerfs_store *store, enum store_area area,
	       const struct layerfs_id *id);

/* Calls @visit for each name in @area, in no order, until it returns other than 0. */
int store_each(const struct layerfs_store *store, enum store_area area,
	       int (*visit)(void *context, const char *name, struct layerfs_error *err),
	       void *context, struct layerfs_error *err);

typedef ARRAY(struct layerfs_id) id_list;

/* The owner of the object called @name. */
bool store_name_owner(const char *name, struct layerfs_id *id);

/* Sorts @ids and drops repeats, after which id_list_find() gives a position or NULL. */
void id_list_sort(id_list *ids);
struct layerfs_id *id_list_find(const id_list *ids, const struct layerfs_id *id);

/*
 * Adds @more to a list whose first *@sorted items are sorted, in time and memory that follow the
 * distinct IDs. The list still needs id_list_sort() in the end. Returns 0 or -ENOMEM.
 */
int id_list_merge(id_list *ids, size_t *sorted, const struct layerfs_id *more, size_t count);

/* Adds the IDs that own something in @area to @ids, and sorts them. */
int store_list(const struct layerfs_store *store, enum store_area area, id_list *ids,
	       struct layerfs_error *err);
