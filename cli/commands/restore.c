#include "cli/store.h"
#include "cli/vmm.h"

static int run(const struct invocation *call, struct layerfs_error *err)
{
	const struct layerfs_vmm_options firecracker = {
		.kind = LAYERFS_VMM_FIRECRACKER, .socket = option_value(call, "firecracker")
	};
	const struct layerfs_vmm_restore_options options = {
		.mount = option_value(call, "mount"),
		.flags = option_given(call, "paused") ? LAYERFS_VMM_RESTORE_PAUSED : 0,
	};
	CLEANUP(opened_close) struct opened opened = { 0 };
	struct layerfs_vmm *vmm = NULL;
	int ret;

	if (!firecracker.socket)
		return usage_error(err, "give --firecracker SOCKET");
	ret = open_store(call, &opened.store, err);
	if (ret == 0)
		ret = layerfs_snapshot_open(opened.store, call->operands[0], &opened.snapshot, err);
	if (ret == 0)
		ret = layerfs_vmm_open(&firecracker, &vmm, err);
	if (ret == 0)
		ret = layerfs_vmm_restore(vmm, opened.snapshot, &options, err);
	layerfs_vmm_close(vmm);
	return ret;
}

static const struct command_option options[] = {
	FIRECRACKER_OPTION,
	{ .name = "mount",
	  .value = "MNT",
	  .help = "the mount to restore from, if the store has several",
	  .completes = COMPLETE_DIRECTORY },
	{ .name = "paused", .help = "leave the guest paused" },
	{ 0 },
};

const struct command restore_command = {
	.name = "restore",
	.group = GROUP_SERVE,
	.summary = "run a snapshot's guest",
	.usage = "SNAPSHOT --firecracker SOCKET",
	.description =
		"Loads the snapshot's 'memory' and 'state' from the store's mount into a "
		"Firecracker that has no guest yet, and resumes it. A jail gets that one snapshot "
		"bound into it; for another user to read it, the mount needs -o allow_other.",
	.example = "firecracker --api-sock vm.sock &\n"
		   "layerfs restore warm --firecracker vm.sock",
	.options = options,
	.min_operands = 1,
	.max_operands = 1,
	.completes = { COMPLETE_TAG },
	.run = run,
};
