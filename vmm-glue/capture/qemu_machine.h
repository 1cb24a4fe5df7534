/* What QEMU's machine is made of: where its RAM is, and what a capture would leave out. */
#pragma once

#include "vmm-glue/capture/qmp.h"

#define FIRMWARE_BLOCK "pc.bios"
#define BLOCK_NAME_BYTES 256

/* In QEMU's address space. */
struct ram_block {
	uint64_t address, length;
};

struct qemu_machine {
	struct ram_block memory;
	struct ram_block firmware;	    /* empty if it comes from flash */
	char other_block[BLOCK_NAME_BYTES]; /* one that the guest can write too, if any */
};

/* Leaves the firmware's address unknown. */
int qemu_machine_inspect(struct qmp *qmp, struct qemu_machine *machine, struct layerfs_error *err);
/* Fills all of @machine. -ENOTSUP if the guest has RAM or devices that a capture cannot save. */
int qemu_machine_check(struct qmp *qmp, struct qemu_machine *machine, struct layerfs_error *err);
/* -ENOTSUP if anything blocks a migration. A running guest can cause that, by mounting 9p. */
int qemu_check_blockers(struct qmp *qmp, struct layerfs_error *err);
