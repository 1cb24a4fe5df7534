#include "vmm-glue/capture/capture.h"

#include "cli/output.h"
#include "cli/store.h"
#include "cli/values.h"

/* Blanks around it are how ps prints one. */
static bool parse_pid(const char *text, pid_t *pid)
{
	char *rest;
	const long number = strtol(text, &rest, 10);

	*pid = (pid_t)number;
	return number > 0 && number == *pid && rest[strspn(rest, " \t\r\n")] == '\0';
}

/* Takes a decimal or 0x number of whole pages off @text, and the @end that must follow it. */
static bool take_pages(const char **text, char end, uint64_t *pages)
{
	char *rest;
	const uint64_t bytes = strtoull(*text, &rest, strncmp(*text, "0x", 2) == 0 ? 16 : 10);

	if (**text < '0' || **text > '9' || *rest != end || bytes % PAGE_BYTES != 0 ||
	    bytes > INT64_MAX)
		return false;
	*pages = bytes / PAGE_BYTES;
	*text = rest + 1;
	return true;
}

static int parse_regions(const struct invocation *call, region_list *regions,
			 struct layerfs_error *err)
{
	const char *text;

	for (size_t i = 0; (text = option_value_at(call, "region", i)); i++) {
		const char *rest = text;
		struct region region;

		if (!take_pages(&rest, ':', &region.address) ||
		    !take_pages(&rest, ':', &region.page) ||
		    !take_pages(&rest, '\0', &region.count) || region.count == 0)
			return usage_error(err,
					   "--region takes ADDRESS:OFFSET:LENGTH, in multiples of "
					   "%zu, not '%s'",
					   PAGE_BYTES, text);
		region.address *= PAGE_BYTES;
		if (array_push(regions, region) < 0)
			return error_no_memory(err);
	}
	return 0;
}

/* What a capture holds open, in the order in which it lets go. */
struct held {
	struct layerfs_snapshot *snapshot;
	struct guest_ram ram;
	struct layerfs_store *store;
};

static void held_release(struct held *held)
{
	layerfs_snapshot_close(held->snapshot);
	guest_ram_free(&held->ram);
	layerfs_store_close(held->store);
}

/* Unless --store says otherwise, a snapshot goes where its parent is served from. */
static int choose_store(const struct invocation *call, const struct guest_ram *ram,
			const char *usual, const char **path, struct layerfs_error *err)
{
	*path = call->store;
	if (call->store || ram->ranges.count == 0)
		return 0;
	if (!ram->mount)
		return error_set(err, -ENOENT,
				 "process %d maps %s from no layerfs mount that is known here; "
				 "name its store with --store",
				 ram->pid, ram->ranges.items[0].path);
	*path = ram->mount->store;
	if (environment("LAYERFS_STORE") && (!usual || strcmp(usual, *path) != 0))
		print_note(call, "capturing into %s, which the guest was restored from", *path);
	return 0;
}

static int open_ram(const struct invocation *call, struct held *held, struct capture *capture,
		    struct layerfs_error *err)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *usual = NULL;
	struct guest_ram *ram = &held->ram;
	struct invocation chosen = *call;
	struct command command = *call->command;
	const char *usual_path =
		store_open(call->store, false, &usual, NULL) == 0 ? usual->path : NULL;
	int ret = guest_ram_find(ram, usual_path, err);

	if (ret == 0)
		ret = choose_store(call, ram, usual_path, &chosen.store, err);
	if (ret < 0)
		return ret;
	/* A store that is not there has no parent. */
	if (ram->ranges.count > 0)
		command.missing_store = MISSING_STORE_FAILS;
	chosen.command = &command;
	/* A mount that can be asked fetches what a lazy parent lacks, with its own credentials. */
	ret = ram->mount && ram->mount->path ? open_store(&chosen, &held->store, err)
					     : open_fetching_store(&chosen, &held->store, err);
	capture->store = held->store;
	capture->ram = ram;
	return ret < 0 ? ret : guest_ram_open(ram, held->store, err);
}

static int from_process(const struct invocation *call, struct capture capture,
			struct layerfs_error *err)
{
	const char *text = option_value(call, "pid");
	CLEANUP(held_release) struct held held = { 0 };
	int ret;

	if (!parse_pid(text, &held.ram.pid))
		return usage_error(err, "--pid takes the number of one process, not '%s'", text);
	ret = parse_regions(call, &held.ram.given, err);
	if (ret == 0)
		ret = open_ram(call, &held, &capture, err);
	if (ret == 0)
		ret = capture_process(&capture, &held.snapshot, err);
	if (ret == 0)
		print_snapshot_id(call, layerfs_snapshot_id(held.snapshot));
	return ret;
}

static int from_qemu(const struct invocation *call, struct capture capture,
		     struct layerfs_error *err)
{
	CLEANUP(qmp_closep) struct qmp *qmp = NULL;
	CLEANUP(held_release) struct held held = { 0 };
	struct qemu_machine machine;
	uint64_t paused_ns = 0;
	int ret = qmp_connect(option_value(call, "qmp"), &qmp, err);

	if (ret == 0)
		ret = qemu_machine_inspect(qmp, &machine, err);
	if (ret < 0)
		return ret;
	held.ram = (struct guest_ram){ .pid = qmp->pid,
				       .reported_address = machine.memory.address,
				       .reported_length = machine.memory.length };
	ret = open_ram(call, &held, &capture, err);
	if (ret == 0)
		ret = capture_qemu(&capture, qmp, &machine, &paused_ns, &held.snapshot, err);
	if (ret < 0)
		return ret;
	if (paused_ns > 0)
		print_note(call, "the guest was paused for %.1f ms", (double)paused_ns / 1e6);
	print_snapshot_id(call, layerfs_snapshot_id(held.snapshot));
	return 0;
}

static int run(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(added_files_free) added_files added = { 0 };
	struct capture capture = { .tag = call->operands[0] };
	const bool by_qmp = option_given(call, "qmp");
	int ret;

	if (by_qmp == option_given(call, "pid"))
		return usage_error(err, "give either --pid PID or --qmp SOCKET");
	if (by_qmp && option_given(call, "region"))
		return usage_error(err, "--region goes with --pid; QEMU tells where its RAM is");
	ret = check_tag(capture.tag, err);
	if (ret == 0)
		ret = parse_compression(option_value(call, "compress"), &capture.compression, err);
	if (ret == 0)
		ret = parse_added_files(call, &added, err);
	if (ret < 0)
		return ret;
	capture.added = added.items;
	capture.added_count = added.count;
	capture.resize = option_given(call, "resize");
	return by_qmp ? from_qemu(call, capture, err) : from_process(call, capture, err);
}

static const struct command_option options[] = {
	{ .name = "pid",
	  .value = "PID",
	  .help = "a VMM that was restored from a mount",
	  .completes = COMPLETE_PID },
	{ .name = "qmp",
	  .value = "SOCKET",
	  .help = "a free QMP socket of a running or paused QEMU",
	  .completes = COMPLETE_FILE },
	{ .name = "region",
	  .value = "WHERE",
	  .help = "with --pid: where the file is mapped, as ADDRESS:OFFSET:LENGTH; may be repeated",
	  .repeats = true },
	ADD_OPTION,
	{ .name = "resize",
	  .help = "let --add take a pipe that is empty or shorter than the parent's file" },
	COMPRESS_OPTION,
	FETCH_TIMEOUT_OPTION,
	{ 0 },
};

const struct command capture_command = {
	.name = "capture",
	.group = GROUP_SERVE,
	.summary = "snapshot a VMM's guest, storing only what it has changed",
	.usage = "--qmp SOCKET TAG\n--pid PID TAG",
	.description =
		"Reads the pages that a guest has changed since its restore, and stores those "
		"that differ as a delta on the snapshot that it was restored from. The result "
		"goes to the store behind that snapshot's mount. It takes the right to trace the "
		"VMM's process.\n"
		"With --qmp it stops QEMU's guest, saves the devices as the file 'state', copies "
		"the pages, and lets the guest run on while they are stored. A freshly booted "
		"guest becomes a new base. The guest is left running or paused, as it was found. "
		"Disks are not captured.\n"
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
