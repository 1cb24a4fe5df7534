#include "cli/output.h"
#include "cli/values.h"
#include "cli/vmm.h"
#include "support/cleanup.h"

static int run(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(opened_vmm_close) struct opened_vmm opened = { 0 };
	struct parsed_tagging tagging;
	struct layerfs_vmm_capture_options options = {
		.tagging = &tagging.options,
		.flags = option_given(call, "no-disks") ? LAYERFS_VMM_CAPTURE_NO_DISKS : 0,
	};
	struct layerfs_vmm_capture_report report;
	const char *tag = call->operands[0];
	int ret = parse_tagging(call, tag, &tagging, err);

	if (ret == 0)
		ret = parse_compression(option_value(call, "compress"), &options.compression, err);
	if (ret == 0)
		ret = open_vmm(call, &opened, err) ?: open_vmm_store(call, &opened, err);
	if (ret == 0)
		ret = layerfs_vmm_park(opened.vmm, opened.store, tag, &options, &report, err);
	if (ret == 0)
		print_snapshot_id(call, &report.id);
	return ret;
}

const struct command park_command = {
	.name = "park",
	.group = GROUP_SERVE,
	.summary = "capture a VMM's guest, and give its RAM back",
	.usage = "--qmp SOCKET TAG\n--firecracker SOCKET TAG\n--pid PID TAG",
	.description =
		"Captures the guest, maps the new snapshot in place of its memory, and frees its "
		"pages. They are read from the mount again when the guest needs them.\n"
		"--qmp and --firecracker leave the guest paused, for the VMM's own command to "
		"resume. "
		"--pid leaves the process running. It takes the same rights as 'layerfs share'.",
	.example = "layerfs park --qmp /run/vm/qmp.sock idle",
	.options = (const struct command_option[]){ PID_OPTION,
						    QMP_OPTION,
						    FIRECRACKER_OPTION,
						    NO_DISKS_OPTION,
						    REGION_OPTION,
						    COMPRESS_OPTION,
						    TAGGING_OPTIONS,
						    { 0 } },
	.min_operands = 1,
	.max_operands = 1,
	.completes = { COMPLETE_TAG },
	.run = run,
};
