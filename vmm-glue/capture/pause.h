/* Holds a guest still for a moment, and leaves it as it was found whatever happens. */
#pragma once

#include "vmm-glue/capture/driver.h"

enum after_pause {
	RESUME_ALWAYS,
	RESUME_ON_FAILURE, /* the guest stays paused once the work has succeeded */
};

/*
 * Calls @work while the guest is paused through its driver, and sets paused_ns. Fails if another
 * client resumed the guest meanwhile. @work may call this again.
 */
int vmm_while_paused(struct layerfs_vmm *vmm, enum after_pause after,
		     int (*work)(void *context, struct layerfs_error *err), void *context,
		     struct layerfs_error *err);
