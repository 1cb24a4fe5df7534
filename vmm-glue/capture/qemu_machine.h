/* What QEMU's machine is made of: where its RAM is, and what a capture would leave out. */
#pragma once

#include "support/text.h"
#include "vmm-glue/capture/qmp.h"

#define BLOCK_NAME_BYTES 256

struct ram_block {
	char name[BLOCK_NAME_BYTES];
	uint64_t address; /* in QEMU */
	uint64_t length;
	uint64_t guest_address; /* the lowest at which it shows */
};

typedef ARRAY(struct ram_block) block_list;

/* Zeroed, it is empty. Release it with qemu_machine_free(), also after a failure. */
struct qemu_machine {
	block_list memory;		    /* its main RAM, by guest address */
	block_list small;		    /* firmware and video RAM, which go with the devices */
	char other_block[BLOCK_NAME_BYTES]; /* one that the guest can write too, if any */
	bool has_display;
};

int qemu_machine_inspect(struct qmp *qmp, struct qemu_machine *machine, struct layerfs_error *err);
/* The same, but -ENOTSUP if the guest has RAM or devices that a capture cannot save. */
int qemu_machine_check(struct qmp *qmp, struct qemu_machine *machine, struct layerfs_error *err);
void qemu_machine_free(struct qemu_machine *machine);
/* -ENOTSUP if anything blocks a migration. A running guest can cause that, by mounting 9p. */
int qemu_check_blockers(struct qmp *qmp, struct layerfs_error *err);

/* Old machine types name a block by its backend's path. */
static inline const char *backend_id(const char *block)
{
	return string_starts(block, "/objects/") ? string_after(block, "/objects/") : block;
}
