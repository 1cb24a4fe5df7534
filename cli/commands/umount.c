#include <layerfs/mount.h>

#include "cli/command.h"

static int run_umount(const struct invocation *call, struct layerfs_error *err)
{
	return layerfs_unmount(call->operands[0],
			       option_given(call, "lazy") ? LAYERFS_UNMOUNT_LAZY : 0, err);
}

const struct command umount_command = {
	.name = "umount",
	.group = GROUP_SERVE,
	.summary = "end a mount that no VM uses",
	.usage = "[--lazy] MNT",
	.description = "Refuses while processes map or hold files of the mount, and names them. "
		       "Returns once the daemon has saved what it recorded and has ended.",
	.example = "layerfs umount /mnt/vms",
	.options =
		(const struct command_option[]){
			{ .name = "lazy",
			  .letter = 'l',
			  .help = "unmount now, and serve running VMs until they end" },
			{ 0 },
		},
	.min_operands = 1,
	.max_operands = 1,
	.completes = { COMPLETE_DIRECTORY },
	.run = run_umount,
};
