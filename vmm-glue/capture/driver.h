/* What capture, park, share and restore need of a VMM. Each VMM has one driver. */
#pragma once

#include <layerfs/vmm.h>

#include "vmm-glue/capture/disk_list.h"
#include "vmm-glue/capture/guest_ram.h"
#include "vmm-glue/capture/monitor.h"

struct layerfs_vmm {
	const struct vmm_driver *driver; /* NULL for a plain process */
	pid_t pid;
	region_list given; /* with a plain process */
	struct monitor monitor;
	void *own; /* the driver's, zeroed at first */

	bool is_held;		 /* by vmm_while_paused() */
	uint64_t paused_ns;	 /* the last pause's length */
	struct guest_ram origin; /* what layerfs_vmm_origin() points into */
};

/* The JSON object {ID: PATH}. */
#define DRIVES_FILE "drives.json"

struct vmm_driver {
	const char *name;
	size_t own_size;
	/* Connects the monitor, and has the VMM answer once. */
	int (*connect)(struct layerfs_vmm *vmm, const char *path, struct layerfs_error *err);

	/* All of the guest's RAM, at the pages that it has in the VMM's own memory file. */
	int (*list_ram)(struct layerfs_vmm *vmm, region_list *ram, struct layerfs_error *err);
	int (*list_disks)(struct layerfs_vmm *vmm, disk_list *disks, struct layerfs_error *err);

	/* Fails if the guest is neither running nor paused. */
	int (*is_running)(struct layerfs_vmm *vmm, bool *running, struct layerfs_error *err);
	int (*pause)(struct layerfs_vmm *vmm, struct layerfs_error *err);
	int (*resume)(struct layerfs_vmm *vmm, struct layerfs_error *err);
	/* How often anyone has resumed the guest. NULL if the VMM does not tell. */
	unsigned (*resumes)(const struct layerfs_vmm *vmm);
	/* For a child that takes over the monitor at any point: what resumes, and marks the reply.
	 */
	const char *rescue_request, *rescue_reply;

	/* Before the pause. -ENOTSUP if the guest has what cannot be saved. May be NULL. */
	int (*begin_save)(struct layerfs_vmm *vmm, struct layerfs_error *err);
	/* During the pause. It may write to the guest's memory. */
	int (*save_devices)(struct layerfs_vmm *vmm, struct layerfs_error *err);
	/* After the pause: what load() takes as LAYERFS_STATE_FILE. The caller frees @state. */
	int (*read_state)(struct layerfs_vmm *vmm, char **state, size_t *len,
			  struct layerfs_error *err);
	/* After begin_save(), whatever has failed. */
	void (*end_save)(struct layerfs_vmm *vmm);

	/*
	 * Leaves the guest of the snapshot in the mount's @folder paused, on the disks in the
	 * folder @clone, unless that is NULL. NULL if it cannot.
	 */
	int (*load)(struct layerfs_vmm *vmm, const char *folder, const char *clone,
		    struct layerfs_error *err);
	/* After load(): puts @disk on a copy of its file, which ends with the VM. */
	int (*move_to_copy)(struct layerfs_vmm *vmm, const struct vmm_disk *disk,
			    struct layerfs_error *err);
	/* Its state names the disks' files, so load() needs them as DRIVES_FILE. */
	bool needs_drives;
};

extern const struct vmm_driver qemu_driver, firecracker_driver;
