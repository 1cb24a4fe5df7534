/* The clones' part in gc. */
#pragma once

#include "layers/store/store.h"

/*
 * Deletes the folders that have no name and are not in use, and counts them in @report. Calls @keep
 * with the snapshot of each other. Fails if one of those is not known.
 */
int clones_sweep(struct layerfs_store *store, bool dry_run,
		 int (*keep)(void *context, const struct layerfs_id *snapshot,
			     struct layerfs_error *err),
		 void *context, struct layerfs_gc_report *report, struct layerfs_error *err);

/* Words why gc stops, if @ret says that it could not keep what a tag or a clone needs. */
int sweep_blame(int ret, const char *kind, const char *name, struct layerfs_error *err);
