#include <inttypes.h>

#include "cli/output.h"
#include "cli/store.h"
#include "layers/read/diff.h"

struct file_diff {
	const struct invocation *call;
	const char *file;
	uint64_t common;     /* bytes that both files have */
	uint64_t start, end; /* the range that is not printed yet, since it may grow */
	uint64_t bytes, ranges;
	json_t *json_ranges;
};

static void print_range(struct file_diff *diff)
{
	uint64_t length = diff->end - diff->start;

	if (length == 0)
		return;
	diff->bytes += length;
	diff->ranges++;
	if (!diff->call->json) {
		printf("%" PRIu64 " %" PRIu64 " %s\n", diff->start, length,
		       printable(diff->file).text);
		return;
	}
	json_append(&diff->json_ranges,
		    json_pack("{sI sI}", "offset", diff->start, "length", length));
}

static void add_range(struct file_diff *diff, uint64_t start, uint64_t end)
{
	if (start != diff->end) {
		print_range(diff);
		diff->start = start;
	}
	diff->end = end;
}

static int add_pages(void *context, uint64_t page, uint64_t count)
{
	struct file_diff *diff = context;

	add_range(diff, MIN(page * PAGE_BYTES, diff->common),
		  MIN((page + count) * PAGE_BYTES, diff->common));
	return 0;
}

/* A stack is NULL if its snapshot lacks the file. */
static int print_ranges(struct file_diff *diff, const struct stack *const stacks[2],
			struct layerfs_error *err)
{
	uint64_t a = stacks[0] ? stacks[0]->length : 0, b = stacks[1] ? stacks[1]->length : 0;
	int ret = 0;

	diff->common = MIN(a, b);
	if (stacks[0] && stacks[1])
		ret = stack_diff(stacks[0], stacks[1], add_pages, diff, BLOB_WAIT, err);
	if (ret < 0)
		return ret;
	add_range(diff, diff->common, MAX(a, b));
	print_range(diff);
	return 0;
}

static bool has_file(const struct layerfs_snapshot *snapshot, const char *file)
{
	const struct manifest_entry *entry = manifest_find(snapshot_manifest(snapshot), file);

	return entry && !entry->is_directory;
}

static int diff_file(const struct invocation *call, struct layerfs_snapshot *const snapshots[2],
		     const char *file, json_t **files, struct layerfs_error *err)
{
	struct file_diff diff = { .call = call, .file = file };
	const struct stack *stacks[2] = { NULL, NULL };
	json_auto_t *ranges = json_array();
	const char *only_in;
	int ret = 0;

	for (size_t i = 0; ret == 0 && i < 2; i++)
		if (has_file(snapshots[i], file))
			ret = snapshot_stack(snapshots[i], file, &stacks[i], err);
	if (ret < 0)
		return ret;
	only_in = stacks[0] && stacks[1] ? NULL : call->operands[stacks[0] ? 0 : 1];

	diff.json_ranges = ranges;
	ret = print_ranges(&diff, stacks, err);
	ranges = diff.json_ranges;
	if (ret < 0)
		return ret;
	if (call->json) {
		json_append(files,
			    json_pack("{so so sO sI}", "name", json_text(file), "only_in",
				      json_text(only_in), "ranges", ranges, "bytes", diff.bytes));
	} else if (only_in) {
		print_note(call, "%s: only in %s", file, only_in);
	} else if (diff.ranges > 0) {
		print_note(call, "%s: %s in %s", file, size_text(diff.bytes).text,
			   counted(diff.ranges, "range").text);
	}
	return 0;
}

static int diff_snapshots(const struct invocation *call,
			  struct layerfs_snapshot *const snapshots[2], json_t **files,
			  struct layerfs_error *err)
{
	int ret = 0;

	for (size_t side = 0; side < 2; side++) {
		const struct manifest *manifest = snapshot_manifest(snapshots[side]);

		for (size_t i = 0; ret == 0 && i < manifest->entry_count; i++) {
			const struct manifest_entry *entry = &manifest->entries[i];

			if (!entry->is_directory &&
			    (side == 0 || !has_file(snapshots[0], entry->path)))
				ret = diff_file(call, snapshots, entry->path, files, err);
		}
	}
	return ret;
}

static int run_diff(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = NULL;
	CLEANUP(lazy_detachp) struct lazy *lazy = NULL;
	CLEANUP(layerfs_snapshot_closep) struct layerfs_snapshot *a = NULL;
	CLEANUP(layerfs_snapshot_closep) struct layerfs_snapshot *b = NULL;
	json_auto_t *files = json_array();
	int ret = open_fetching_store(call, &store, &lazy, err);

	if (ret == 0)
		ret = open_snapshot(store, call->operands[0], &a, err);
	if (ret == 0)
		ret = open_snapshot(store, call->operands[1], &b, err);
	if (ret < 0)
		return ret;

	work_end();
	ret = diff_snapshots(call, (struct layerfs_snapshot *[]){ a, b }, &files, err);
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
