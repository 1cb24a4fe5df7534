#include "vmm-glue/remap/guard.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>

#include "support/cleanup.h"
#include "support/error.h"
#include "support/io.h"
#include "support/proc.h"
#include "support/text.h"

#define CGROUPS "/sys/fs/cgroup"
#define REAPED_WITHIN_SECONDS 5

/* The folder of @pid in the unified hierarchy. Returns whether it has one. */
static bool find_cgroup(pid_t pid, char folder[PATH_MAX])
{
	const char *root = access(CGROUPS "/cgroup.procs", F_OK) ? CGROUPS "/unified" : CGROUPS;
	CLEANUP(freep) char *text = NULL;
	const char *path;

	if (proc_read(pid, "cgroup", &text, NULL) < 0)
		return false;
	path = string_after(text, string_starts(text, "0::") ? "0::" : "\n0::");
	snprintf(folder, PATH_MAX, "%s%.*s", root, (int)strcspn(path, "\n"), path);
	return *path;
}

/* -1 if it is ours, which would still take milliseconds to join. */
static int open_other_cgroup(pid_t vmm)
{
	char ours[PATH_MAX], theirs[PATH_MAX];

	if (!find_cgroup(0, ours) || !find_cgroup(vmm, theirs) || strcmp(ours, theirs) == 0)
		return -1;
	return open(theirs, O_PATH | O_CLOEXEC);
}

static bool is_frozen(int cgroup)
{
	CLEANUP(freep) char *events = NULL;

	return read_whole_file(cgroup, "cgroup.events", KIB, &events, NULL) == 0 &&
	       strstr(events, "frozen 1");
}

static void try_to_set(int folder, const char *name, const char *value)
{
	CLEANUP(closep) int fd = openat(folder, name, O_WRONLY | O_CLOEXEC);

	write_all(fd, value, strlen(value));
}

/* pidof and pkill -f go by argv[0]. A program may have pointed that at a constant. */
static void rename_to(const char *name)
{
	const size_t len = strlen(program_invocation_name);
	CLEANUP(freep) char *padded = calloc(1, len + 1);

	prctl(PR_SET_NAME, name);
	if (padded)
		process_vm_writev(getpid(), &(struct iovec){ strncpy(padded, name, len), len }, 1,
				  &(struct iovec){ program_invocation_name, len }, 1, 0);
}

static bool is_dead_guard(pid_t pid)
{
	CLEANUP(freep) char *stat = NULL;

	return proc_read(pid, "stat", &stat, NULL) == 0 && strstr(stat, "-guard) Z ");
}

/* The first process of a container may not, and each guard would leave it one more zombie. */
static bool init_reaps_orphans(void)
{
	CLEANUP(freep) char *children = NULL;
	struct timespec now;
	size_t len;

	if (read_whole_file(AT_FDCWD, "/proc/1/task/1/children", MIB, &children, &len) < 0)
		return true;
	clock_gettime(CLOCK_BOOTTIME, &now);
	/* From the newest on. A blank follows each. */
	for (const char *gap; len && (gap = memrchr(children, ' ', len - 1));
	     len = (size_t)(gap - children) + 1) {
		const pid_t child = (pid_t)strtol(gap, NULL, 10);
		const time_t born = (time_t)process_start_time(child) / sysconf(_SC_CLK_TCK);

		if (!is_dead_guard(child))
			break;
		if (now.tv_sec - born >= REAPED_WITHIN_SECONDS)
			return false;
	}
	return true;
}

/*
 * Returns in the guard. Whoever lists our descendants may kill them much later, so its parent is an
 * orphan before it is born. That parent stays, to tell when all of the guard is gone.
 */
static void leave_family(int lifeline, bool as_orphan)
{
	if ((as_orphan && fork() != 0) || read(lifeline, &(char){ 0 }, 1) != 1)
		_exit(0);
	if (fork() == 0)
		return;
	dup2(lifeline, 0);
	close_range(1, ~0U, 0);
	wait(NULL);
	shutdown(0, SHUT_RDWR);
	_exit(0);
}

static void reap(struct guard *guard)
{
	if (guard->child > 0)
		TEMP_FAILURE_RETRY(waitpid(guard->child, NULL, 0));
	guard->child = 0;
}

int guard_post(struct guard *guard, pid_t vmm, const char *name,
	       void (*work)(const void *context, int lifeline), const void *context,
	       struct layerfs_error *err)
{
	const bool as_orphan = init_reaps_orphans();
	CLEANUP(closep) int cgroup = open_other_cgroup(vmm);
	sigset_t all, before;
	int ends[2];

	if (is_frozen(cgroup))
		return error_set(err, -EAGAIN, "process %d is in a frozen cgroup; thaw that first",
				 vmm);
	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
		return error_errno(err, "cannot start a process to watch over the guest");
	sigfillset(&all);
	pthread_sigmask(SIG_BLOCK, &all, &before);
	*guard = (struct guard){ .lifeline = ends[0], .child = fork() };
	if (guard->child == 0) {
		close(ends[0]);
		setsid();
		rename_to(name);
		signal(SIGCHLD, SIG_DFL);
		leave_family(ends[1], as_orphan);
		try_to_set(AT_FDCWD, "/proc/self/oom_score_adj", "-1000");
		try_to_set(cgroup, "cgroup.procs", "0");
		if (write(ends[1], "", 1) == 1)
			work(context, ends[1]);
		_exit(0);
	}
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	close(ends[1]);
	if (as_orphan)
		reap(guard);
	if (send(ends[0], "", 1, MSG_NOSIGNAL) == 1 && read_full(ends[0], &(char){ 0 }, 1) == 1)
		return 0;
	guard_await(guard);
	return error_set(err, -EAGAIN, "cannot start a process to watch over the guest");
}

void guard_await(struct guard *guard)
{
	read_full(guard->lifeline, &(char){ 0 }, 1);
	close(guard->lifeline);
	reap(guard);
}

struct errand {
	int (*work)(const void *context, struct layerfs_error *err);
	const void *context;
};

static void run_errand(const void *context, int lifeline)
{
	const struct errand *errand = context;
	struct layerfs_error outcome = { 0 };
	sigset_t term;

	if (fcntl(lifeline, F_SETOWN, getpid()) < 0 || fcntl(lifeline, F_SETSIG, SIGTERM) < 0 ||
	    fcntl(lifeline, F_SETFL, O_ASYNC) < 0 ||
	    poll(&(struct pollfd){ lifeline, POLLIN, 0 }, 1, 0) != 0)
		return;
	signal(SIGTERM, SIG_DFL);
	sigemptyset(&term);
	sigaddset(&term, SIGTERM);
	sigprocmask(SIG_UNBLOCK, &term, NULL);
	outcome.code = errand->work(errand->context, &outcome);
	write_all(lifeline, &outcome, sizeof(outcome));
}

int guard_run(pid_t vmm, int (*work)(const void *context, struct layerfs_error *err),
	      const void *context, struct layerfs_error *err)
{
	struct layerfs_error outcome;
	struct guard guard;
	int ret = guard_post(&guard, vmm, "remap-guard", run_errand,
			     &(struct errand){ work, context }, err);

	if (ret < 0)
		return ret;
	if (read_full(guard.lifeline, &outcome, sizeof(outcome)) != sizeof(outcome))
		error_set(&outcome, -ECANCELED, "the process that changes the mappings was killed");
	guard_await(&guard);
	if (outcome.code < 0 && err)
		*err = outcome;
	return outcome.code;
}

void guard_hurry(pid_t thread, bool hurries)
{
	sched_setscheduler(thread, hurries ? SCHED_FIFO : SCHED_OTHER,
			   &(struct sched_param){ hurries });
}
