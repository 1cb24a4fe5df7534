/*
 * Which snapshot is the last of a chain of captures. The record is an empty file, "SNAPSHOT.CHAIN",
 * so gc deletes it with that snapshot.
 */
#pragma once

#include "layers/store/staging.h"

int last_capture_stage(struct staging *staging, const struct layerfs_id *snapshot,
		       const struct layerfs_id *chain, struct layerfs_error *err);
/* False unless @name is that of such a record. */
bool last_capture_parse(const char *name, struct layerfs_id *snapshot, struct layerfs_id *chain);
/* Once that is published. Any that it leaves name an earlier capture, which only costs space. */
void last_capture_forget_others(const struct layerfs_store *store,
				const struct layerfs_id *snapshot, const struct layerfs_id *chain);
/* False if @chain has no snapshot in @store. */
bool last_capture_find(const struct layerfs_store *store, const struct layerfs_id *chain,
		       struct layerfs_id *snapshot);
