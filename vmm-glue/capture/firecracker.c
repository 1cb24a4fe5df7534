/* The driver of Firecracker, through its API. */
#include <fcntl.h>
#include <libgen.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <layerfs/clone.h>

#include "support/bytes.h"
#include "support/io.h"
#include "vmm-glue/capture/disk_image.h"
#include "vmm-glue/capture/driver.h"
#include "vmm-glue/capture/firecracker_api.h"
#include "vmm-glue/capture/firecracker_disks.h"
#include "vmm-glue/capture/firecracker_ram.h"
#include "vmm-glue/capture/jail.h"

#define NOT_STARTED "Not started"
#define QEMU_MAGIC "QEVM"

/* A struct kvm_clock_data that has the host's wall clock, in nanoseconds, beside the guest's. */
#define CLOCK_BYTES 48
#define CLOCK_FLAGS 0x0e
#define YEAR_2020 1577836800000000000ULL

struct firecracker {
	struct firecracker_api api;
	char *state;
	size_t state_len;
};

static struct firecracker_api *api_of(const struct layerfs_vmm *vmm)
{
	return &((struct firecracker *)vmm->own)->api;
}

static const char *text_of(const json_t *object, const char *key)
{
	return json_string_value(json_object_get(object, key)) ?: "";
}

static uint64_t mebibytes_of(const json_t *config, const char *part, const char *key)
{
	return (uint32_t)json_integer_value(json_object_get(json_object_get(config, part), key)) *
	       (uint64_t)MIB;
}

static int connect_api(struct layerfs_vmm *vmm, const char *path, struct layerfs_error *err)
{
	int ret = monitor_connect(&vmm->monitor, path);

	api_of(vmm)->monitor = &vmm->monitor;
	if (ret < 0)
		return error_cause(err, ret, "cannot connect to Firecracker's API socket at %s",
				   path);
	return firecracker_call(api_of(vmm), "GET /", NULL, NULL, err);
}

static int is_running(struct layerfs_vmm *vmm, bool *running, struct layerfs_error *err)
{
	json_auto_t *instance = NULL;
	int ret = firecracker_call(api_of(vmm), "GET /", NULL, &instance, err);
	const char *state = text_of(instance, "state");

	*running = strcmp(state, "Running") == 0;
	if (ret < 0 || *running || strcmp(state, "Paused") == 0)
		return ret;
	return error_set(err, -EBUSY,
			 "%s: Firecracker's state is '%s'; boot or restore a guest first",
			 vmm->monitor.path, state);
}

static int list_ram(struct layerfs_vmm *vmm, region_list *ram, struct layerfs_error *err)
{
	json_auto_t *config = NULL;
	int ret = is_running(vmm, &(bool){ false }, err)
			  ?: firecracker_call(api_of(vmm), "GET /vm/config", NULL, &config, err);
	const uint64_t bytes = mebibytes_of(config, "machine-config", "mem_size_mib");

	if (ret == 0 && bytes == 0)
		return error_set(err, -EPROTO, "%s: Firecracker does not tell the size of its RAM",
				 vmm->monitor.path);
	return ret
		       ?: firecracker_find_ram(
				  vmm->pid, bytes,
				  mebibytes_of(config, "memory-hotplug", "total_size_mib"), ram,
				  err);
}

static int add_writable(const json_t *list, const char *id, const char *read_only,
			const char *obstacle, disk_list *disks)
{
	for (size_t i = 0; i < json_array_size(list); i++) {
		const json_t *drive = json_array_get(list, i);
		struct vmm_disk *disk;

		if (json_is_true(json_object_get(drive, read_only)))
			continue;
		disk = disk_list_add(disks, text_of(drive, id));
		if (disk_add_image(disk, text_of(drive, "path_on_host"), false) < 0)
			return -ENOMEM;
		disk->obstacle = obstacle;
	}
	return 0;
}

static int list_disks(struct layerfs_vmm *vmm, disk_list *disks, struct layerfs_error *err)
{
	json_auto_t *config = NULL;
	int ret = firecracker_call(api_of(vmm), "GET /vm/config", NULL, &config, err);

	if (add_writable(json_object_get(config, "drives"), "drive_id", "is_read_only", NULL,
			 disks) < 0 ||
	    add_writable(json_object_get(config, "pmem"), "id", "read_only",
			 "Firecracker cannot move a pmem device to a clone", disks) < 0)
		return error_no_memory(err);
	return ret;
}

static int begin_save(struct layerfs_vmm *vmm, struct layerfs_error *err)
{
	json_auto_t *config = NULL;
	int ret = firecracker_call(api_of(vmm), "GET /vm/config", NULL, &config, err);
	const json_t *drives = json_object_get(config, "drives");

	for (size_t i = 0; i < json_array_size(drives); i++)
		if (*text_of(json_array_get(drives, i), "socket"))
			return error_set(err, -ENOTSUP,
					 "%s: Firecracker cannot save the vhost-user drive '%s'",
					 vmm->monitor.path,
					 text_of(json_array_get(drives, i), "drive_id"));
	return ret;
}

static int pause_guest(struct layerfs_vmm *vmm, struct layerfs_error *err)
{
	return firecracker_call(api_of(vmm), "PATCH /vm", json_pack("{s:s}", "state", "Paused"),
				NULL, err);
}

static int resume_guest(struct layerfs_vmm *vmm, struct layerfs_error *err)
{
	return firecracker_call(api_of(vmm), "PATCH /vm", json_pack("{s:s}", "state", "Resumed"),
				NULL, err);
}

/* Firecracker takes no descriptors. It could write where it made its socket, jailed or not. */
static int make_state_file(const struct layerfs_vmm *vmm, struct scratch_file *file,
			   struct layerfs_error *err)
{
	struct sockaddr_un address = { 0 };
	socklen_t len = sizeof(address) - 1;
	const char *folder = "/";
	int ret;

	if (getpeername(vmm->monitor.fd, (struct sockaddr *)&address, &len) == 0)
		folder = dirname(address.sun_path);
	ret = scratch_file_create(file, vmm->pid, folder, NULL);
	if (ret < 0 && scratch_file_create(file, vmm->pid, "/tmp", NULL) < 0)
		return error_cause(err, ret, "%s: cannot make a file for Firecracker's state in %s",
				   vmm->monitor.path, folder);
	return 0;
}

/*
 * No request saves the devices alone. But this one writes and syncs them before it opens the memory
 * file, so it is given a folder for that. It then writes no page, and keeps its log of dirty ones
 * for whoever takes diffs.
 */
static int save_devices(struct layerfs_vmm *vmm, struct layerfs_error *err)
{
	struct firecracker *firecracker = vmm->own;
	CLEANUP(scratch_file_remove) struct scratch_file file = { 0 };
	struct layerfs_error refusal = { 0 };
	int ret = make_state_file(vmm, &file, err);

	if (ret < 0)
		return ret;
	ret = firecracker_call(api_of(vmm), "PUT /snapshot/create",
			       json_pack("{s:s, s:s, s:s}", "snapshot_type", "Diff",
					 "snapshot_path", file.path, "mem_file_path", "/"),
			       NULL, &refusal);
	if (ret < 0 && !strstr(refusal.message, "memory backing file"))
		return error_set(err, ret, "%s", refusal.message);
	ret = read_to_end(file.fd, STATE_LIMIT, &firecracker->state, &firecracker->state_len);
	if (ret < 0 || firecracker->state_len == 0)
		return error_cause(err, ret ?: -ENODATA, "%s: cannot read the state of Firecracker",
				   vmm->monitor.path);
	return 0;
}

static int read_state(struct layerfs_vmm *vmm, char **state, size_t *len, struct layerfs_error *err)
{
	struct firecracker *firecracker = vmm->own;

	(void)err;
	*state = TAKE_PTR(firecracker->state);
	*len = firecracker->state_len;
	return 0;
}

static void end_save(struct layerfs_vmm *vmm)
{
	free(TAKE_PTR(((struct firecracker *)vmm->own)->state));
}

/* Firecracker exits when a load fails, so what can be seen beforehand is. */
static int check_loadable(struct layerfs_vmm *vmm, const char *folder, struct layerfs_error *err)
{
	CLEANUP(freep) char *path = string_format("%s/" LAYERFS_STATE_FILE, folder);
	CLEANUP(closep) int fd = path ? open(path, O_RDONLY | O_CLOEXEC) : -1;
	json_auto_t *instance = NULL;
	char magic[sizeof(QEMU_MAGIC)] = "";
	int ret = fd < 0 ? negative_errno() : pread_exact(fd, magic, strlen(QEMU_MAGIC), 0);

	if (ret < 0)
		return error_cause(err, ret, "cannot read %s/" LAYERFS_STATE_FILE, folder);
	if (strcmp(magic, QEMU_MAGIC) == 0)
		return error_set(err, -EINVAL, "%s is a snapshot of QEMU, not of Firecracker",
				 folder);
	ret = firecracker_call(api_of(vmm), "GET /", NULL, &instance, err);
	if (ret == 0 && strcmp(text_of(instance, "state"), NOT_STARTED) != 0)
		return error_set(err, -EBUSY,
				 "%s: this Firecracker has a guest already; start another one",
				 vmm->monitor.path);
	return ret;
}

/* Firecracker exits if it is asked to advance a clock that was saved without the time of day. */
static bool can_advance_clock(const char *folder)
{
	CLEANUP(freep) char *path = string_format("%s/" LAYERFS_STATE_FILE, folder);
	CLEANUP(freep) char *state = NULL;
	size_t len = 0;

	if (!path || read_whole_file(AT_FDCWD, path, STATE_LIMIT, &state, &len) < 0)
		return false;
	for (size_t at = 0; at + CLOCK_BYTES <= len; at++) {
		const uint8_t *clock = (const uint8_t *)state + at;

		if (load_le(clock + 8, 8) == CLOCK_FLAGS &&
		    load_le(clock + 16, 8) - YEAR_2020 < YEAR_2020 &&
		    bytes_are_zero(clock + 32, 16))
			return true;
	}
	return false;
}

static int request_load(struct layerfs_vmm *vmm, json_t *request, bool advance_clock,
			struct layerfs_error *refusal)
{
	int ret;

	if (advance_clock && json_object_set_new(request, "clock_realtime", json_true()) == 0) {
		ret = firecracker_call(api_of(vmm), "PUT /snapshot/load", json_incref(request),
				       NULL, refusal);
		/* Before 1.16, it advances the clock unasked. */
		if (ret == 0 || !strstr(refusal->message, "unknown field"))
			return ret;
		json_object_del(request, "clock_realtime");
	}
	return firecracker_call(api_of(vmm), "PUT /snapshot/load", json_incref(request), NULL,
				refusal);
}

static int load_files(struct layerfs_vmm *vmm, const char *folder, const char *shown,
		      const char *state, struct layerfs_error *err)
{
	struct layerfs_error refusal;
	json_auto_t *request = json_pack("{s:s, s:{s:s, s:s+}, s:b}", "snapshot_path", state,
					 "mem_backend", "backend_type", "File", "backend_path",
					 shown, "/" LAYERFS_MEMORY_FILE, "resume_vm", false);
	int ret;

	if (!request)
		return error_set(err, -EILSEQ, "Firecracker takes only paths in UTF-8, not %s",
				 shown);
	ret = request_load(vmm, request, can_advance_clock(folder), &refusal);
	if (ret == 0)
		return 0;
	return error_set(err, ret, "%s%s", refusal.message,
			 strstr(refusal.message, "Permission denied")
				 ? "; for a VMM of another user, mount with -o allow_other"
				 : "");
}

static int move_drive(struct layerfs_vmm *vmm, const char *id, const char *folder, const char *path,
		      struct layerfs_error *err)
{
	CLEANUP(freep) char *request = string_format("PATCH /drives/%s", id);

	if (!request)
		return error_no_memory(err);
	return firecracker_call(
		api_of(vmm), request,
		json_pack("{s:s, s:s+}", "drive_id", id, "path_on_host", folder, path), NULL, err);
}

static int move_to_copy(struct layerfs_vmm *vmm, const struct vmm_disk *disk,
			struct layerfs_error *err)
{
	CLEANUP(scratch_file_remove) struct scratch_file copy = { 0 };
	char beside[PATH_MAX], name[NAME_MAX];
	struct stat st;
	int ret = disk->obstacle ? error_set(err, -ENOTSUP, "%s", disk->obstacle)
				 : disk_image_stat(vmm->pid, disk, &st, err);

	if (ret != 0)
		return ret;
	snprintf(beside, sizeof(beside), "%s",
		 S_ISREG(st.st_mode) ? disk->images.items[0].path : ".");
	snprintf(name, sizeof(name), ".layerfs-%d-%s", vmm->pid, disk->id);
	ret = scratch_file_create(&copy, vmm->pid, dirname(beside), name);
	if (ret < 0 && scratch_file_create(&copy, vmm->pid, ".", name) < 0)
		return error_cause(err, ret, "cannot make a file beside %s",
				   disk->images.items[0].path);
	return disk_image_copy(vmm->pid, disk, copy.fd, err)
		       ?: move_drive(vmm, disk->id, "", copy.path, err);
}

/* Those that the snapshot in @folder has, to the @clone that the VMM sees. */
static int move_drives(struct layerfs_vmm *vmm, const char *folder, const char *clone,
		       struct layerfs_error *err)
{
	json_auto_t *config = NULL;
	int ret = firecracker_call(api_of(vmm), "GET /vm/config", NULL, &config, err);
	const json_t *drives = json_object_get(config, "drives");

	for (size_t i = 0; ret == 0 && i < json_array_size(drives); i++) {
		const char *id = text_of(json_array_get(drives, i), "drive_id");
		CLEANUP(freep)
		char *disk = string_format("%s/" LAYERFS_DISKS_DIRECTORY "/%s", folder, id);

		if (!disk)
			return error_no_memory(err);
		if (access(disk, F_OK) == 0 || errno != ENOENT)
			ret = move_drive(vmm, id, clone, disk + strlen(folder), err);
	}
	return ret < 0 ? error_context(err, ret, "the guest lacks its disks, and must not run") : 0;
}

/* The guest is loaded on stand-ins for its disks, and gets the clone's before it runs. */
static int load_with_disks(struct layerfs_vmm *vmm, const char *folder, const char *shown,
			   const char *clone, struct layerfs_error *err)
{
	CLEANUP(scratch_file_remove) struct scratch_file state = { 0 };
	CLEANUP(stand_ins_remove) struct stand_ins stand_ins = { 0 };
	char shown_clone[PATH_MAX];
	int ret = jail_show(vmm->pid, clone, shown_clone, err) ?: make_state_file(vmm, &state, err);

	if (ret == 0)
		ret = stand_ins_make(&stand_ins, vmm->pid, folder, state.fd, err);
	if (ret == 0)
		ret = load_files(vmm, folder, shown, state.path, err);
	return ret ?: move_drives(vmm, folder, shown_clone, err);
}

static int load(struct layerfs_vmm *vmm, const char *folder, const char *clone,
		struct layerfs_error *err)
{
	char shown[PATH_MAX], state[PATH_MAX + sizeof("/" LAYERFS_STATE_FILE)];
	int ret = check_loadable(vmm, folder, err) ?: jail_show(vmm->pid, folder, shown, err);

	if (ret < 0)
		return ret;
	snprintf(state, sizeof(state), "%s/" LAYERFS_STATE_FILE, shown);
	return clone ? load_with_disks(vmm, folder, shown, clone, err)
		     : load_files(vmm, folder, shown, state, err);
}

const struct vmm_driver firecracker_driver = {
	.name = "Firecracker",
	.own_size = sizeof(struct firecracker),
	.connect = connect_api,
	.list_ram = list_ram,
	.list_disks = list_disks,
	.is_running = is_running,
	.pause = pause_guest,
	.resume = resume_guest,
	/* The reply to a resume looks like that to a pause, so a question follows it. */
	.rescue_request = "PATCH /vm HTTP/1.1\r\nContent-Length: 19\r\n\r\n{\"state\":\"Resumed\"}"
			  "GET /version HTTP/1.1\r\n\r\n",
	.rescue_reply = "firecracker_version",
	.begin_save = begin_save,
	.save_devices = save_devices,
	.read_state = read_state,
	.end_save = end_save,
	.load = load,
	.move_to_copy = move_to_copy,
	.needs_drives = true,
};
