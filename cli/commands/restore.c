#include <sys/wait.h>

#include "cli/output.h"
#include "cli/preload.h"
#include "cli/store.h"
#include "cli/vmm.h"

DEFINE_CLEANUP(struct layerfs_qemu_restore *, layerfs_qemu_restore_free)

static int into_firecracker(const char *socket, struct layerfs_snapshot *snapshot,
			    const struct layerfs_vmm_restore_options *options,
			    struct layerfs_error *err)
{
	const struct layerfs_vmm_options api = { .kind = LAYERFS_VMM_FIRECRACKER,
						 .socket = socket };
	struct layerfs_vmm *vmm = NULL;
	int ret = layerfs_vmm_open(&api, &vmm, err)
			  ?: layerfs_vmm_restore(vmm, snapshot, options, err);

	layerfs_vmm_close(vmm);
	return ret;
}

/* With -daemonize the command ends when the guest runs, so the loading stays in this process. */
static int start_daemon(struct layerfs_qemu_restore *restore, struct layerfs_error *err)
{
	const pid_t qemu = fork();
	int ret;

	if (qemu == 0) {
		layerfs_qemu_restore_exec(restore, err);
		print_error(err->message);
		_exit(1);
	}
	if (qemu < 0)
		return error_errno(err, "cannot start a process");
	ret = layerfs_qemu_restore_load(restore, err);
	waitpid(qemu, NULL, 0);
	return ret;
}

/* The loader is an orphan, since QEMU would not wait for it. */
static int become_qemu(struct layerfs_qemu_restore *restore, bool json, struct layerfs_error *err)
{
	const pid_t child = fork();

	if (child == 0) {
		int ret;

		if (fork() != 0)
			_exit(0);
		ret = layerfs_qemu_restore_load(restore, err);
		if (ret < 0 && ret != -ECHILD)
			print_error(err->message);
		if (ret < 0 && json) {
			print_json_end(ret, err->message);
			flush_results(NULL);
		}
		layerfs_qemu_restore_free(restore);
		_exit(0);
	}
	if (child < 0)
		return error_errno(err, "cannot start a process");
	waitpid(child, NULL, 0);
	return layerfs_qemu_restore_exec(restore, err);
}

static int into_qemu(const struct invocation *call, struct layerfs_snapshot *snapshot,
		     const struct layerfs_vmm_restore_options *options, struct layerfs_error *err)
{
	CLEANUP(layerfs_qemu_restore_freep) struct layerfs_qemu_restore *restore = NULL;
	char *const *argv = call->operands + 1;
	int ret = preload_for(argv[0], err);

	if (ret < 0)
		return error_context(err, ret, "cannot give %s the snapshot's memory", argv[0]);
	ret = layerfs_qemu_restore_prepare(snapshot, argv, options, &restore, err);
	if (ret < 0)
		return ret;
	return layerfs_qemu_restore_daemonizes(restore) ? start_daemon(restore, err)
							: become_qemu(restore, call->json, err);
}

/* It handles no signal, so that QEMU finds them as the caller left them. */
static int run(const struct invocation *call, struct layerfs_error *err)
{
	const char *firecracker = option_value(call, "firecracker");
	const struct layerfs_vmm_restore_options options = {
		.mount = option_value(call, "mount"),
		.clone = option_value(call, "clone"),
		.flags = option_given(call, "paused") ? LAYERFS_VMM_RESTORE_PAUSED : 0,
	};
	CLEANUP(opened_close) struct opened opened = { 0 };
	int ret;

	if (!firecracker == !call->operands[1])
		return usage_error(
			err, "give either --firecracker SOCKET, or -- and QEMU's command line");
	ret = firecracker ? open_store(call, &opened.store, err)
			  : find_store(call->store, MISSING_STORE_FAILS, NULL, &opened.store, err);
	if (ret == 0)
		ret = layerfs_snapshot_open(opened.store, call->operands[0], &opened.snapshot, err);
	if (ret < 0)
		return ret;
	return firecracker ? into_firecracker(firecracker, opened.snapshot, &options, err)
			   : into_qemu(call, opened.snapshot, &options, err);
}

static const struct command_option options[] = {
	FIRECRACKER_OPTION,
	{ .name = "clone",
	  .value = "NAME",
	  .help = "keep the disks in this clone after the VM has ended" },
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
	.usage = "SNAPSHOT -- QEMU [ARGUMENT]...\nSNAPSHOT --firecracker SOCKET",
	.description =
		"Runs the guest from the store's mount, with its disks on a clone. Your own disk "
		"files are never written.\n"
		"The first form becomes QEMU. Give it the arguments of the first boot: it supplies "
		"the "
		"RAM, the machine's version, the disks and the devices' state, and names what does "
		"not "
		"fit.\n"
		"The second loads the guest into a Firecracker that has none yet. A jail gets that "
		"one "
		"snapshot and its clone bound into it; for another user to read them, the mount "
		"needs "
		"-o allow_other.",
	.example = "layerfs restore warm -- qemu-system-x86_64 -m 1G -hda root.qcow2\n"
		   "layerfs restore warm --clone vm-1 --firecracker vm.sock",
	.options = options,
	.min_operands = 1,
	.max_operands = ANY_NUMBER,
	.completes = { COMPLETE_TAG },
	.run = run,
};
