/* A guest's memory holds what it has read from its disks, whether or not those are captured. */
#pragma once

#include "layers/write/draft.h"
#include "vmm-glue/capture/guest_ram.h"

/* Notes the snapshots whose files the guest's process has open as sources of @draft. */
int open_files_note(const struct guest_ram *ram, struct layerfs_store *store, struct draft *draft,
		    struct layerfs_error *err);
