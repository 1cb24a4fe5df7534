#include "vmm-glue/restore/origin.h"

#include "layers/clone/disk_capture.h"
#include "layers/store/lease.h"
#include "support/text.h"
#include "vmm-glue/capture/mounts.h"
#include "vmm-glue/compose/snapshot_file.h"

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

int origin_open(struct origin *origin, struct layerfs_snapshot *snapshot, const char *mount,
		struct layerfs_error *err)
{
	const struct id_hex id = id_hex(layerfs_snapshot_id(snapshot));
	int ret = layerfs_snapshot_file_size(snapshot, LAYERFS_MEMORY_FILE, &origin->memory_bytes,
					     err)
			  ?: layerfs_snapshot_file_size(snapshot, LAYERFS_STATE_FILE,
							&(uint64_t){ 0 }, err);

	origin->snapshot = snapshot;
	if (ret == 0 && !mount)
		ret = find_mount(snapshot_store(snapshot), origin->mount, err);
	if (ret < 0)
		return ret;
	if (mount && !realpath(mount, origin->mount))
		return error_errno(err, "cannot reach %s", mount);
	origin->folder = string_format("%s" SNAPSHOTS_FOLDER "%s", origin->mount, id.text);
	if (!origin->folder || access(origin->folder, X_OK) < 0)
		return error_errno(err, "%s is no mount that shows snapshot %s", origin->mount,
				   id.text);
	return 0;
}

const char *origin_disk(const struct origin *origin, size_t index)
{
	const struct manifest *manifest = snapshot_manifest(origin->snapshot);

	for (size_t i = 0; i < manifest->entry_count; i++)
		if (entry_is_disk(&manifest->entries[i]) && index-- == 0)
			return manifest->entries[i].path + strlen(LAYERFS_DISKS_DIRECTORY "/");
	return NULL;
}

bool origin_has_disk(const struct origin *origin, const char *id)
{
	for (size_t i = 0; origin_disk(origin, i); i++)
		if (strcmp(origin_disk(origin, i), id) == 0)
			return true;
	return false;
}

static int take_clone(struct origin *origin, const char *name, uint64_t grantee,
		      struct layerfs_error *err)
{
	int ret = name ? clone_open(snapshot_store(origin->snapshot), name, &origin->clone, err)
		       : -ENOENT;

	if (ret == -ENOENT) {
		ret = clone_create(origin->snapshot, name, grantee, &origin->clone, err);
		origin->is_new_clone = ret == 0 && name;
		return ret;
	}
	if (ret == 0)
		ret = clone_claim(origin->clone, err)
			      ?: clone_check_unchanged(origin->clone, origin->snapshot, err);
	if (ret == -ESTALE)
		return error_context(err, ret, "the snapshot's memory needs a new clone");
	return ret;
}

int origin_clone(struct origin *origin, const char *name, uid_t owner, struct layerfs_error *err)
{
	const struct clone_head *head;
	uint64_t grantee = 0;
	struct stat mount;
	int ret;

	if (!name && !origin_disk(origin, 0))
		return 0;
	if (stat(origin->mount, &mount) < 0)
		return error_errno(err, "cannot reach %s", origin->mount);
	ret = lease_find_grantee(snapshot_store(origin->snapshot), mount.st_dev, &grantee, err)
		      ?: take_clone(origin, name, grantee, err);
	if (ret != 0 || !origin_disk(origin, 0))
		return ret;
	head = &origin->clone->head;
	if (head->owner != owner || head->grantee != grantee)
		ret = clone_give(origin->clone, owner, grantee, err);
	origin->clone_folder = string_format("%s/clones/%s", origin->mount, origin->clone->name);
	if (ret == 0 && (!origin->clone_folder || access(origin->clone_folder, F_OK) < 0))
		return error_errno(err, "%s does not show clone '%s'", origin->mount,
				   origin->clone->name);
	return ret;
}

void origin_close(struct origin *origin)
{
	char name[sizeof(origin->clone->name)] = "";

	if (origin->is_new_clone)
		memcpy(name, origin->clone->name, sizeof(name));
	clone_close(origin->clone);
	if (*name)
		layerfs_clone_remove(snapshot_store(origin->snapshot), name, NULL);
	free(origin->clone_folder);
	free(origin->folder);
}
