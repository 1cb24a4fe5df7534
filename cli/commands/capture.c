#include <layerfs/clone.h>

#include "cli/output.h"
#include "cli/store.h"
#include "cli/values.h"
#include "cli/vmm.h"

static int capture_clone(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = NULL;
	struct parsed_tagging tagging;
	struct layerfs_clone_capture_options options = { .tagging = &tagging.options };
	struct invocation on_existing = *call;
	struct command command = *call->command;
	const char *tag = call->operands[0];
	struct layerfs_id id;
	int ret;

	for (const struct command_option *option = command.options; option->name; option++)
		if (option_given(call, option->name) && strcmp(option->name, "clone") != 0 &&
		    strcmp(option->name, "compress") != 0 && strcmp(option->name, "timeout") != 0 &&
		    strcmp(option->name, "label") != 0 && strcmp(option->name, "if-tag") != 0)
			return usage_error(err, "--%s does not go with --clone", option->name);
	command.missing_store = MISSING_STORE_FAILS;
	on_existing.command = &command;
	ret = parse_tagging(call, tag, &tagging, err)
		      ?: parse_compression(option_value(call, "compress"), &options.compression,
					   err);
	if (ret == 0)
		ret = open_fetching_store(&on_existing, &store, err);
	if (ret == 0)
		ret = layerfs_clone_capture(store, option_value(call, "clone"), tag, &options, &id,
					    err);
	if (ret == 0)
		print_snapshot_id(call, &id);
	return ret;
}

static int capture_vmm(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(added_files_free) added_files added = { 0 };
	CLEANUP(opened_vmm_close) struct opened_vmm opened = { 0 };
	const char *tag = call->operands[0];
	struct parsed_tagging tagging;
	struct layerfs_vmm_capture_options options = {
		.tagging = &tagging.options,
		.parent = option_value(call, "parent"),
		.flags = (option_given(call, "resize") ? LAYERFS_VMM_CAPTURE_RESIZE : 0U) |
			 (option_given(call, "no-disks") ? LAYERFS_VMM_CAPTURE_NO_DISKS : 0U),
	};
	struct layerfs_vmm_capture_report report;
	int ret = parse_tagging(call, tag, &tagging, err);

	if (ret == 0)
		ret = parse_compression(option_value(call, "compress"), &options.compression, err);
	if (ret == 0)
		ret = parse_added_files(call, &added, err);
	if (ret == 0)
		ret = open_vmm(call, &opened, err) ?: open_vmm_store(call, &opened, err);
	options.files = added.items;
	options.file_count = added.count;
	if (ret == 0)
		ret = layerfs_vmm_capture(opened.vmm, opened.store, tag, &options, &report, err);
	if (ret != 0)
		return ret;
	if (report.paused_ns > 0 && !option_given(call, "pid"))
		print_note(call, "the guest was paused for %.1f ms",
			   (double)report.paused_ns / 1e6);
	print_snapshot_id(call, &report.id);
	return 0;
}

static int run(const struct invocation *call, struct layerfs_error *err)
{
	return option_given(call, "clone") ? capture_clone(call, err) : capture_vmm(call, err);
}

static const struct command_option options[] = {
	PID_OPTION,
	QMP_OPTION,
	FIRECRACKER_OPTION,
	{ .name = "clone", .value = "NAME", .help = "the disks alone, of a clone that no VM uses" },
	{ .name = "parent",
	  .value = "SNAPSHOT",
	  .help = "build on this, not on the VM's last capture",
	  .completes = COMPLETE_TAG },
	NO_DISKS_OPTION,
	REGION_OPTION,
	ADD_OPTION,
	{ .name = "resize",
	  .help = "let --add take a pipe that is empty or shorter than the parent's file" },
	COMPRESS_OPTION,
	TAGGING_OPTIONS,
	FETCH_TIMEOUT_OPTION,
	{ 0 },
};

const struct command capture_command = {
	.name = "capture",
	.group = GROUP_SERVE,
	.summary = "snapshot a VMM's guest, storing only what it has changed",
	.usage = "--qmp SOCKET TAG\n--firecracker SOCKET TAG\n--pid PID TAG\n--clone NAME TAG",
	.description =
		"Reads the pages that a guest has changed since its restore, and stores those "
		"that differ as a delta on its last capture, or else on the snapshot that it "
		"was restored from. The result "
		"goes to the store behind that snapshot's mount. It takes the right to trace the "
		"VMM's process.\n"
		"With --qmp or --firecracker it pauses the guest, saves the devices as the file "
		"'state', copies "
		"the pages, and lets the guest run on while they are stored. A freshly booted "
		"guest becomes a new base. The guest is left running or paused, as it was found. "
		"Each writable disk is stored as 'disks/ID': what was written to a clone's, and "
		"all of "
		"any other.\n"
		"With --pid it takes the memory of any process that maps a snapshot's file "
		"privately, and stops its threads for the copy. To store the VMM's own state with "
		"--add, pause the guest first. If the process maps several snapshots, or it is not "
		"certain where the file lies, the error says which --region to give.",
	.example = "layerfs capture --qmp /run/vm/qmp.sock warm\n"
		   "layerfs capture --pid \"$(cat vmm.pid)\" step-2 --add state=vmm.state",
	.options = options,
	.min_operands = 1,
	.max_operands = 1,
	.completes = { COMPLETE_TAG },
	.missing_store = MISSING_STORE_IS_CREATED,
	.run = run,
};
