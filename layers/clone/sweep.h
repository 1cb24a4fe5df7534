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
