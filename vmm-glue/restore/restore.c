/* layerfs_vmm_restore(): into a VMM that is running already, without a guest. */
#include <fcntl.h>

#include "layers/control.h"
#include "support/options.h"
#include "support/proc.h"
#include "vmm-glue/capture/pause.h"
#include "vmm-glue/capture/vmm.h"
#include "vmm-glue/restore/origin.h"

static int share(void *vmm, struct layerfs_error *err)
{
	return layerfs_vmm_share(vmm, err);
}

static int protect_other_disks(struct layerfs_vmm *vmm, const struct origin *origin,
			       struct layerfs_error *err)
{
	CLEANUP(disk_list_free) disk_list disks = { 0 };
	int ret = vmm->driver->list_disks(vmm, &disks, err);

	for (size_t i = 0; ret == 0 && i < disks.count; i++) {
		const struct vmm_disk *disk = &disks.items[i];

		if (origin_has_disk(origin, disk->id))
			continue;
		ret = vmm->driver->move_to_copy(vmm, disk, err);
		if (ret < 0)
			return error_context(err, ret,
					     "the snapshot has no disk '%s', and the guest must "
					     "not run on yours",
					     disk->id);
		store_warn(snapshot_store(origin->snapshot),
			   "the snapshot has no disk '%s', so the guest gets a copy of %s, which "
			   "ends with the VM unless it is captured",
			   disk->id, disk->images.items[0].path);
	}
	return ret;
}

/* Until it is closed, the mount prefetches nothing into the flat file that the VMM loads. */
static int announce_share(const struct origin *origin)
{
	CLEANUP(freep) char *path = string_format("%s/" LAYERFS_MEMORY_FILE, origin->folder);
	const int fd = path ? open(path, O_RDONLY | O_CLOEXEC) : -1;

	if (fd >= 0)
		control_composing(fd);
	return fd;
}

int layerfs_vmm_restore(struct layerfs_vmm *vmm, struct layerfs_snapshot *snapshot,
			const struct layerfs_vmm_restore_options *options,
			struct layerfs_error *err)
{
	CLEANUP(origin_close) struct origin origin = { 0 };
	CLEANUP(closep) int memory = -1;
	struct layerfs_error cause;
	struct stat process;
	int ret = OPTIONS_CHECK(options, LAYERFS_VMM_RESTORE_PAUSED, err);

	if (ret < 0)
		return ret;
	if (!vmm->driver || !vmm->driver->load)
		return error_set(err, -ENOTSUP, "a snapshot cannot be loaded into a running %s",
				 vmm->driver ? vmm->driver->name : "process");
	if (stat(proc_path(vmm->pid, "").text, &process) < 0)
		return error_errno(err, "cannot tell the user of process %d", vmm->pid);
	ret = origin_open(&origin, snapshot, options->mount, err)
		      ?: origin_clone(&origin, options->clone, process.st_uid, err);
	if (ret < 0)
		return ret;
	memory = announce_share(&origin); /* NOLINT(clang-analyzer-deadcode.DeadStores): held */
	ret = vmm->driver->load(vmm, origin.folder, origin.clone_folder, err)
		      ?: protect_other_disks(vmm, &origin, err);
	if (ret < 0)
		return ret;
	origin_keep(&origin);
	if (vmm_while_paused(vmm, RESUME_ALWAYS, share, vmm, &cause) < 0)
		store_warn(snapshot_store(snapshot),
			   "the guest shares pages only with clones of this snapshot: %s",
			   cause.message);
	return options->flags & LAYERFS_VMM_RESTORE_PAUSED ? 0 : vmm->driver->resume(vmm, err);
}
