#include "cli/store.h"
#include "cli/values.h"

static int run_tag(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(opened_close) struct opened opened = { 0 };
	const char *tag = call->operands[1];
	int ret = check_tag(tag, err) ?: open_snapshot(call, call->operands[0], &opened, err);

	return ret < 0 ? ret : layerfs_tag_set(opened.snapshot, tag, err);
}

const struct command tag_command = {
	.name = "tag",
	.group = GROUP_STORE,
	.summary = "give a snapshot a name, or move a name",
	.usage = "SNAPSHOT TAG",
	.description = "Points TAG at SNAPSHOT, atomically. A mount shows the change at once, and "
		       "files that are open stay as they were.\n"
		       "A tag has letters, digits, dots, underscores and dashes. It starts with "
		       "neither a dot nor a dash, and is not 64 hex digits.",
	.example = "layerfs tag warm production",
	.min_operands = 2,
	.max_operands = 2,
	.completes = { COMPLETE_TAG, COMPLETE_TAG },
	.run = run_tag,
};
