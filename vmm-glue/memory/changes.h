/* What may have changed in a memory: by the kernel's word, or by the caller's. */
#pragma once

#include "vmm-glue/memory/state.h"

/* -EBUSY while a capture is open, whose commit may change the current snapshot at any moment. */
int memory_check_idle(struct layerfs_memory *memory, struct layerfs_error *err);

/* The rest need the lock. */

/* For a layerfs_collect_fn that may have missed writes: finds and marks the changed pages. */
int memory_mark_changed(struct layerfs_memory *memory, struct layerfs_error *err);
/* -EBUSY during a capture. Otherwise it brings the marks up to date. */
int memory_prepare(struct layerfs_memory *memory, struct layerfs_error *err);
/* What may differ from @mapped, as the kernel has it. */
int memory_ask_kernel(struct layerfs_memory *memory, struct changes *changes,
		      struct layerfs_error *err);
/* What may differ from @current: the written and the zeroed pages. It leaves the marks set. */
int memory_changes(struct layerfs_memory *memory, struct changes *changes,
		   struct layerfs_error *err);
/* Adds those of @pages whose bytes are not known to be @current's. Returns 0 or -ENOMEM. */
int memory_find_differing(struct layerfs_memory *memory, const page_set *pages,
			  page_set *differing);
/* Takes @changes off the marks and the discarded pages, or puts them back. */
void memory_forget(struct layerfs_memory *memory, const struct changes *changes);
void memory_remember(struct layerfs_memory *memory, const struct changes *changes);
