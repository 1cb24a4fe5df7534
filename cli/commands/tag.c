#include "cli/store.h"
#include "cli/values.h"

static int run_tag(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(opened_close) struct opened opened = { 0 };
	const char *tag = call->operands[1];
	struct parsed_tagging tagging;
	int ret = parse_tagging(call, tag, &tagging, err)
			  ?: open_snapshot(call, call->operands[0], &opened, err);

	return ret < 0 ? ret : layerfs_tag_set_with(opened.snapshot, tag, &tagging.options, err);
}

const struct command tag_command = {
	.name = "tag",
	.group = GROUP_STORE,
	.summary = "give a snapshot a name, or move a name",
	.usage = "SNAPSHOT TAG [OPTION]...",
	.description = "Points TAG at SNAPSHOT, atomically. A mount shows the change at once, and "
		       "files that are open stay as they were.\n"
		       "A tag has letters, digits, dots, underscores and dashes. It starts with "
		       "neither a dot nor a dash, and is not 64 hex digits. Its labels are its "
		       "own: to add one, give the tag as SNAPSHOT too.",
	.example = "layerfs tag warm production --if-tag none --label team=web",
	.options = (const struct command_option[]){ TAGGING_OPTIONS, { 0 } },
	.min_operands = 2,
	.max_operands = 2,
	.completes = { COMPLETE_TAG, COMPLETE_TAG },
	.run = run_tag,
};
