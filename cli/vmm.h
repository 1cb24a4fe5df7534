/* The VMM that a command works on, and its store. */
#pragma once

#include <layerfs/vmm.h>

#include "cli/command.h"

#define PID_OPTION                                                                                 \
	{                                                                                          \
		.name = "pid", .value = "PID", .completes = COMPLETE_PID,                          \
		.help = "a VMM that was restored from a mount"                                     \
	}
#define QMP_OPTION                                                                                 \
	{                                                                                          \
		.name = "qmp", .value = "SOCKET", .completes = COMPLETE_FILE,                      \
		.help = "a free QMP socket of a running or paused QEMU"                            \
	}
#define FIRECRACKER_OPTION                                                                         \
	{                                                                                          \
		.name = "firecracker", .value = "SOCKET", .completes = COMPLETE_FILE,              \
		.help = "Firecracker's API socket"                                                 \
	}
#define NO_DISKS_OPTION                                                                            \
	{                                                                                          \
		.name = "no-disks", .help = "leave out the guest's writable disks"                 \
	}
#define REGION_OPTION                                                                              \
	{                                                                                          \
		.name = "region", .value = "WHERE", .repeats = true,                               \
		.help = "with --pid: where the file is mapped, as ADDRESS:OFFSET:LENGTH; may be "  \
			"repeated"                                                                 \
	}

/* Release a zeroed one with opened_vmm_close(), also after a failure. */
struct opened_vmm {
	struct layerfs_vmm *vmm;
	struct layerfs_store *store;
};

/* The one that those options name. The command must have all four. */
int open_vmm(const struct invocation *call, struct opened_vmm *opened, struct layerfs_error *err);
/* Unless --store says otherwise, the store that its guest was restored from. */
int open_vmm_store(const struct invocation *call, struct opened_vmm *opened,
		   struct layerfs_error *err);
void opened_vmm_close(struct opened_vmm *opened);
