/* A VMM, whichever driver it has. */
#pragma once

#include "vmm-glue/capture/driver.h"

DEFINE_CLEANUP(struct layerfs_vmm *, layerfs_vmm_close)

/* guest_ram_find() for a zeroed @ram, with what the VMM or the user says of it. */
int vmm_find_ram(struct layerfs_vmm *vmm, const char *store, struct guest_ram *ram,
		 struct layerfs_error *err);
