#include "cli/output.h"
#include "cli/store.h"
#include "layers/control.h"
#include "layers/read/snapshot.h"
#include "support/mount_table.h"
#include "vmm-glue/compose/snapshot_file.h"

struct warming {
	uint32_t flags;
	struct layerfs_snapshot *snapshot;
	const char *below; /* the file or directory to warm; "" for all */
	uint64_t bytes;
};

static int warm_file(const char *mountpoint, struct warming *warming, size_t entry,
		     struct layerfs_error *err)
{
	struct progress *progress = snapshot_store(warming->snapshot)->progress;
	struct control_warm round = { .file = (uint32_t)entry, .flags = warming->flags };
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
		warming->bytes += round.pages_read * PAGE_BYTES;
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

static int warm_path(const struct invocation *call, struct warming *warming,
		     struct layerfs_error *err)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = NULL;
	CLEANUP(layerfs_snapshot_closep) struct layerfs_snapshot *snapshot = NULL;
	CLEANUP(freep) char *store_path = NULL;
	struct invocation in_mount = *call;
	char path[PATH_MAX + 1] = "", *folder;
	struct layerfs_id id;
	size_t len;
	int ret;

	if (!realpath(call->operands[0], path))
		return error_errno(err, "cannot find '%s'", call->operands[0]);
	len = strlen(path);
	strcpy(path + len, "/"); // NOLINT(clang-analyzer-security.insecureAPI.strcpy)
	folder = (char *)path_find_id(path, SNAPSHOTS_FOLDER, &id);
	if (!folder)
		return error_set(err, -EINVAL, "'%s' is not a snapshot under a layerfs mount",
				 call->operands[0]);
	*folder = path[len] = '\0';
	warming->below = folder + strlen(SNAPSHOTS_FOLDER) + ID_HEX_DIGITS + 1;

	ret = mount_store_path(path, &store_path, err);
	in_mount.store = store_path;
	if (ret == 0)
		ret = open_store(&in_mount, &store, err);
	if (ret == 0)
		ret = snapshot_open_id(store, &id, &snapshot, err);
	warming->snapshot = snapshot;
	return ret < 0 ? ret : warm_in(path, warming, err);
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

static int warm_everywhere(const struct invocation *call, struct warming *warming,
			   struct layerfs_error *err)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = NULL;
	CLEANUP(layerfs_snapshot_closep) struct layerfs_snapshot *snapshot = NULL;
	CLEANUP(mount_table_free) struct mount_table table = { 0 };
	bool is_shown = false;
	int ret = mount_table_read(0, &table, err);

	if (ret == 0)
		ret = open_store(call, &store, err);
	if (ret == 0)
		ret = layerfs_snapshot_open(store, call->operands[0], &snapshot, err);
	warming->snapshot = snapshot;
	FOR_EACH_MOUNT (mount, &table) {
		if (ret == 0 && shows_snapshot(mount, snapshot)) {
			is_shown = true;
			ret = warm_in(mount->path, warming, err);
		}
	}
	if (ret == 0 && !is_shown)
		return error_set(err, -ENOENT, "no mount shows '%s': run 'layerfs mount' first",
				 call->operands[0]);
	return ret;
}

/* A shell leaves a slash after a tag that it has completed as a directory. */
static bool is_path(const char *operand)
{
	const char *slash = strchr(operand, '/');

	return slash && (slash[1] || access(operand, F_OK) == 0);
}

static int run_warm(const struct invocation *call, struct layerfs_error *err)
{
	struct warming warming = {
		.flags = (option_given(call, "composed") ? WARM_COMPOSED : 0) |
			 (option_given(call, "all") ? WARM_ALL : 0),
		.below = "",
	};
	int ret = is_path(call->operands[0]) ? warm_path(call, &warming, err)
					     : warm_everywhere(call, &warming, err);

	if (ret < 0)
		return ret;
	interruptible_end();
	if (call->json) {
		print_json(json_pack("{sI}", "bytes", warming.bytes));
	} else if (!call->quiet) {
		printf("%s warm\n", size_text(warming.bytes).text);
	}
	return 0;
}

const struct command warm_command = {
	.name = "warm",
	.group = GROUP_SERVE,
	.summary = "fill the page cache ahead of a burst of clones",
	.usage = "[--composed] [--all] SNAPSHOT|PATH",
	.description =
		"Reads the recorded working set of each file of SNAPSHOT, or all of a file "
		"that has none, in every mount that shows it. A PATH under one mount, of a "
		"snapshot or of one of its files, warms only that. It is safe beside running "
		"VMs.",
	.example = "layerfs warm web\n"
		   "layerfs warm --composed /mnt/vms/tags/web/memory",
	.options =
		(const struct command_option[]){
			{ .name = "composed",
			  .help = "for 'layerfs run' and the library, which map layers" },
			{ .name = "all", .help = "every page, and not only the working set" },
			{ 0 },
		},
	.min_operands = 1,
	.max_operands = 1,
	.completes = { COMPLETE_TAG },
	.run = run_warm,
};
