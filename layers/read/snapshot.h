/* An open snapshot: its lease, its manifest, and its files' stacks as they are asked for. */
#pragma once

#include "layers/read/stack.h"

int snapshot_open_id(struct layerfs_store *store, const struct layerfs_id *id,
		     struct layerfs_snapshot **snapshot, struct layerfs_error *err);
/* Takes @manifest and @lease_holder, which holds its lease, always. */
int snapshot_adopt(struct layerfs_store *store, struct manifest *manifest, int lease_holder,
		   struct layerfs_snapshot **snapshot, struct layerfs_error *err);

struct layerfs_store *snapshot_store(const struct layerfs_snapshot *snapshot);
const struct manifest *snapshot_manifest(const struct layerfs_snapshot *snapshot);

/* The stack of @file, valid until the snapshot is closed. -ENOENT if there is no such file. */
int snapshot_stack(struct layerfs_snapshot *snapshot, const char *file, const struct stack **stack,
		   struct layerfs_error *err);
