/* layerfs_vmm_share(): finds each snapshot's file that a VMM maps, and has it composed. */
#include "layers/control.h"
#include "support/error.h"
#include "vmm-glue/capture/pause.h"
#include "vmm-glue/remap/remap.h"

/* A jail has the file by another name, and then only the store can tell its snapshot. */
static int open_mapped(pid_t pid, const struct known_mount *mount, const struct mapped_range *range,
		       struct snapshot_file **file, struct layerfs_error *err)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = NULL;
	CLEANUP(parent_close) struct parent parent = { 0 };
	struct layerfs_id id;
	const char *folder = path_find_id(range->path, SNAPSHOTS_FOLDER, &id);
	int ret;

	if (!mount || !mount->path)
		return error_set(
			err, -ENOENT,
			"process %d maps %s, from a mount that cannot be entered from here", pid,
			range->path);
	if (folder && snapshot_file_open_in(mount->path, &id, folder + SNAPSHOT_PREFIX_BYTES, file,
					    NULL) == 0) {
		if ((*file)->inode == range->inode)
			return 0;
		snapshot_file_free(TAKE_PTR(*file));
	}
	ret = layerfs_store_open(mount->store, &store, err);
	if (ret == 0)
		ret = parent_open(store, pid, range, &parent, err);
	return ret
		       ?: snapshot_file_open_in(mount->path, &parent.file.id, parent.file.name,
						file, err);
}

static int share_range(pid_t pid, const struct known_mount *mount, const struct mapped_range *range,
		       bool paused, struct layerfs_error *err)
{
	CLEANUP(snapshot_file_freep) struct snapshot_file *file = NULL;
	struct remap remap = { .pid = pid,
			       .origin = range->start - range->offset,
			       .paused = paused };
	int ret = open_mapped(pid, mount, range, &file, err);

	/* A mapping may reach past the end of its file. */
	if (!file || range->offset >= file->length)
		return ret;
	control_idle(file->fd);
	remap.from = file;
	remap.range = (struct page_range){ range->offset / PAGE_BYTES,
					   pages_in(MIN(range->end - range->start,
							file->length - range->offset)) };
	return remap_process(&remap, 1, err);
}

static int share_all(void *context, struct layerfs_error *err)
{
	const struct layerfs_vmm *vmm = context;
	const pid_t pid = vmm->pid;
	CLEANUP(mounts_free) struct known_mounts mounts = { 0 };
	CLEANUP(range_list_free) range_list ranges = { 0 };
	size_t shared = 0;
	int ret = mounts_find(pid, NULL, &mounts, err);

	if (ret == 0)
		ret = ranges_find_on(pid, mounts.devices.items, mounts.devices.count, &ranges, err);
	if (ret == -ENOENT || ret == -ESRCH)
		return error_set(err, -ESRCH, "there is no process %d", pid);
	if (ret < 0)
		return ret;
	if (ranges.count == 0)
		return error_set(err, -ENOENT,
				 "process %d maps no snapshot's file privately; give the VMM's own "
				 "process, restored from below a mount's tags/ or snapshots/",
				 pid);
	/* Beside its memory, a VMM may map a file that no snapshot has, such as one of images/. */
	for (size_t i = 0; i < ranges.count && (ret == 0 || ret == -ENOENT); i++) {
		ret = share_range(pid, mounts_lookup(&mounts, ranges.items[i].device),
				  &ranges.items[i], vmm->is_held, err);
		shared += ret == 0;
	}
	return ret == -ENOENT && shared ? 0 : ret;
}

int layerfs_vmm_share(struct layerfs_vmm *vmm, struct layerfs_error *err)
{
	CLEANUP(closep) int turn = remap_take_turn(vmm->pid, true, err);
	int ret = turn < 0 ? turn : share_all(vmm, err);

	/* Only its VMM can stop the devices that write to a guest's memory. */
	if (ret == -EBUSY && vmm->driver)
		return vmm_while_paused(vmm, RESUME_ALWAYS, share_all, vmm, err);
	return ret;
}
