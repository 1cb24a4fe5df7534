/* Back to the current snapshot, or over to another, touching only what differs. */
#pragma once

#include "vmm-glue/memory/state.h"

/* layerfs_memory_restore(), for one who has seen the other files first. Takes @file, always. */
int memory_restore_file(struct layerfs_memory *memory, struct snapshot_file *file,
			struct layerfs_error *err);

/* These two need the lock. */

/* Gives the memory the bytes and mappings of @target, which may be the current one. Takes it. */
int memory_move(struct layerfs_memory *memory, struct backing *target, struct layerfs_error *err);
/* The pages fall back to their mappings. False if the kernel refuses, as it does locked pages. */
bool memory_drop(struct layerfs_memory *memory, const page_set *pages);
