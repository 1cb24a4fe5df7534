/* Snapshots of a VMM that knows nothing of layerfs. */
#pragma once

#include "vmm-glue/capture/vmm.h"

/*
 * layerfs_vmm_capture() of @ram, after vmm_find_ram() and guest_ram_open() in @store. It may be
 * called under vmm_while_paused(). @options may be NULL.
 */
int capture_ram(struct layerfs_vmm *vmm, struct guest_ram *ram, struct layerfs_store *store,
		const char *tag, const struct layerfs_vmm_capture_options *options,
		struct layerfs_snapshot **snapshot, struct layerfs_error *err);
