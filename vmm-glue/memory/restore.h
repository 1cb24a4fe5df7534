/* What the KVM glue needs of a memory beyond <layerfs/memory.h>. */
#pragma once

#include <layerfs/memory.h>

#include "vmm-glue/compose/snapshot_file.h"

/* -EBUSY while a capture is open, whose commit may change the current snapshot at any moment. */
int memory_check_idle(struct layerfs_memory *memory, struct layerfs_error *err);
/* For a layerfs_collect_fn that may have missed writes: finds and marks the changed pages. */
int memory_mark_changed(struct layerfs_memory *memory, struct layerfs_error *err);
/* layerfs_memory_restore(), for one who has looked at the other files first. Takes @file, always.
 */
int memory_restore_file(struct layerfs_memory *memory, struct snapshot_file *file,
			struct layerfs_error *err);
