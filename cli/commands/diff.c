#include <inttypes.h>

#include <layerfs/inspect.h>

#include "cli/output.h"
#include "cli/store.h"

struct file_diff {
	const struct invocation *call;
	const char *file;
	uint64_t bytes, count;
	json_t *ranges;
};

static int print_range(void *context, uint64_t offset, uint64_t length)
{
	struct file_diff *diff = context;

	diff->bytes += length;
	diff->count++;
	if (diff->call->json)
		json_append(&diff->ranges,
			    json_pack("{sI sI}", "offset", offset, "length", length));
	else
		printf("%" PRIu64 " %" PRIu64 " %s\n", offset, length, printable(diff->file).text);
	return 0;
}

static bool has_file(const struct layerfs_snapshot *snapshot, const char *file)
{
	return layerfs_snapshot_file_size(snapshot, file, &(uint64_t){ 0 }, NULL) == 0;
}

static int diff_file(const struct invocation *call, struct layerfs_snapshot *a,
		     struct layerfs_snapshot *b, const char *file, json_t **files,
		     struct layerfs_error *err)
{
	const char *only_in = !has_file(b, file)   ? call->operands[0]
			      : !has_file(a, file) ? call->operands[1]
						   : NULL;
	struct file_diff diff = { call, file, .ranges = json_array() };
	int ret = layerfs_diff(a, b, file, print_range, &diff, err);

	json_append(files,
		    json_pack("{so so so sI}", "name", json_text(file), "only_in",
			      json_text(only_in), "ranges", diff.ranges, "bytes", diff.bytes));
	if (ret < 0 || call->json)
		return ret;
	if (only_in)
		print_note(call, "%s: only in %s", file, only_in);
	else if (diff.count > 0)
		print_note(call, "%s: %s in %s", file, size_text(diff.bytes).text,
			   counted(diff.count, "range").text);
	return 0;
}

static int run_diff(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(opened_close) struct opened a = { 0 };
	CLEANUP(layerfs_snapshot_closep) struct layerfs_snapshot *b = NULL;
	json_auto_t *files = json_array();
	int ret = open_snapshot(call, call->operands[0], &a, err)
			  ?: layerfs_snapshot_open(a.store, call->operands[1], &b, err);
	const char *file;

	interruptible_end();
	for (size_t i = 0; ret == 0 && (file = layerfs_snapshot_file_name(a.snapshot, i)); i++)
		ret = diff_file(call, a.snapshot, b, file, &files, err);
	for (size_t i = 0; ret == 0 && (file = layerfs_snapshot_file_name(b, i)); i++)
		if (!has_file(a.snapshot, file))
			ret = diff_file(call, a.snapshot, b, file, &files, err);
	if (ret == 0 && call->json)
		print_json(json_pack("{sO}", "files", files));
	return ret;
}

const struct command diff_command = {
	.name = "diff",
	.group = GROUP_INSPECT,
	.summary = "list the ranges in which two snapshots differ",
	.usage = "A B",
	.description =
		"Prints a line for each range of pages that differs between the snapshots A and B: "
		"its offset and its length in bytes, then the file's name. Bytes that only one of "
		"them has differ too. It compares hashes from the indexes and reads no page.\n"
		"The exit status is 0 whether or not they differ.",
	.example = "layerfs diff base warm",
	.options = (const struct command_option[]){ FETCH_TIMEOUT_OPTION, { 0 } },
	.min_operands = 2,
	.max_operands = 2,
	.completes = { COMPLETE_TAG, COMPLETE_TAG },
	.run = run_diff,
};
