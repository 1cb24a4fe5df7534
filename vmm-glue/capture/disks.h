/* A guest's writable disks in a capture. A clone's are frozen, and any other is copied. */
#pragma once

#include "layers/clone/disk_capture.h"
#include "vmm-glue/capture/driver.h"

struct held_clone {
	struct clone *clone;
	struct clone_capture *capture;
};

struct captured_disk {
	const struct vmm_disk *drive;
	struct clone_capture *capture; /* NULL if it is no clone's */
	char *path_in_clone;
	int copy; /* else a nameless file in the store */
};

/* Zeroed, it is empty. Release it with disks_close(), also after a failure. */
struct disks {
	pid_t pid;
	struct layerfs_store *store;
	disk_list drives;
	ARRAY(struct captured_disk) list;
	ARRAY(struct held_clone) clones;
};

/* Before the pause. */
int disks_open(struct disks *disks, struct layerfs_vmm *vmm, struct layerfs_store *store,
	       const struct known_mounts *mounts, struct layerfs_error *err);
/* During it. */
int disks_take(struct disks *disks, struct layerfs_error *err);
/* After it. */
int disks_add(const struct disks *disks, struct draft *draft, struct layerfs_error *err);
/* Moves the clones onto the result. */
void disks_settle(const struct disks *disks, struct layerfs_snapshot *committed);
void disks_close(struct disks *disks);
