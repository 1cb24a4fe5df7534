#include "vmm-glue/capture/disks.h"

#include <fcntl.h>

#include "layers/write/input.h"
#include "vmm-glue/capture/disk_image.h"

static int blame(const struct vmm_disk *drive, int ret, struct layerfs_error *err)
{
	return error_context(err, ret, "cannot capture the disk '%s' (--no-disks leaves disks out)",
			     drive->id);
}

/* Takes @clone. */
static int hold_clone(struct disks *disks, struct clone *clone, struct clone_capture **capture,
		      struct layerfs_error *err)
{
	CLEANUP(clone_closep) struct clone *taken = clone;
	int ret;

	for (size_t i = 0; i < disks->clones.count; i++) {
		*capture = disks->clones.items[i].capture;
		if (id_equal(&disks->clones.items[i].clone->id, &clone->id))
			return 0;
	}
	if (array_reserve(&disks->clones, 1) < 0)
		return error_no_memory(err);
	ret = clone_capture_begin(clone, capture, err);
	if (ret == 0)
		disks->clones.items[disks->clones.count++] =
			(struct held_clone){ TAKE_PTR(taken), *capture };
	return ret;
}

static int open_disk(struct disks *disks, struct captured_disk *disk, struct layerfs_store *store,
		     const struct known_mounts *mounts, struct layerfs_error *err)
{
	const struct vmm_disk *drive = disk->drive;
	const struct known_mount *mount;
	struct clone *clone;
	struct stat st;
	int ret;

	if (drive->obstacle)
		return error_set(err, -ENOTSUP, "%s", drive->obstacle);
	ret = disk_image_stat(disks->pid, drive, &st, err);
	if (ret < 0)
		return ret;
	/* A copy of a store has clones of the same IDs, with other writes. */
	mount = mounts_lookup(mounts, st.st_dev);
	if (!drive->images.items[0].is_qcow2 && mount && strcmp(mount->store, store->path) == 0 &&
	    clone_find_disk(store, st.st_ino, &clone, &disk->path_in_clone, NULL) == 0)
		return hold_clone(disks, clone, &disk->capture, err);
	disk->copy = openat(store->area_fds[AREA_TMP], ".", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
	return disk->copy < 0 ? error_errno(err, "cannot make a file in store %s", store->path) : 0;
}

int disks_open(struct disks *disks, struct layerfs_vmm *vmm, struct layerfs_store *store,
	       const struct known_mounts *mounts, struct layerfs_error *err)
{
	int ret = vmm->driver->list_disks(vmm, &disks->drives, err);

	disks->pid = vmm->pid;
	disks->store = store;
	for (size_t i = 0; ret == 0 && i < disks->drives.count; i++) {
		const struct vmm_disk *drive = &disks->drives.items[i];

		if (array_push(&disks->list, (struct captured_disk){ drive, .copy = -1 }) < 0)
			return error_no_memory(err);
		ret = open_disk(disks, &disks->list.items[i], store, mounts, err);
		if (ret < 0)
			return blame(drive, ret, err);
	}
	return ret;
}

int disks_take(struct disks *disks, struct layerfs_error *err)
{
	int ret = 0;

	for (size_t i = 0; ret == 0 && i < disks->clones.count; i++)
		ret = clone_capture_freeze(disks->clones.items[i].capture, err);
	for (size_t i = 0; ret == 0 && i < disks->list.count; i++) {
		const struct captured_disk *disk = &disks->list.items[i];

		ret = disk->capture ? 0 : disk_image_copy(disks->pid, disk->drive, disk->copy, err);
		if (ret < 0)
			return blame(disk->drive, ret, err);
	}
	return ret;
}

int disks_add(const struct disks *disks, struct draft *draft, struct layerfs_error *err)
{
	int ret = 0;

	for (size_t i = 0; ret == 0 && i < disks->list.count; i++) {
		const struct captured_disk *disk = &disks->list.items[i];
		CLEANUP(freep)
		char *path = string_format(LAYERFS_DISKS_DIRECTORY "/%s", disk->drive->id);
		const struct input copy = { .fd = disk->copy, .name = path, .store = disks->store };

		if (!path)
			return error_no_memory(err);
		ret = disk->capture ? clone_capture_add(disk->capture, disk->path_in_clone, draft,
							path, err)
				    : draft_add_input(draft, path, &copy, err);
	}
	return ret;
}

void disks_settle(const struct disks *disks, struct layerfs_snapshot *committed)
{
	for (size_t i = 0; i < disks->clones.count; i++)
		clone_capture_settle(disks->clones.items[i].capture, committed);
}

void disks_close(struct disks *disks)
{
	for (size_t i = 0; i < disks->list.count; i++) {
		free(disks->list.items[i].path_in_clone);
		closep(&disks->list.items[i].copy);
	}
	for (size_t i = 0; i < disks->clones.count; i++) {
		clone_capture_free(disks->clones.items[i].capture);
		clone_close(disks->clones.items[i].clone);
	}
	free(disks->list.items);
	free(disks->clones.items);
	disk_list_free(&disks->drives);
}
