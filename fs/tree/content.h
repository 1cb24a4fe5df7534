/*
 * What the immutable files of the tree hold, loaded once for all who use them. The last few that
 * were put down are kept for a while, since a lookup, an open and the next clone come in a row.
 */
#pragma once

#include <sys/queue.h>

#include "fs/daemon/locator.h"
#include "fs/tree/lines.h"
#include "fs/tree/mask.h"
#include "layers/records/image.h"

/* Immutable and thread-safe. Its kind says which members are set. */
struct content {
	struct node_key key;
	struct measures measures;
	struct manifest *manifest; /* MANIFEST */
	struct stack *stack;	   /* a snapshot's file, flat, pages */
	struct lines lines;	   /* MAPS/FILE, extents */
	struct image *image;
	struct content *file; /* of a map or an image */
	struct layer *layer;  /* all that was reached through layers/ */

	/* For the detector: its scattered reads of late, through any handle. */
	_Atomic uint64_t scattered_since, scattered_reads;

	struct contents *cache;
	size_t users;
	uint64_t idle_since;
	TAILQ_ENTRY(content) link; /* among the idle, or those being loaded */
};

struct contents {
	struct layerfs_store *store;
	struct masks *masks; /* NULL unless the mount is a tenant's */
	pthread_mutex_t lock;
	void *by_key;
	TAILQ_HEAD(, content) idle; /* oldest first */
	size_t idle_count;
	TAILQ_HEAD(, content) loading;
	pthread_cond_t load_ended;
};

/* @tenant is NULL for a mount that shows everything. */
int contents_init(struct contents *contents, struct layerfs_store *store, struct tenant *tenant,
		  struct layerfs_error *err);
/* Frees what has long been idle. Open layers pin descriptors, and deleted files' space. */
void contents_expire(struct contents *contents);

/* Takes no lease. A failure is not remembered, so a repair needs no new mount. */
int content_get(struct contents *contents, const struct locator *locator, struct content **content,
		const struct read_mode *mode, struct layerfs_error *err);
int content_get_manifest(struct contents *contents, const struct layerfs_id *snapshot,
			 struct content **content, struct layerfs_error *err);
/* The flat file of a snapshot. */
int content_get_file(struct contents *contents, const struct origin *file, struct content **content,
		     const struct read_mode *mode, struct layerfs_error *err);
/* Another reference. */
struct content *content_ref(struct content *content);
void content_put(struct content *content);
DEFINE_CLEANUP(struct content *, content_put)

/* Whether it has pages that are checked as they are read, and not a text. */
static inline bool content_is_data(const struct content *content)
{
	return content->stack || content->image;
}

/* The first offset from @offset on that is in a @hole, or in data; else the size. */
uint64_t content_seek(const struct content *content, uint64_t offset, bool hole);
