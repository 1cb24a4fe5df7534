#include <layerfs/remote.h>

#include "cli/output.h"
#include "cli/remote.h"
#include "cli/store.h"
#include "cli/values.h"

struct outcome {
	bool dry_run, evicts;
	struct layerfs_gc_report deleted;
	struct layerfs_evict_report evicted;
};

static json_t *json_outcome(const struct outcome *outcome)
{
	const struct layerfs_gc_report *deleted = &outcome->deleted;
	const struct layerfs_evict_report *evicted = &outcome->evicted;
	json_t *json = json_pack("{sb sI sI sI sI}", "dry_run", outcome->dry_run, "snapshots",
				 deleted->snapshots, "layers", deleted->layers, "leftovers",
				 deleted->leftovers, "bytes", deleted->bytes);

	if (outcome->evicts)
		json_put(&json, "evicted",
			 json_pack("{sI sI sI}", "layers", evicted->layers, "bytes", evicted->bytes,
				   "bytes_left", evicted->bytes_left));
	return json;
}

static void print_text(const struct outcome *outcome)
{
	const struct layerfs_gc_report *deleted = &outcome->deleted;

	printf("%s %s, %s and %s: %s\n", outcome->dry_run ? "would delete" : "deleted",
	       counted(deleted->snapshots, "snapshot").text, counted(deleted->layers, "layer").text,
	       counted(deleted->leftovers, "leftover").text, size_text(deleted->bytes).text);
	if (outcome->evicts)
		printf("%s the fetched pages of %s: %s, leaving %s\n",
		       outcome->dry_run ? "would evict" : "evicted",
		       counted(outcome->evicted.layers, "layer").text,
		       size_text(outcome->evicted.bytes).text,
		       size_text(outcome->evicted.bytes_left).text);
}

static int run_gc(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = NULL;
	const char *keep = option_value(call, "keep-fetched");
	struct outcome outcome = { .dry_run = option_given(call, "dry-run"), .evicts = keep };
	const struct layerfs_gc_options options = { .flags = outcome.dry_run ? LAYERFS_GC_DRY_RUN
									     : 0 };
	uint64_t keep_bytes = 0;
	int ret = keep ? parse_size(keep, &keep_bytes, err) : 0;

	if (call->operand_count > 0 ? outcome.evicts : option_given(call, "grace"))
		return usage_error(err,
				   "--grace is for a remote, and --keep-fetched for the store");
	if (ret == 0)
		ret = call->operand_count > 0
			      ? collect_remote(call, outcome.dry_run, &outcome.deleted, err)
			      : open_store(call, &store, err);
	if (ret == 0 && store && layerfs_store_is_new(store))
		print_note(call, "there is no store at %s", layerfs_store_path(store));
	if (ret == 0 && store)
		ret = layerfs_gc(store, &options, &outcome.deleted, err);
	if (ret == 0 && outcome.evicts)
		ret = layerfs_evict(store, keep_bytes, &options, &outcome.evicted, err);
	if (ret < 0)
		return ret;
	interruptible_end();
	if (call->json)
		print_json(json_outcome(&outcome));
	else if (!call->quiet || outcome.dry_run)
		print_text(&outcome);
	return 0;
}

static const struct command_option gc_options[] = {
	{ .name = "dry-run", .letter = 'n', .help = "count, but delete nothing" },
	{ .name = "keep-fetched",
	  .value = "SIZE",
	  .help = "also evict lazily pulled pages that their remote still has, least recently used "
		  "first, down to SIZE (like 500M or 20G)" },
	{ .name = "grace",
	  .value = "DURATION",
	  .help = "on a remote, keep what was written less than so long ago (24h)" },
	REMOTE_OPTIONS,
	{ 0 },
};

const struct command gc_command = {
	.name = "gc",
	.group = GROUP_STORE,
	.summary = "delete what no tag and no running VM needs",
	.usage = "[OPTION]...\n[--grace DURATION] REMOTE",
	.description =
		"Deletes the snapshots and layers that no tag reaches, and the leftovers of "
		"interrupted commands. It spares whatever is open, mapped or being built on, and "
		"is safe beside any other command.\n"
		"It deletes nothing if it cannot read a tag, or the manifest of a snapshot that "
		"it must keep.\n"
		"On a remote it deletes what 'layerfs rm' has retired, and what no snapshot needs. "
		"It is safe beside pushes. " REMOTE_OPERAND_DESCRIPTION,
	.example = "layerfs gc --dry-run\nlayerfs gc --keep-fetched 20G",
	.options = gc_options,
	.max_operands = 1,
	.missing_store = MISSING_STORE_IS_EMPTY,
	.run = run_gc,
};
