#include <layerfs/vmm.h>

#include "cli/output.h"
#include "cli/preload.h"
#include "support/cleanup.h"

static int run_program(const struct invocation *call, struct layerfs_error *err)
{
	const char *name = call->operands[0];
	CLEANUP(freep) char **arguments = NULL;
	struct layerfs_error obstacle;
	int ret = layerfs_qemu_boot_arguments(call->operands, &arguments, err);

	if (ret < 0)
		return ret;
	if (preload_for(name, &obstacle) < 0) {
		error_prepend(&obstacle, "cannot help %s to share RAM across snapshots", name);
		print_warning(NULL, obstacle.message);
	}
	execvp(name, arguments);
	return error_errno(err, "cannot run %s", name);
}

const struct command run_command = {
	.name = "run",
	.group = GROUP_SERVE,
	.summary = "run a VMM so that it shares RAM across snapshots",
	.usage = "-- COMMAND [ARGUMENT]...",
	.description =
		"Becomes COMMAND, with a small library preloaded. That library builds each "
		"private mapping of a snapshot's file from the files of its layers, so that VMs "
		"on different snapshots share the layers that they have in common. Without it, "
		"only clones of one snapshot share. Every other mapping is left alone.\n"
		"The program sees the same bytes either way. Nothing can be preloaded into one "
		"that is statically linked or setuid; run then says so, and runs it as it is.\n"
		"A QEMU that boots a pc or q35 machine also gets -device vmgenid, by which the "
		"guest's "
		"clones learn that they are clones.",
	.example = "layerfs run -- qemu-system-x86_64 -M microvm,memory-backend=ram -m 512M \\\n"
		   "  -object memory-backend-file,id=ram,size=512M,share=off,mem-path=$RAM",
	.min_operands = 1,
	.max_operands = ANY_NUMBER,
	.completes = { COMPLETE_PROGRAM },
	.runs_program = true,
	.run = run_program,
};
