#include "cli/output.h"
#include "cli/store.h"
#include "cli/values.h"

static int run_flatten(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(opened_close) struct opened opened = { 0 };
	struct parsed_tagging tagging;
	struct layerfs_flatten_options options = { .onto = option_value(call, "onto"),
						   .tagging = &tagging.options };
	struct layerfs_id id;
	int ret = parse_tagging(call, call->operands[1], &tagging, err);

	if (ret == 0)
		ret = parse_compression(option_value(call, "compress"), &options.compression, err);
	if (ret == 0)
		ret = open_snapshot(call, call->operands[0], &opened, err);
	if (ret == 0)
		ret = layerfs_flatten(opened.snapshot, call->operands[1], &options, &id, err);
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
	TAGGING_OPTIONS,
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
