/*
 * Firecracker opens each drive at the path in its state, which a load cannot override. That is the
 * user's own file, or a clone that has ended. So it is given a state that names empty files.
 */
#pragma once

#include "support/array.h"
#include "vmm-glue/capture/jail.h"

#define STATE_LIMIT (64 * MIB)

/* Zeroed, there are none. Call stand_ins_remove() after the load, also after a failure. */
struct stand_ins {
	ARRAY(struct scratch_file) files;
};

/* Writes that state, for the snapshot in the mount's @folder, to @state_fd. */
int stand_ins_make(struct stand_ins *stand_ins, pid_t pid, const char *folder, int state_fd,
		   struct layerfs_error *err);
void stand_ins_remove(struct stand_ins *stand_ins);
