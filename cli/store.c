#include "cli/store.h"

#include <layerfs/remote.h>

#include "cli/output.h"
#include "cli/values.h"

int find_store(const char *path, enum missing_store missing, struct layerfs_progress *progress,
	       struct layerfs_store **store, struct layerfs_error *err)
{
	const struct layerfs_store_options options = {
		.progress = progress,
		.warn = print_warning,
		.flags = missing == MISSING_STORE_IS_CREATED ? 0 : LAYERFS_STORE_NO_CREATE,
	};
	int ret = layerfs_store_open_with(path, &options, store, err);

	if (ret == 0 && layerfs_store_is_new(*store) && missing == MISSING_STORE_FAILS)
		return error_set(
			err, -ENOENT,
			"there is no store at %s; 'layerfs import' or 'layerfs pull' makes "
			"one, and --store names another",
			layerfs_store_path(*store));
	return ret == -EDESTADDRREQ ? BAD_USAGE : ret;
}

int open_store(const struct invocation *call, struct layerfs_store **store,
	       struct layerfs_error *err)
{
	struct layerfs_progress *progress;

	return interruptible_begin(call, &progress, err)
		       ?: find_store(call->store, call->command->missing_store, progress, store,
				     err);
}

int open_fetching_store(const struct invocation *call, struct layerfs_store **store,
			struct layerfs_error *err)
{
	uint64_t timeout_ms = 0;
	int ret = parse_timeout(call, &timeout_ms, err) ?: open_store(call, store, err);

	return ret < 0 ? ret : layerfs_store_fetch_on_demand(*store, timeout_ms, err);
}

int open_snapshot(const struct invocation *call, const char *name, struct opened *opened,
		  struct layerfs_error *err)
{
	int ret = open_fetching_store(call, &opened->store, err);

	return ret < 0 ? ret : layerfs_snapshot_open(opened->store, name, &opened->snapshot, err);
}

void opened_close(struct opened *opened)
{
	layerfs_snapshot_close(opened->snapshot);
	layerfs_store_close(opened->store);
}
