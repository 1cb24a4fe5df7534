#include "layers/read/snapshot.h"
#include "support/options.h"
#include "vmm-glue/capture/pause.h"
#include "vmm-glue/capture/vmm.h"

static bool shows(const char *mount, const struct layerfs_id *id, char folder[PATH_MAX])
{
	errno = ENAMETOOLONG;
	return snprintf(folder, PATH_MAX, "%s" SNAPSHOTS_FOLDER "%s", mount, id_hex(id).text) <
		       PATH_MAX &&
	       access(folder, X_OK) == 0;
}

/* Several places that show one mount are as good as one. */
static int find_mount(const struct layerfs_store *store, char mount[PATH_MAX],
		      struct layerfs_error *err)
{
	CLEANUP(mounts_free) struct known_mounts mounts = { 0 };
	int ret = mounts_find(0, NULL, &mounts, err);

	*mount = '\0';
	for (size_t i = 0; ret == 0 && i < mounts.list.count; i++) {
		const struct known_mount *known = &mounts.list.items[i];

		if (!known->path || strcmp(known->store, store->path) != 0)
			continue;
		if (*mount)
			return error_set(err, -ENOTUNIQ,
					 "store %s is mounted at %s and at %s; choose with --mount",
					 store->path, mount, known->path);
		snprintf(mount, PATH_MAX, "%s", known->path);
	}
	if (ret == 0 && !*mount)
		return error_set(err, -ENOENT, "store %s is not mounted; see 'layerfs mount'",
				 store->path);
	return ret;
}

/* Sets @folder to "MOUNT/snapshots/HEX". @chosen may be NULL. */
static int find_folder(const struct layerfs_snapshot *snapshot, const char *chosen,
		       char folder[PATH_MAX], struct layerfs_error *err)
{
	const struct layerfs_id *id = layerfs_snapshot_id(snapshot);
	char mount[PATH_MAX];
	int ret = chosen ? 0 : find_mount(snapshot_store(snapshot), mount, err);

	if (chosen && !realpath(chosen, mount))
		return error_errno(err, "cannot reach %s", chosen);
	if (ret == 0 && !shows(mount, id, folder))
		return error_errno(err, "%s is no mount that shows snapshot %s", mount,
				   id_hex(id).text);
	return ret;
}

static int share(void *vmm, struct layerfs_error *err)
{
	return layerfs_vmm_share(vmm, err);
}

int layerfs_vmm_restore(struct layerfs_vmm *vmm, struct layerfs_snapshot *snapshot,
			const struct layerfs_vmm_restore_options *options,
			struct layerfs_error *err)
{
	char folder[PATH_MAX];
	struct layerfs_error cause;
	uint64_t size;
	int ret = OPTIONS_CHECK(options, LAYERFS_VMM_RESTORE_PAUSED, err);

	if (ret == 0 && (!vmm->driver || !vmm->driver->load))
		return error_set(err, -ENOTSUP, "a snapshot cannot be loaded into a running %s",
				 vmm->driver ? vmm->driver->name : "process");
	if (ret == 0)
		ret = layerfs_snapshot_file_size(snapshot, LAYERFS_MEMORY_FILE, &size, err);
	if (ret == 0)
		ret = layerfs_snapshot_file_size(snapshot, LAYERFS_STATE_FILE, &size, err);
	if (ret == 0)
		ret = find_folder(snapshot, options->mount, folder, err);
	if (ret == 0)
		ret = vmm->driver->load(vmm, folder, err);
	if (ret == 0 && vmm_while_paused(vmm, RESUME_ALWAYS, share, vmm, &cause) < 0)
		store_warn(snapshot_store(snapshot),
			   "the guest shares pages only with clones of this snapshot: %s",
			   cause.message);
	if (ret < 0 || options->flags & LAYERFS_VMM_RESTORE_PAUSED)
		return ret;
	return vmm->driver->resume(vmm, err);
}
