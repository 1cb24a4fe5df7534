#include <layerfs/inspect.h>

#include "cli/output.h"
#include "cli/store.h"
#include "cli/values.h"

static void print_text(const struct layerfs_measure_report *report)
{
	printf("%s: %s on disk, %s alone", counted(report->snapshots, "snapshot").text,
	       size_text(report->bytes).text, size_text(report->own_bytes).text);
	if (report->held_bytes > 0)
		printf(", and %s more once they are not in use",
		       size_text(report->held_bytes).text);
	putchar('\n');
}

static int run_du(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = NULL;
	struct layerfs_selector selector;
	const struct layerfs_measure_options options = {
		.snapshots = (const char *const *)call->operands, .selector = &selector
	};
	struct layerfs_measure_report report;
	int ret = parse_selector(call, &selector, err) ?: open_store(call, &store, err);

	if (ret == 0)
		ret = layerfs_measure(store, &options, &report, err);
	if (ret != 0)
		return ret;
	interruptible_end();
	if (call->json)
		print_json(json_pack("{sI sI sI sI}", "snapshots", report.snapshots, "bytes",
				     report.bytes, "own_bytes", report.own_bytes, "held_bytes",
				     report.held_bytes));
	else
		print_text(&report);
	return 0;
}

const struct command du_command = {
	.name = "du",
	.group = GROUP_INSPECT,
	.summary = "say what a set of snapshots holds, and what it alone does",
	.usage = "[SNAPSHOT]... [OPTION]...",
	.description =
		"Adds up the disk space that the set reaches, counting each layer once, and the "
		"part of it that 'layerfs rm' of the whole set and 'layerfs gc' would free now. "
		"What a running VM or a clone keeps from gc is counted apart.\n"
		"The set is each SNAPSHOT and all that the options select, or else the whole "
		"store. A tag stands for itself, and an ID for all its tags.",
	.example = "layerfs du --label tenant=acme",
	.options = (const struct command_option[]){ SELECTOR_OPTIONS, { 0 } },
	.max_operands = ANY_NUMBER,
	.completes = { COMPLETE_TAG },
	.missing_store = MISSING_STORE_IS_EMPTY,
	.run = run_du,
};
