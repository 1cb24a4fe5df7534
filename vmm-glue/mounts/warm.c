/* layerfs_warm(): has mounts fill the page cache of a snapshot's files. */
#include <layerfs/mount.h>

#include "layers/control.h"
#include "layers/read/snapshot.h"
#include "support/mount_table.h"
#include "support/options.h"
#include "vmm-glue/compose/snapshot_file.h"

#define KNOWN_FLAGS (LAYERFS_WARM_COMPOSED | LAYERFS_WARM_ALL)
_Static_assert(LAYERFS_WARM_COMPOSED == WARM_COMPOSED && LAYERFS_WARM_ALL == WARM_ALL, "passed on");

struct warming {
	const struct layerfs_warm_options *options;
	struct layerfs_snapshot *snapshot;
	const char *below; /* the file or directory to warm; "" for all */
	uint64_t *bytes;
};

static int warm_file(const char *mountpoint, struct warming *warming, size_t entry,
		     struct layerfs_error *err)
{
	struct progress *progress = (struct progress *)warming->options->progress;
	struct control_warm round = { .file = (uint32_t)entry,
				      .flags = (uint32_t)warming->options->flags };
	int ret = 0;

	while (ret == 0 && round.page != UINT64_MAX) {
		const bool is_first = round.page == 0;

		ret = control_warm(mountpoint, layerfs_snapshot_id(warming->snapshot), &round, err);
		if (ret < 0)
			return error_context(
				err, ret, "'%s'",
				snapshot_manifest(warming->snapshot)->entries[entry].path);
		if (is_first)
			progress_expect(progress, round.pages_in_all * PAGE_BYTES);
		*warming->bytes += round.pages_read * PAGE_BYTES;
		ret = progress_advance(progress, round.pages_read * PAGE_BYTES, err);
	}
	return ret;
}

static int warm_in(const char *mountpoint, struct warming *warming, struct layerfs_error *err)
{
	const struct manifest *manifest = snapshot_manifest(warming->snapshot);
	size_t len = strlen(warming->below);
	int ret = 0;

	if (len && !manifest_find(manifest, warming->below))
		return error_set(err, -EINVAL, "'%s' is not one of the snapshot's files",
				 warming->below);
	for (size_t i = 0; ret == 0 && i < manifest->entry_count; i++) {
		const struct manifest_entry *file = &manifest->entries[i];

		if (!file->is_directory && strncmp(file->path, warming->below, len) == 0 &&
		    (!len || !file->path[len] || file->path[len] == '/'))
			ret = warm_file(mountpoint, warming, i, err);
	}
	return ret;
}

int layerfs_warm_path(const char *given, const struct layerfs_warm_options *options,
		      uint64_t *bytes, struct layerfs_error *err)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = NULL;
	CLEANUP(layerfs_snapshot_closep) struct layerfs_snapshot *snapshot = NULL;
	CLEANUP(freep) char *store_path = NULL;
	char path[PATH_MAX + 1] = "", *folder;
	struct layerfs_id id;
	int ret = OPTIONS_CHECK(options, KNOWN_FLAGS, err);
	struct warming warming = { options, .bytes = bytes };
	size_t len;

	*bytes = 0;
	if (ret < 0)
		return ret;
	if (!realpath(given, path))
		return error_errno(err, "cannot find '%s'", given);
	len = strlen(path);
	strcpy(path + len, "/"); // NOLINT(clang-analyzer-security.insecureAPI.strcpy)
	folder = (char *)path_find_id(path, SNAPSHOTS_FOLDER, &id);
	if (!folder)
		return error_set(err, -EINVAL, "'%s' is not a snapshot under a layerfs mount",
				 given);
	*folder = path[len] = '\0';
	warming.below = folder + strlen(SNAPSHOTS_FOLDER) + ID_HEX_DIGITS + 1;

	ret = mount_store_path(path, &store_path, err);
	if (ret == 0)
		ret = store_open(store_path, false, &store, err);
	if (ret == 0)
		ret = snapshot_open_id(store, &id, &snapshot, err);
	warming.snapshot = snapshot;
	return ret < 0 ? ret : warm_in(path, &warming, err);
}

static bool shows_snapshot(const struct mount_entry *mount, const struct layerfs_snapshot *snapshot)
{
	CLEANUP(freep) char *directory = NULL;

	if (!mount->is_layerfs || strcmp(mount->root, "/") != 0 ||
	    strcmp(mount->store, snapshot_store(snapshot)->path) != 0)
		return false;
	directory = string_format("%s/snapshots/%s", mount->path,
				  id_hex(layerfs_snapshot_id(snapshot)).text);
	return directory && access(directory, F_OK) == 0;
}

int layerfs_warm(struct layerfs_snapshot *snapshot, const struct layerfs_warm_options *options,
		 uint64_t *bytes, struct layerfs_error *err)
{
	CLEANUP(mount_table_free) struct mount_table table = { 0 };
	int ret = OPTIONS_CHECK(options, KNOWN_FLAGS, err) ?: mount_table_read(0, &table, err);
	struct warming warming = { options, snapshot, "", bytes };
	bool is_shown = false;

	*bytes = 0;
	FOR_EACH_MOUNT (mount, &table) {
		if (ret == 0 && shows_snapshot(mount, snapshot)) {
			is_shown = true;
			ret = warm_in(mount->path, &warming, err);
		}
	}
	if (ret == 0 && !is_shown)
		return error_set(err, -ENOENT, "no mount shows %.12s: run 'layerfs mount' first",
				 id_hex(layerfs_snapshot_id(snapshot)).text);
	return ret;
}
