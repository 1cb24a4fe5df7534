#include <string.h>

#include <layerfs/clone.h>

#include "cli/store.h"
#include "cli/values.h"

/* A damaged tag can be removed too. */
static int check_exists(struct layerfs_store *store, const char *tag, struct layerfs_error *err)
{
	CLEANUP(layerfs_snapshot_closep) struct layerfs_snapshot *snapshot = NULL;
	int ret = layerfs_tag_get(store, tag, &(struct layerfs_id){ 0 }, err);

	if (ret == 0 || ret == -EBADMSG)
		return 0;
	if (layerfs_snapshot_open(store, tag, &snapshot, NULL) == 0 && !strpbrk(tag, " \t\r\n/"))
		return error_set(
			err, -ENOENT,
			"'%s' is an ID, and rm takes tags; 'layerfs gc' deletes a snapshot "
			"that has none",
			tag);
	return check_tag(tag, err) ?: ret;
}

static int remove_clones(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = NULL;
	int ret = open_store(call, &store, err);

	for (char **name = call->operands; ret == 0 && *name; name++)
		ret = layerfs_clone_remove(store, *name, err);
	return ret;
}

static int remove_tags(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = NULL;
	int ret = open_store(call, &store, err);

	/* All are checked first, so that a mistyped one removes none. */
	for (char **tag = call->operands; ret == 0 && *tag; tag++)
		ret = check_exists(store, *tag, err);
	for (char **tag = call->operands; ret == 0 && *tag; tag++) {
		ret = layerfs_tag_remove(store, *tag, err);
		if (ret == -ENOENT) /* named twice */
			ret = 0;
	}
	return ret;
}

static int run_rm(const struct invocation *call, struct layerfs_error *err)
{
	return option_given(call, "clone") ? remove_clones(call, err) : remove_tags(call, err);
}

static const struct command_option options[] = {
	{ .name = "clone", .help = "delete clones and their writes, unless they are in use" },
	{ 0 },
};

const struct command rm_command = {
	.name = "rm",
	.group = GROUP_STORE,
	.summary = "remove tags or clones",
	.usage = "TAG...\n--clone NAME...",
	.description = "Removes each TAG, or none if one of them does not exist. Their snapshots "
		       "stay, under their IDs, until 'layerfs gc'.",
	.example = "layerfs rm warm && layerfs gc",
	.options = options,
	.min_operands = 1,
	.max_operands = ANY_NUMBER,
	.completes = { COMPLETE_TAG },
	.run = run_rm,
};
