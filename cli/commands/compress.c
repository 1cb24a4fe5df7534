#include "cli/output.h"
#include "cli/store.h"
#include "cli/values.h"

static int run_compress(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(opened_close) struct opened opened = { 0 };
	struct layerfs_compression compression;
	struct layerfs_compress_report report;
	int ret = parse_compression(call->operands[1], &compression, err);

	if (ret == 0)
		ret = open_snapshot(call, call->operands[0], &opened, err);
	if (ret == 0)
		ret = layerfs_compress(opened.snapshot, compression, &report, err);
	if (ret != 0)
		return ret;
	interruptible_end();
	if (call->json)
		print_json(json_pack("{sI sI sI}", "layers", report.layers, "bytes_before",
				     report.bytes_before, "bytes_after", report.bytes_after));
	else if (!call->quiet)
		printf("stored %s anew: %s before, %s now\n", counted(report.layers, "layer").text,
		       size_text(report.bytes_before).text, size_text(report.bytes_after).text);
	return 0;
}

const struct command compress_command = {
	.name = "compress",
	.group = GROUP_STORE,
	.summary = "store a snapshot's layers with another compression",
	.usage = "SNAPSHOT zstd[:LEVEL]|none",
	.description = "Stores each layer of SNAPSHOT anew, for all snapshots that share it. No ID "
		       "changes, and running VMs are not disturbed.",
	.example = "layerfs compress base zstd:19",
	.options = (const struct command_option[]){ FETCH_TIMEOUT_OPTION, { 0 } },
	.min_operands = 2,
	.max_operands = 2,
	.completes = { COMPLETE_TAG, COMPLETE_COMPRESSION },
	.run = run_compress,
};
