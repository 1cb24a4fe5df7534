#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>

#include <layerfs/mount.h>

#include "fs/daemon/mountpoint.h"
#include "layers/control.h"
#include "support/cleanup.h"
#include "support/io.h"
#include "support/proc.h"
#include "support/vmas.h"

#define USERS_NAMED 8
/* The daemon ends at once, unless a bind mount in another namespace keeps it, or it must save. */
#define DAEMON_EXIT_MS 1000
#define LEARNER_EXIT_MS 5000
#define RECORDER_EXIT_MS 30000
#define PREFETCH_END_MS 2000
#define GAUGE_PAUSE_MS 10
/* A lookup in progress makes a mount busy too, and shows nowhere. */
#define BUSY_ATTEMPTS 3
#define BUSY_PAUSE_US 100000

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

/* Leaves the last answer in @status. A daemon that gives none is not waited for. */
static void await_zero(const char *path, enum mount_gauge gauge, int limit_ms,
		       struct control_status *status)
{
	for (int waited_ms = 0; waited_ms < limit_ms && control_status(path, status, NULL) == 0 &&
				status->gauges[gauge] > 0;
	     waited_ms += GAUGE_PAUSE_MS)
		usleep(GAUGE_PAUSE_MS * 1000);
}

static int detach_when_idle(const char *path, dev_t device, struct layerfs_error *err)
{
	for (int attempt = 1;; attempt++) {
		int ret = mountpoint_detach(path, false, err);

		if (ret != -EBUSY ||
		    refuse_users(path, device, holds_device, "held open", err) < 0 ||
		    attempt == BUSY_ATTEMPTS)
			return ret;
		usleep(BUSY_PAUSE_US);
	}
}

static int unmount_unused(const char *path, dev_t device, struct layerfs_error *err)
{
	struct control_status status = { 0 };
	const uint64_t *gauges = status.gauges;
	CLEANUP(closep) int daemon = -1;
	int ret = refuse_users(path, device, maps_device, "mapped", err);

	if (ret < 0)
		return ret;
	/* The daemon may still be reading ahead for the last reader. */
	await_zero(path, GAUGE_PREFETCHES_RUNNING, PREFETCH_END_MS, &status);
	if (gauges[GAUGE_RECORDING]) {
		if (refuse_users(path, device, holds_device, "held open", err) < 0)
			return -EBUSY;
		/* It hears of a close after the reader has gone, and only then saves the set. */
		await_zero(path, GAUGE_FILES_BEING_RECORDED, RECORDER_EXIT_MS, &status);
	}
	daemon = (int)syscall(SYS_pidfd_open,
			      (pid_t)(gauges[GAUGE_SUPERVISOR_PID] ?: gauges[GAUGE_WORKER_PID]), 0);
	ret = detach_when_idle(path, device, err);
	if (ret == 0 && daemon >= 0 && !mountpoint_shows(device))
		poll(&(struct pollfd){ .fd = daemon, .events = POLLIN }, 1,
		     gauges[GAUGE_RECORDING]		  ? RECORDER_EXIT_MS
		     : gauges[GAUGE_WORKING_SETS_UNSAVED] ? LEARNER_EXIT_MS
							  : DAEMON_EXIT_MS);
	if (ret == 0 && gauges[GAUGE_RECORDING] && gauges[GAUGE_WORKING_SETS_UNSAVED] &&
	    !gauges[GAUGE_FILES_BEING_RECORDED])
		return error_set(err, -EIO,
				 "'%s' is unmounted, but a working set could not be saved; "
				 "mend what the mount's log names, and record it again",
				 path);
	return ret;
}

int layerfs_unmount(const char *path, uint64_t flags, struct layerfs_error *err)
{
	char resolved[PATH_MAX];
	dev_t device = 0;
	int ret = mountpoint_resolve(path, resolved, err);

	if (flags & ~(uint64_t)LAYERFS_UNMOUNT_LAZY)
		return error_set(err, -EINVAL, "a flag of layerfs_unmount needs a newer layerfs");
	if (ret == 0)
		ret = mountpoint_device(resolved, &device, err);
	if (ret < 0)
		return ret;
	if (flags & LAYERFS_UNMOUNT_LAZY || mountpoint_is_stale(resolved))
		return mountpoint_detach(resolved, true, err);
	return unmount_unused(resolved, device, err);
}
