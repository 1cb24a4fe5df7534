#include "cli/store.h"

#include "cli/output.h"
#include "cli/values.h"
#include "layers/store/tag.h"
#include "support/guess.h"

int find_store(const char *path, enum missing_store missing, struct layerfs_store **store,
	       struct layerfs_error *err)
{
	int ret = store_open(path, missing == MISSING_STORE_IS_CREATED, store, err);

	if (ret == 0 && (*store)->is_new && missing == MISSING_STORE_FAILS)
		return error_set(
			err, -ENOENT,
			"there is no store at %s; 'layerfs import' or 'layerfs pull' makes "
			"one, and --store names another",
			(*store)->path);
	return ret == -EDESTADDRREQ ? BAD_USAGE : ret;
}

int open_store(const struct invocation *call, struct layerfs_store **store,
	       struct layerfs_error *err)
{
	int ret = find_store(call->store, call->command->missing_store, store, err);

	if (ret < 0)
		return ret;
	(*store)->warn = print_warning;
	(*store)->progress = work_begin(call);
	return 0;
}

int open_fetching_store(const struct invocation *call, struct layerfs_store **store,
			struct lazy **lazy, struct layerfs_error *err)
{
	struct lazy_options options = { .timeout_ms = REMOTE_DEFAULT_TIMEOUT_MS };
	int ret = parse_timeout(call, &options.timeout_ms, err) ?: open_store(call, store, err);

	return ret < 0 ? ret : lazy_attach(*store, &options, lazy, err);
}

void suggest_tag(struct layerfs_store *store, const char *name, struct layerfs_error *err)
{
	CLEANUP(tag_list_free) tag_list tags = { 0 };
	const struct layerfs_error cause = *err;
	struct guess guess = { .typed = name };

	if (tag_list_read(store, &tags, NULL) < 0)
		return;
	for (size_t i = 0; i < tags.count; i++)
		guess_consider(&guess, tags.items[i].name);
	if (guess.best)
		error_format(err, cause.code, 0, "%s; did you mean '%s'?", cause.message,
			     guess.best);
	else
		error_format(err, cause.code, 0, "%s; 'layerfs ls' lists what there is",
			     cause.message);
}

int resolve_snapshot(struct layerfs_store *store, const char *name, struct layerfs_id *id,
		     struct layerfs_error *err)
{
	int ret = name_resolve(store, name, id, err);

	if (ret == -ENOENT)
		suggest_tag(store, name, err);
	return ret;
}

int open_snapshot(struct layerfs_store *store, const char *name, struct layerfs_snapshot **snapshot,
		  struct layerfs_error *err)
{
	int ret = layerfs_snapshot_open(store, name, snapshot, err);

	if (ret == -ENOENT)
		suggest_tag(store, name, err);
	return ret;
}
