/*
 * What a capture builds on, where that is not the snapshot that the process maps. The bytes are
 * right over any parent, so the store's record of a process's last capture only saves space.
 */
#pragma once

#include "vmm-glue/capture/guest_ram.h"

/* Zeroed, it is empty. Release it with chain_close(), also after a failure. */
struct chain {
	struct layerfs_id key; /* of this process and its mapping */

	struct layerfs_snapshot *snapshot; /* NULL to build on what is mapped */
	struct snapshot_file file;
	const struct stack *stack; /* of @file */
	page_set differing;	   /* where @file differs from what is mapped */
};

/* @parent may be NULL, for the last capture if that can still be used. */
int chain_open(struct chain *chain, struct layerfs_store *store, const struct guest_ram *ram,
	       const char *parent, struct layerfs_error *err);
/* A new one, on what is mapped. */
void chain_begin(struct chain *chain, const struct guest_ram *ram);
void chain_close(struct chain *chain);
