#include "cli/vmm.h"
#include "support/cleanup.h"

static int run(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(opened_vmm_close) struct opened_vmm opened = { 0 };

	return open_vmm(call, &opened, err) ?: layerfs_vmm_share(opened.vmm, err);
}

const struct command share_command = {
	.name = "share",
	.group = GROUP_SERVE,
	.summary = "let a running VM share its base with other snapshots' VMs",
	.usage = "--pid PID\n--qmp SOCKET\n--firecracker SOCKET",
	.description =
		"Maps the layers of a VMM's snapshot in place of its flat file, and gives back the "
		"private pages that equal the snapshot's. The guest runs on, but for stops of a "
		"few "
		"milliseconds. Doing it twice is harmless.\n"
		"It takes the right to trace the VMM, and CAP_SYS_ADMIN if that has a seccomp "
		"filter.",
	.example = "layerfs share --firecracker /run/vm/api.sock",
	.options =
		(const struct command_option[]){
			PID_OPTION, QMP_OPTION, FIRECRACKER_OPTION, { 0 } },
	.run = run,
};
