#include "vmm-glue/process/device_io.h"

#include <fcntl.h>
#include <linux/io_uring.h>
#include <linux/kvm.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include "support/cleanup.h"
#include "support/error.h"
#include "support/io.h"
#include "support/proc.h"
#include "support/text.h"

struct descriptors {
	const char *writer; /* the kind of one that may write, or NULL */
	bool has_vcpus, pins_pages, has_buffers;
};

/* A request that has been taken and not completed may write, unless it only polls. */
static bool ring_is_busy(const char *info)
{
	uint32_t pending;

	if (!strstr(info, "\nCachedCqTail:"))
		return true;
	pending = (uint32_t)(strtoul(string_after(info, "\nCachedSqHead:"), NULL, 10) -
			     strtoul(string_after(info, "\nCachedCqTail:"), NULL, 10));
	for (const char *at = string_after(info, "\nPollList:"); *(at = string_after(at, " op="));
	     pending--)
		if (strtol(at, NULL, 10) != IORING_OP_POLL_ADD)
			return true;
	return pending != 0;
}

static void note_ring(struct descriptors *found, pid_t pid, const char *fd)
{
	CLEANUP(freep) char *name = string_format("fdinfo/%s", fd);
	CLEANUP(freep) char *info = NULL;
	const bool known = name && proc_read(pid, name, &info, NULL) == 0;

	if (!known || ring_is_busy(info))
		found->writer = "io_uring";
	if (!known || strtoul(string_after(info, "\nUserBufs:"), NULL, 10) > 0)
		found->has_buffers = true;
}

static bool is_device(DIR *fds, const char *fd)
{
	struct statx st;

	return statx(dirfd(fds), fd, AT_STATX_DONT_SYNC, STATX_TYPE, &st) == 0 &&
	       S_ISCHR(st.stx_mode);
}

/* A jail has its device nodes at paths of its own. */
static void note_descriptor(struct descriptors *found, pid_t pid, DIR *fds, const char *fd)
{
	char target[PATH_MAX] = "";

	if (readlinkat(dirfd(fds), fd, target, sizeof(target) - 1) < 0)
		return;
	if (string_starts(target, "anon_inode:kvm-vcpu"))
		found->has_vcpus = true;
	else if (strcmp(target, "anon_inode:[io_uring]") == 0)
		note_ring(found, pid, fd);
	else if (strstr(target, "/vhost-") && is_device(fds, fd))
		found->writer = "vhost";
	else if (strcmp(target, "anon_inode:[vfio-device]") == 0 ||
		 (strstr(target, "/vfio/") && is_device(fds, fd)))
		found->writer = "VFIO";
	found->pins_pages |= found->writer && strcmp(found->writer, "vhost") != 0;
}

/*
 * A stopped thread still shows the call that it was in: "NUMBER ARGUMENTS... STACK INSTRUCTION". A
 * thread of the kernel's own shows the call that started it, at no instruction.
 */
static bool runs_vcpu(pid_t thread)
{
	CLEANUP(freep) char *call = NULL;
	char *rest;

	if (proc_read(thread, "syscall", &call, NULL) < 0 || strtol(call, &rest, 10) != SYS_ioctl ||
	    strstr(call, " 0x0 0x0\n"))
		return false;
	rest = strchrnul(rest + 1, ' ');
	return (uint32_t)strtoull(rest, NULL, 16) == KVM_RUN;
}

static bool runs_guest(const struct frozen *process)
{
	for (size_t i = 0; i < process->threads.count; i++)
		if (runs_vcpu(process->threads.items[i]))
			return true;
	return false;
}

static int list_descriptors(pid_t pid, struct descriptors *found)
{
	CLEANUP(closedirp) DIR *fds = open_directory(AT_FDCWD, proc_path(pid, "fd").text);
	struct dirent *entry;

	if (!fds)
		return negative_errno();
	while (next_entry(fds, &entry) > 0)
		note_descriptor(found, pid, fds, entry->d_name);
	return 0;
}

bool device_io_has_buffers(pid_t pid)
{
	struct descriptors found = { 0 };

	return list_descriptors(pid, &found) == 0 && found.has_buffers;
}

bool device_io_pins_pages(const struct frozen *process)
{
	struct descriptors found = { 0 };

	return list_descriptors(process->pid, &found) < 0 || found.pins_pages;
}

int device_io_check(const struct frozen *process, struct layerfs_error *err)
{
	struct descriptors found = { 0 };
	int ret = list_descriptors(process->pid, &found);

	if (ret < 0)
		return error_cause(err, ret, "cannot list the files of process %d", process->pid);
	/* Without KVM, only a stop shows from outside that a guest is paused. */
	if (!found.writer || (found.has_vcpus ? !runs_guest(process) : process->was_stopped))
		return 0;
	return error_set(err, -EBUSY,
			 "%s may be writing to the memory of process %d; pause the guest through "
			 "its VMM%s, and try again",
			 found.writer, process->pid,
			 found.has_vcpus ? "" : ", stop the process with 'kill -STOP'");
}
