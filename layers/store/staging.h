/*
 * The one way into the store: files are written in a private folder, then published together.
 * Until then no reader sees them, and gc clears the folder of a writer that died.
 */
#pragma once

#include "layers/store/store.h"

/* Threads may create and keep files at once. */
struct staging;

int staging_begin(struct layerfs_store *store, struct staging **staging, struct layerfs_error *err);
/* Deletes whatever was not published. */
void staging_free(struct staging *staging);
DEFINE_CLEANUP(struct staging *, staging_free)

struct staged_file {
	int fd; /* open for reading and writing; the caller closes it */
	unsigned number;
};

static inline void staged_file_close(struct staged_file *file)
{
	closep(&file->fd);
	file->fd = -1;
}

/* Words the failure of a write to a staged file. Returns @code. */
int staging_failure(const struct staging *staging, int code, struct layerfs_error *err);

/* A new, empty file. Unless it is kept, it is temporary. */
int staging_create(struct staging *staging, struct staged_file *file, struct layerfs_error *err);
/* Moves the store's own file @name out of @area and into the folder. Leaves @file->fd alone. */
int staging_take(struct staging *staging, enum store_area area, const char *name,
		 struct staged_file *file, struct layerfs_error *err);
/* Syncs a finished file, which staging_publish() will make @name in @area. */
int staging_keep(struct staging *staging, const struct staged_file *file, enum store_area area,
		 const char *name, struct layerfs_error *err);
/* Creates and keeps a file with bytes in memory. */
int staging_put(struct staging *staging, enum store_area area, const char *name, const void *bytes,
		size_t len, struct layerfs_error *err);
/* The same, for its owner alone, whoever else may read the store. */
int staging_put_private(struct staging *staging, enum store_area area, const char *name,
			const void *bytes, size_t len, struct layerfs_error *err);
int staging_put_tag(struct staging *staging, const char *tag, const struct layerfs_id *id,
		    struct layerfs_error *err);

/*
 * Renames the kept files over any of the same name, an area at a time, each durable before the
 * next, and tags last. Hold a lease on all that they refer to and that is not among them.
 */
int staging_publish(struct staging *staging, struct layerfs_error *err);
