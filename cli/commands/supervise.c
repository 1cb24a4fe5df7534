#include <string.h>

#include <layerfs/mount.h>

#include "cli/command.h"
#include "support/text.h"

static int run_supervise(const struct invocation *call, struct layerfs_error *err)
{
	const char *text = call->operands[0];
	uint64_t fd;

	if (!decimal_parse(text, strlen(text), &fd) || fd > INT_MAX)
		return usage_error(err, "'%s' is not a descriptor", text);
	return layerfs_mount_resume((int)fd, option_given(call, "check"), err);
}

/* Running daemons of earlier releases call this, so its form must never change. */
const struct command supervise_command = {
	.name = "supervise",
	.group = GROUP_HIDDEN,
	.summary = "take over a running mount",
	.usage = "[--check] FD MNT",
	.description = "A mount's daemon runs this on SIGHUP. FD holds its state; MNT is for ps.",
	.example = "kill -HUP \"$(sed -n 's/^supervisor_pid //p' /mnt/vms/status)\"",
	.options =
		(const struct command_option[]){
			{ .name = "check", .help = "only find out whether this program could" },
			{ 0 },
		},
	.min_operands = 2,
	.max_operands = 2,
	.run = run_supervise,
};
