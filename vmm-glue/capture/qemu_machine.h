/* What QEMU's machine is made of: where its RAM is, and what a capture would leave out. */
#pragma once

#include "layers/store/store.h"
#include "vmm-glue/capture/qmp.h"

#define FIRMWARE_BLOCK "pc.bios"

/* In QEMU's address space. */
struct ram_block {
	uint64_t address, length;
};

struct qemu_machine {
	struct ram_block memory;
	struct ram_block firmware; /* empty if it comes from flash */
};

/* -ENOTSUP if the guest has RAM or devices that a capture cannot save. */
int qemu_machine_inspect(struct qmp *qmp, struct qemu_machine *machine, struct layerfs_error *err);
/* -ENOTSUP if anything blocks a migration. A running guest can cause that, by mounting 9p. */
int qemu_check_blockers(struct qmp *qmp, struct layerfs_error *err);
/* Has @store warn of each disk that the guest can write. */
int qemu_warn_of_disks(struct qmp *qmp, const struct layerfs_store *store,
		       struct layerfs_error *err);
