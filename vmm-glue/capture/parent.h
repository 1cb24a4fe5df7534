/* From a mapping in some process to the snapshot's file behind it, by the store alone. */
#pragma once

#include "layers/read/snapshot.h"
#include "vmm-glue/compose/plan.h"
#include "vmm-glue/process/ranges.h"

/* Zeroed, it is empty. Release it with parent_close(), also after a failure. */
struct parent {
	struct layerfs_snapshot *snapshot;
	struct snapshot_file file; /* without a descriptor or a path, and with a mount or none */
	struct plan plan;
};

/* Also if @pid has the file in a jail, by another name. -ENOENT if @store has no such file. */
int parent_open(struct layerfs_store *store, pid_t pid, const struct mapped_range *range,
		struct parent *parent, struct layerfs_error *err);
void parent_close(struct parent *parent);
