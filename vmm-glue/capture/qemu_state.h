/* QEMU's devices, firmware and video RAM, as a migration stream without the guest's memory. */
#pragma once

#include "vmm-glue/capture/qemu_machine.h"

#define STREAM_HEADER "QEVM\0\0\0\3"
#define STREAM_HEADER_BYTES (sizeof(STREAM_HEADER) - 1)
#define STREAM_LIMIT (1 * GIB)
#define SECTION_START 0x01
#define OWN_SECTION 0xffff /* the number of the one that a capture adds */

/* Where QEMU writes its devices: a descriptor, which works across users, jails and namespaces. */
struct qemu_state {
	struct qmp *qmp;
	int fd;
	json_int_t fdset; /* QEMU's name for it; negative if it has none */
	struct qemu_machine machine;
	json_t *record;
	uint8_t *pages; /* of its small blocks */
};

/* Release @state afterwards, also after a failure. */
int qemu_state_prepare(struct qemu_state *state, struct qmp *qmp, struct layerfs_error *err);
void qemu_state_release(struct qemu_state *state);

/* The guest must be stopped. */
int qemu_state_save(struct qemu_state *state, struct layerfs_error *err);
/* What was saved, as -incoming takes it. The caller frees @stream. */
int qemu_state_encode(const struct qemu_state *state, char **stream, size_t *len,
		      struct layerfs_error *err);
