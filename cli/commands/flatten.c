#include "cli/output.h"
#include "cli/store.h"
#include "cli/values.h"
#include "layers/rewrite.h"

static int run_flatten(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = NULL;
	CLEANUP(lazy_detachp) struct lazy *lazy = NULL;
	CLEANUP(layerfs_snapshot_closep) struct layerfs_snapshot *snapshot = NULL;
	CLEANUP(layerfs_snapshot_closep) struct layerfs_snapshot *base = NULL;
	const char *tag = call->operands[1], *onto = option_value(call, "onto");
	struct layerfs_compression compression;
	struct layerfs_id id;
	int ret = check_tag(tag, err);

	if (ret == 0)
		ret = parse_compression(option_value(call, "compress"), &compression, err);
	if (ret == 0)
		ret = open_fetching_store(call, &store, &lazy, err);
	if (ret == 0)
		ret = open_snapshot(store, call->operands[0], &snapshot, err);
	if (ret == 0 && onto)
		ret = open_snapshot(store, onto, &base, err);
	if (ret == 0)
		ret = flatten_snapshot(snapshot, base, compression, tag, &id, err);
	if (ret == 0)
		print_snapshot_id(call, &id);
	return ret;
}

static const struct command_option flatten_options[] = {
	{ .name = "onto",
	  .value = "BASE",
	  .help = "make one delta over the snapshot BASE",
	  .completes = COMPLETE_TAG },
	COMPRESS_OPTION,
	FETCH_TIMEOUT_OPTION,
	{ 0 },
};

const struct command flatten_command = {
	.name = "flatten",
	.group = GROUP_STORE,
	.summary = "merge a snapshot's layers into one",
	.usage = "SNAPSHOT TAG [OPTION]...",
	.description =
		"Stores the bytes of SNAPSHOT again, with one layer for each file, points TAG at "
		"the result and prints its ID.\n"
		"Reading costs the same at any depth, so flatten for other reasons: to let gc take "
		"a long chain, or to be rid of overwritten pages, which stay readable in lower "
		"layers. With --onto the result goes on sharing the disk and the RAM of BASE.",
	.example = "layerfs flatten generation-90 latest --onto base",
	.options = flatten_options,
	.min_operands = 2,
	.max_operands = 2,
	.completes = { COMPLETE_TAG, COMPLETE_TAG },
	.run = run_flatten,
};
