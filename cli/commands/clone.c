#include <layerfs/clone.h>

#include "cli/output.h"
#include "cli/store.h"

static int run_clone(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(opened_close) struct opened opened = { 0 };
	const struct layerfs_clone_options options = { .mount = option_value(call, "mount") };
	const char *name = call->operands[call->operand_count - 1];

	if (call->operand_count == 1 && !options.mount)
		return usage_error(err, "give a SNAPSHOT, and a NAME for its clone");
	if (call->operand_count == 1)
		return open_store(call, &opened.store, err)
			       ?: layerfs_clone_show_in(opened.store, name, options.mount, err);
	if (layerfs_tag_check(name, err) < 0)
		return error_context(err, BAD_USAGE, "a clone's name is spelled like a tag");
	return open_snapshot(call, call->operands[0], &opened, err)
		       ?: layerfs_clone_create(opened.snapshot, name, &options, err);
}

static const struct command_option options[] = {
	{ .name = "mount",
	  .value = "MNT",
	  .help = "show it in this mount, which has --only, and in no other such",
	  .completes = COMPLETE_DIRECTORY },
	{ 0 },
};

const struct command clone_command = {
	.name = "clone",
	.group = GROUP_SERVE,
	.summary = "make a writable view of a snapshot's disks",
	.usage = "SNAPSHOT NAME\n--mount MNT [SNAPSHOT] NAME",
	.description =
		"Makes MNT/clones/NAME, which shows the files of SNAPSHOT. Those under disks/ can "
		"be "
		"written, and keep their length. The writes stay in the store until 'layerfs "
		"capture' makes them a snapshot or 'layerfs rm --clone' deletes them. 'layerfs ls "
		"--clones' lists the clones.\n"
		"A mount with --only shows just the clones that --mount has given it since it "
		"started. Without SNAPSHOT, that gives it an existing clone.",
	.example = "layerfs clone warm job-1 && ls /mnt/vms/clones/job-1/disks",
	.options = options,
	.min_operands = 1,
	.max_operands = 2,
	.completes = { COMPLETE_TAG },
	.run = run_clone,
};
