/* Snapshots of a VMM that knows nothing of layerfs. */
#pragma once

#include "layers/read/snapshot.h"
#include "vmm-glue/capture/page_copy.h"
#include "vmm-glue/capture/qemu_machine.h"

#define STATE_FILE "state"

struct capture {
	struct layerfs_store *store; /* it must have the parent of @ram */
	struct guest_ram *ram;
	const char *tag;
	const struct layerfs_import_file *added;
	size_t added_count;
	bool resize; /* an added pipe may be shorter than the parent's file */
	struct layerfs_compression compression;
};

/* Stops the process for the copy alone. -EBUSY if something else may write to its memory. */
int capture_process(const struct capture *capture, struct layerfs_snapshot **snapshot,
		    struct layerfs_error *err);

/* Pauses the guest for the copy alone, and saves its devices as STATE_FILE. */
int capture_qemu(const struct capture *capture, struct qmp *qmp, const struct qemu_machine *machine,
		 uint64_t *paused_ns, struct layerfs_snapshot **snapshot,
		 struct layerfs_error *err);
