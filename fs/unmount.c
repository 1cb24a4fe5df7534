#include <fcntl.h>
#include <poll.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>

#include "fs/cache/ask.h"
#include "fs/daemon/mountpoint.h"
#include "fs/mount.h"
#include "support/io.h"
#include "support/proc.h"
#include "support/text.h"
#include "support/vmas.h"

#define USERS_NAMED 8
/* The daemon ends at once, unless a bind mount in another namespace keeps it, or it must save. */
#define DAEMON_EXIT_MS 1000
#define RECORDER_EXIT_MS 30000
#define SAVING_PAUSE_MS 10
/* A lookup in progress makes a mount busy too, and shows nowhere. */
#define BUSY_ATTEMPTS 3
#define BUSY_PAUSE_US 100000
#define ASKER_CHECKS 200
#define ASKER_PAUSE_US 10000

struct users {
	char names[USERS_NAMED * 48];
	size_t count;
};

static int is_on_device(void *device, const struct vma *vma, struct layerfs_error *err)
{
	(void)err;
	return vma->device == *(const dev_t *)device;
}

static bool maps_device(pid_t pid, dev_t device)
{
	return process_each_vma(pid, 0, UINT64_MAX, is_on_device, &device, NULL) > 0;
}

static bool link_is_on(int dir_fd, const char *link, dev_t device)
{
	struct statx st;

	/* Without asking any file system, for it may hang. */
	return statx(dir_fd, link, AT_STATX_DONT_SYNC, 0, &st) == 0 &&
	       makedev(st.stx_dev_major, st.stx_dev_minor) == device;
}

static bool holds_device(pid_t pid, dev_t device)
{
	CLEANUP(closedirp) DIR *descriptors = open_directory(AT_FDCWD, proc_path(pid, "fd").text);
	struct dirent *entry;

	while (descriptors && next_entry(descriptors, &entry) > 0)
		if (link_is_on(dirfd(descriptors), entry->d_name, device))
			return true;
	return link_is_on(AT_FDCWD, proc_path(pid, "cwd").text, device);
}

static bool has_name_of_asker(pid_t pid)
{
	return strcmp(process_name(pid).text, ASKING_PROCESS_NAME) == 0;
}

static bool is_asking(pid_t pid, dev_t device)
{
	return has_name_of_asker(pid) && holds_device(pid, device);
}

static bool holds_for_itself(pid_t pid, dev_t device)
{
	return holds_device(pid, device) && !has_name_of_asker(pid);
}

static void add_user(struct users *users, pid_t pid)
{
	size_t used = strlen(users->names);

	if (users->count++ >= USERS_NAMED)
		return;
	snprintf(users->names + used, sizeof(users->names) - used, "%s%s (pid %d)",
		 used ? ", " : "", process_name(pid).text, pid);
}

/* Fails, naming them, if there are processes that @uses the mount. */
static int refuse_users(const char *path, dev_t device, bool (*uses)(pid_t pid, dev_t device),
			const char *how, struct layerfs_error *err)
{
	CLEANUP(closedirp) DIR *processes = opendir("/proc");
	struct users users = { 0 };
	char more[32] = "";
	pid_t pid;

	while (processes && next_process(processes, &pid) > 0)
		if (uses(pid, device))
			add_user(&users, pid);
	if (users.count == 0)
		return 0;
	if (users.count > USERS_NAMED)
		snprintf(more, sizeof(more), " and %zu more", users.count - USERS_NAMED);
	return error_set(err, -EBUSY, "'%s' is busy: %s by %s%s; stop them first, or use --lazy",
			 path, how, users.names, more);
}

/* 0 if @status lacks it. */
static long status_value(const char *status, const char *key)
{
	return status ? strtol(string_after(status, key), NULL, 10) : 0;
}

/* NULL if it cannot be read. */
static char *read_status(const char *path)
{
	char name[PATH_MAX + 8], *status = NULL;

	snprintf(name, sizeof(name), "%s/status", path);
	read_whole_file(AT_FDCWD, name, MIB, &status, NULL);
	return status;
}

/* Returns a pidfd of the last process to end, or -1. */
static int open_daemon(const char *status)
{
	long pid = status_value(status, "\nsupervisor_pid ");

	return (int)syscall(SYS_pidfd_open, pid ? pid : status_value(status, "\nworker_pid "), 0);
}

/* The daemon hears of a close after the reader has gone, and only then saves its working set. */
static bool fails_to_save(const char *path)
{
	for (int waited_ms = 0; waited_ms < RECORDER_EXIT_MS; waited_ms += SAVING_PAUSE_MS) {
		CLEANUP(freep) char *status = read_status(path);

		if (status_value(status, "\nfiles_being_recorded ") == 0)
			return status_value(status, "\nworking_sets_unsaved ") > 0;
		usleep(SAVING_PAUSE_MS * 1000);
	}
	return false;
}

/* The daemon may still be reading ahead for the last reader. */
static void await_askers(const char *path, dev_t device, int *checks_left)
{
	for (; *checks_left > 0 && refuse_users(path, device, is_asking, "", NULL) < 0;
	     --*checks_left)
		usleep(ASKER_PAUSE_US);
}

static int detach_when_idle(const char *path, dev_t device, struct layerfs_error *err)
{
	int asker_checks = ASKER_CHECKS;

	for (int attempt = 1;; attempt++) {
		int ret;

		/* Each time, since one shows only once it has opened its file. */
		await_askers(path, device, &asker_checks);
		ret = mountpoint_detach(path, false, err);
		if (ret != -EBUSY ||
		    refuse_users(path, device, holds_for_itself, "held open", err) < 0 ||
		    attempt == BUSY_ATTEMPTS)
			return ret;
		usleep(BUSY_PAUSE_US);
	}
}

static int unmount_unused(const char *path, dev_t device, struct layerfs_error *err)
{
	CLEANUP(freep) char *status = NULL;
	CLEANUP(closep) int daemon = -1;
	int ret = refuse_users(path, device, maps_device, "mapped", err);
	bool is_recording, loses_a_set;

	if (ret < 0)
		return ret;
	status = read_status(path);
	is_recording = status_value(status, "\nrecording ");
	if (is_recording && refuse_users(path, device, holds_for_itself, "held open", err) < 0)
		return -EBUSY;
	loses_a_set = is_recording && fails_to_save(path);
	daemon = open_daemon(status);
	ret = detach_when_idle(path, device, err);
	if (ret == 0 && daemon >= 0 && !mountpoint_shows(device))
		poll(&(struct pollfd){ .fd = daemon, .events = POLLIN }, 1,
		     is_recording ? RECORDER_EXIT_MS : DAEMON_EXIT_MS);
	if (ret == 0 && loses_a_set)
		return error_set(err, -EIO,
				 "'%s' is unmounted, but a working set could not be saved; "
				 "mend what the mount's log names, and record it again",
				 path);
	return ret;
}

int unmount_store(const char *path, bool lazy, struct layerfs_error *err)
{
	char resolved[PATH_MAX];
	dev_t device = 0;
	int ret = mountpoint_resolve(path, resolved, err);

	if (ret == 0)
		ret = mountpoint_device(resolved, &device, err);
	if (ret < 0)
		return ret;
	if (lazy || mountpoint_is_stale(resolved))
		return mountpoint_detach(resolved, true, err);
	return unmount_unused(resolved, device, err);
}
