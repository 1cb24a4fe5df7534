#include "fs/stuck_vcpu.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "fs/daemon/log.h"
#include "support/cleanup.h"
#include "support/io.h"
#include "support/proc.h"
#include "support/text.h"

#define REMEMBERED 1021
/* Readahead for a guest that needs only a neighbour fails on a page once, not in such rounds. */
#define ROUNDS_OF_A_STUCK_VCPU 4
/* Without the kernel's turns, only their number tells them from a VMM's own retries. */
#define ROUNDS_IF_KERNEL_UNHEARD 256
/* A handler may let one pass, and count on the fault to recur. */
#define SIGNALS_BEFORE_KILL 10
#define ROUND_PAUSE_US 10000
#define VCPU_LINK "anon_inode:kvm-vcpu"

/* One thread's failures on one page. */
struct retries {
	uint64_t node_id, offset;
	pid_t thread;
	_Atomic unsigned rounds, signals;
	bool kernel_has_failed; /* since the thread last did */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct retries remembered[REMEMBERED];

static bool is_about(const struct retries *retries, uint64_t node_id, uint64_t offset)
{
	return retries->node_id == node_id && retries->offset == offset;
}

/* Returns whether any thread had failed on that page before. */
static bool note_kernel_failure(uint64_t node_id, uint64_t offset)
{
	LOCK_SCOPE(&lock);
	bool is_known = false;

	for (struct retries *at = remembered; at < remembered + REMEMBERED; at++)
		if (is_about(at, node_id, offset))
			is_known = at->kernel_has_failed = true;
	return is_known;
}

/* The kernel fails its own threads' requests unsent if its user has no ID in our namespace. */
static bool kernel_is_unheard(void)
{
	struct stat st;

	return stat("/proc", &st) == 0 && st.st_uid != 0;
}

static struct retries *find_or_add(pid_t thread, uint64_t node_id, uint64_t offset)
{
	struct retries *at;

	for (at = remembered; at < remembered + REMEMBERED; at++)
		if (at->thread == thread && is_about(at, node_id, offset))
			return at;
	/* At random: in turn, more threads than there is room for would all be forgotten. */
	at = &remembered[now_ns() % REMEMBERED];
	*at = (struct retries){ .thread = thread, .node_id = node_id, .offset = offset };
	return at;
}

/* Returns whether the thread has now had enough rounds. KVM makes it fail thrice in some. */
static bool note_thread_failure(pid_t thread, uint64_t node_id, uint64_t offset,
				struct retries **retries)
{
	bool is_unheard = kernel_is_unheard();
	LOCK_SCOPE(&lock);
	struct retries *at = *retries = find_or_add(thread, node_id, offset);

	return TAKE_VALUE(at->kernel_has_failed, is_unheard) &&
	       ++at->rounds >= (is_unheard ? ROUNDS_IF_KERNEL_UNHEARD : ROUNDS_OF_A_STUCK_VCPU);
}

/* Yama may keep this from an ordinary user. */
static bool is_outside_ioctl(pid_t thread)
{
	CLEANUP(freep) char *call = NULL;

	return proc_read(thread, "syscall", &call, NULL) == 0 &&
	       strtol(call, NULL, 10) != SYS_ioctl;
}

/* The KVM glue sets O_NONBLOCK on its vCPUs. It names the page itself, and spares other VMs. */
static bool is_stock_vcpu(pid_t thread, int fd_folder, const char *fd)
{
	CLEANUP(freep) char *info = NULL;
	char link[sizeof(VCPU_LINK)] = "", name[32];

	if (readlinkat(fd_folder, fd, link, sizeof(link) - 1) < 0 || strcmp(link, VCPU_LINK) != 0)
		return false;
	snprintf(name, sizeof(name), "fdinfo/%.16s", fd);
	return proc_read(thread, name, &info, NULL) == 0 &&
	       !(strtoul(string_after(info, "flags:"), NULL, 8) & O_NONBLOCK);
}

/* 1 if @thread runs a guest, 0 if not, or a negative errno. */
static int runs_guest(pid_t thread)
{
	CLEANUP(closedirp) DIR *fds = NULL;
	struct dirent *entry;

	if (is_outside_ioctl(thread))
		return 0;
	fds = open_directory(AT_FDCWD, proc_path(thread, "fd").text);
	if (!fds)
		return negative_errno();
	while (next_entry(fds, &entry) > 0)
		if (is_stock_vcpu(thread, dirfd(fds), entry->d_name))
			return 1;
	return 0;
}

/* The thread waits for our answer, so its ID is still its own. */
static void end_vm(pid_t thread, pid_t process, struct retries *retries, const char *cause)
{
	unsigned sent;
	int ret;

	/* It falls asleep meanwhile, and one that cannot be ended no longer takes a whole core. */
	usleep(ROUND_PAUSE_US);
	ret = runs_guest(thread);
	if (ret == 0)
		return;
	sent = retries->signals++;
	if (ret > 0 && kill(thread, sent < SIGNALS_BEFORE_KILL ? SIGBUS : SIGKILL) < 0)
		ret = negative_errno();

	if (sent == 0 && ret < 0)
		log_line(LOG_ERR, "cannot send SIGBUS to pid %d (%s), which waits for a repair: %s",
			 process, strerror(-ret), cause);
	else if (ret > 0 && (sent == 0 || sent == SIGNALS_BEFORE_KILL))
		log_line(LOG_ERR,
			 "sent %s to pid %d, whose guest needs a page that is not to be had: %s",
			 sent ? "SIGKILL" : "SIGBUS", process, cause);
}

bool stuck_vcpu_note_failure(const struct fuse_in_header *request, uint64_t offset,
			     const struct layerfs_error *cause)
{
	CLEANUP(freep) char *status = NULL;
	pid_t thread = (pid_t)request->pid;
	struct retries *retries;

	/* A kernel thread has no memory, and no ID in a container. */
	if (thread == 0 || proc_read(thread, "status", &status, NULL) < 0 ||
	    !strstr(status, "\nVmSize:"))
		return note_kernel_failure(request->nodeid, offset);

	if (note_thread_failure(thread, request->nodeid, offset, &retries))
		end_vm(thread, (pid_t)strtol(string_after(status, "\nTgid:"), NULL, 10), retries,
		       cause->message);
	return retries->rounds > 0;
}
