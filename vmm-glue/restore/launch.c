/*
 * A restore into a new QEMU. That awaits its state on a socket, and gets it only once the machine
 * is known to fit. If it does not, or the loader dies, the socket closes and QEMU exits with 1.
 */
#include <fcntl.h>
#include <sys/socket.h>

#include "support/options.h"
#include "support/proc.h"
#include "vmm-glue/capture/disk_image.h"
#include "vmm-glue/capture/qemu_disks.h"
#include "vmm-glue/compose/ram_variable.h"
#include "vmm-glue/restore/agent.h"
#include "vmm-glue/restore/drives.h"
#include "vmm-glue/restore/machine.h"

#define MONITOR_ID "layerfs-restore"
#define LOAD_POLL_US 500

struct layerfs_qemu_restore {
	struct origin origin;
	struct saved_state state;
	struct command_line line;
	char **argv, *ram;
	bool paused;

	struct monitor monitor;
	struct qmp qmp;
	int stream;
	int their_monitor, their_stream;
};

DEFINE_CLEANUP(struct layerfs_qemu_restore *, layerfs_qemu_restore_free)

static bool has_option(const struct layerfs_qemu_restore *restore, const char *name)
{
	return command_line_next(&restore->line, NULL, name);
}

static int add_channels(struct layerfs_qemu_restore *restore, struct layerfs_error *err)
{
	struct command_line *line = &restore->line;
	int ends[2];
	int ret = monitor_pair(&restore->monitor, "the new machine", &restore->their_monitor);

	if (ret < 0 || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
		return error_cause(err, ret ?: negative_errno(), "cannot make a socket for QEMU");
	restore->qmp.monitor = &restore->monitor;
	restore->stream = ends[0];
	restore->their_stream = ends[1];
	command_line_add(line, "chardev",
			 json_pack("{s:s, s:s, s:o}", "backend", "socket", "id", MONITOR_ID, "fd",
				   json_sprintf("%d", restore->their_monitor)));
	command_line_add(line, "mon",
			 json_pack("{s:s, s:s}", "chardev", MONITOR_ID, "mode", "control"));
	command_line_add(
		line, "incoming",
		json_pack("{s:o}", WHOLE_VALUE, json_sprintf("fd:%d", restore->their_stream)));
	return 0;
}

static int rewrite(struct layerfs_qemu_restore *restore, const char *clone,
		   struct layerfs_error *err)
{
	static const char *const refused[] = { "incoming", "loadvm", "preconfig" };
	struct command_line *line = &restore->line;
	int ret;

	for (size_t i = 0; i < ARRAY_SIZE(refused); i++)
		if (has_option(restore, refused[i]))
			return error_set(err, -EINVAL,
					 "-%s does not go with a restore; give the arguments of "
					 "the first boot",
					 refused[i]);
	if (restore->paused)
		command_line_add(line, "S", json_object());
	restore->paused = has_option(restore, "S");
	machine_adapt(line, &restore->state);
	ret = machine_supply_ram(line, &restore->origin, &restore->state, &restore->ram, err)
		      ?: origin_clone(&restore->origin, clone, geteuid(), err);
	if (ret == 0)
		ret = drives_replace(line, &restore->origin, machine_type(line), err)
			      ?: add_channels(restore, err);
	return ret == 0 && command_line_words(line, &restore->argv) < 0 ? error_no_memory(err)
									: ret;
}

int layerfs_qemu_restore_prepare(struct layerfs_snapshot *snapshot, char *const *argv,
				 const struct layerfs_vmm_restore_options *options,
				 struct layerfs_qemu_restore **out, struct layerfs_error *err)
{
	CLEANUP(layerfs_qemu_restore_freep) struct layerfs_qemu_restore *restore = NULL;
	int ret = OPTIONS_CHECK(options, LAYERFS_VMM_RESTORE_PAUSED, err);

	if (ret < 0 || !argv[0])
		return ret ?: error_set(err, -EINVAL, "a restore needs QEMU's command line");
	restore = malloc(sizeof(*restore));
	if (!restore)
		return error_no_memory(err);
	*restore = (struct layerfs_qemu_restore){ .paused = options->flags &
							    LAYERFS_VMM_RESTORE_PAUSED,
						  .monitor.fd = -1,
						  .stream = -1,
						  .their_monitor = -1,
						  .their_stream = -1 };
	command_line_parse(&restore->line, argv);
	ret = origin_open(&restore->origin, snapshot, options->mount, err)
		      ?: saved_state_read(&restore->state, restore->origin.folder, err);
	if (ret == 0)
		ret = rewrite(restore, options->clone, err);
	if (ret == 0)
		*out = TAKE_PTR(restore);
	return ret;
}

bool layerfs_qemu_restore_daemonizes(const struct layerfs_qemu_restore *restore)
{
	return has_option(restore, "daemonize");
}

int layerfs_qemu_restore_exec(struct layerfs_qemu_restore *restore, struct layerfs_error *err)
{
	if (fcntl(restore->their_monitor, F_SETFD, 0) == 0 &&
	    fcntl(restore->their_stream, F_SETFD, 0) == 0 &&
	    setenv(RAM_VARIABLE, restore->ram, 1) == 0)
		execvp(restore->argv[0], restore->argv);
	return error_errno(err, "cannot run %s", restore->argv[0]);
}

static bool maps_part(const range_list *ranges, const struct ram_block *block, uint64_t offset)
{
	for (size_t i = 0; i < ranges->count; i++)
		if (ranges->items[i].start <= block->address &&
		    ranges->items[i].end >= block->address + block->length &&
		    ranges->items[i].offset + (block->address - ranges->items[i].start) == offset)
			return true;
	return false;
}

/* Else the guest would run on zeros. */
static int check_ram(const struct layerfs_qemu_restore *restore, const struct qemu_machine *machine,
		     struct layerfs_error *err)
{
	const json_t *saved = json_object_get(restore->state.record, "ram");
	CLEANUP(range_list_free) range_list ranges = { 0 };
	int ret = ranges_find(restore->monitor.pid, &ranges, err);
	uint64_t offset = 0;

	for (size_t i = 0; ret == 0 && i < machine->memory.count; i++) {
		const struct ram_block *block = &machine->memory.items[i];

		if (machine->memory.count > 1 &&
		    strcmp(backend_id(block->name), qmp_text(json_array_get(saved, i), "id")) != 0)
			return error_set(
				err, -EINVAL,
				"the snapshot has its NUMA nodes in another order; see -numa");
		if (!maps_part(&ranges, block, offset))
			return error_set(
				err, -ENOTSUP,
				"QEMU's RAM '%s' did not get the snapshot's memory; QEMU must load "
				"the library that 'layerfs run' preloads",
				block->name);
		offset += block->length;
	}
	return ret;
}

/* An overlay of snapshot=on is deleted as soon as it is open. */
static bool is_ours(const struct layerfs_qemu_restore *restore, const struct vmm_disk *disk)
{
	const char *clone = restore->origin.clone_folder, *path = disk->images.items[0].path;
	struct stat st;

	return (clone && string_starts(path, clone) && path[strlen(clone)] == '/') ||
	       (disk_image_stat(restore->monitor.pid, disk, &st, NULL) == 0 && st.st_nlink == 0);
}

static int check_disks(struct layerfs_qemu_restore *restore, struct layerfs_error *err)
{
	CLEANUP(disk_list_free) disk_list disks = { 0 };
	int ret = qemu_list_disks(&restore->qmp, &disks, err);

	for (size_t i = 0; ret == 0 && i < disks.count; i++)
		if (!is_ours(restore, &disks.items[i]))
			return error_set(
				err, -EINVAL,
				"the drive '%s' is not on a disk of the snapshot, and a restore "
				"never "
				"writes to yours; make it read-only, or a -drive with snapshot=on",
				disks.items[i].id);
	return ret;
}

static int check_machine(struct layerfs_qemu_restore *restore, struct layerfs_error *err)
{
	CLEANUP(qemu_machine_free) struct qemu_machine machine = { 0 };
	json_auto_t *record = NULL;
	int ret = qemu_machine_inspect(&restore->qmp, &machine, err)
			  ?: check_ram(restore, &machine, err);

	if (ret == 0 && restore->state.record)
		ret = qemu_record_make(&restore->qmp, &machine, &record, err)
			      ?: qemu_record_check(restore->state.record, record, err);
	return ret ?: check_disks(restore, err);
}

static int send_state(struct layerfs_qemu_restore *restore, struct layerfs_error *err)
{
	const struct saved_state *state = &restore->state;
	int ret = 0;

	if (state->is_migration)
		ret = qmp_call(&restore->qmp, "migrate-set-capabilities",
			       json_pack("{s:[{s:s, s:b}]}", "capabilities", "capability",
					 "x-ignore-shared", "state", true),
			       NULL, err);
	/* QEMU hangs up when it has read enough. Its status tells the rest. */
	for (ssize_t sent = 0, at = 0; ret == 0 && sent >= 0 && (size_t)at < state->len; at += sent)
		sent = TEMP_FAILURE_RETRY(send(restore->stream, state->bytes + at,
					       state->len - (size_t)at, MSG_NOSIGNAL));
	if (ret == 0)
		shutdown(restore->stream, SHUT_WR);
	return ret;
}

/* A migration of a stopped guest ends stopped. Any other pause is the wish of QEMU's user. */
static int await_guest(struct layerfs_qemu_restore *restore, struct layerfs_error *err)
{
	for (;; usleep(LOAD_POLL_US)) {
		json_auto_t *result = NULL;
		int ret = qmp_call(&restore->qmp, "query-status", NULL, &result, err);

		if (ret < 0)
			return error_set(
				err, ret,
				"QEMU could not load the snapshot's devices; give the arguments of "
				"the first boot");
		if (strcmp(qmp_text(result, "status"), "inmigrate") != 0)
			break;
	}
	if (restore->state.is_migration && !restore->paused)
		return qmp_call(&restore->qmp, "cont", NULL, NULL, err);
	return 0;
}

static void tell_guest(struct layerfs_qemu_restore *restore)
{
	const struct layerfs_store *store = snapshot_store(restore->origin.snapshot);
	struct layerfs_error err;

	if (!restore->paused && agent_set_time(&restore->qmp, &restore->line, &err) < 0)
		store_warn(store, "%s", err.message);
}

static void warn_of_twins(const struct layerfs_qemu_restore *restore)
{
	const struct saved_state *state = &restore->state;
	const bool has_device = state->record
					? qemu_record_count_devices(state->record, "vmgenid") > 0
					: memmem(state->bytes, state->len, "\7vmgenid", 8) != NULL;

	if (!has_device || !machine_announces_generation(machine_type(&restore->line)))
		store_warn(snapshot_store(restore->origin.snapshot),
			   "the guest cannot be told that it is a clone, and so repeats its random "
			   "numbers; boot it on a pc or q35 machine with -device vmgenid");
}

/* QEMU may wait for a client of the user's first, for any time. */
static int await_start(struct layerfs_qemu_restore *restore, struct layerfs_error *err)
{
	int ret;

	restore->monitor.is_patient = true;
	ret = qmp_begin(&restore->qmp, err);
	restore->monitor.is_patient = false;
	return ret == -ECONNRESET || ret == -EPIPE
		       ? error_set(err, -ECHILD, "QEMU ended before it had made the machine")
		       : ret;
}

int layerfs_qemu_restore_load(struct layerfs_qemu_restore *restore, struct layerfs_error *err)
{
	int ret;

	close(TAKE_FD(restore->their_monitor));
	close(TAKE_FD(restore->their_stream));
	ret = await_start(restore, err) ?: check_machine(restore, err);
	if (ret < 0)
		return ret;
	warn_of_twins(restore);
	ret = send_state(restore, err) ?: await_guest(restore, err);
	if (ret < 0)
		return ret;
	origin_keep(&restore->origin);
	tell_guest(restore);
	return 0;
}

void layerfs_qemu_restore_free(struct layerfs_qemu_restore *restore)
{
	if (!restore)
		return;
	closep(&restore->their_monitor);
	closep(&restore->their_stream);
	closep(&restore->stream);
	monitor_close(&restore->monitor);
	origin_close(&restore->origin);
	command_line_free(&restore->line);
	saved_state_free(&restore->state);
	free(restore->argv);
	free(restore->ram);
	free(restore);
}
