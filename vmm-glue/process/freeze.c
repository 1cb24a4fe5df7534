#include "vmm-glue/process/freeze.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/user.h>

#include "support/cleanup.h"
#include "support/error.h"
#include "support/io.h"
#include "support/proc.h"
#include "support/text.h"
#include "support/thread.h"

/* The threads that have stopped wait this long for one that is stuck in the kernel. */
#define STOP_SECONDS 5
#define LONGEST_PAUSE_US 2000U

struct thread_status {
	char state; /* as ps shows it; X once the thread is gone */
	pid_t tracer;
	size_t threads; /* of its process */
};

static struct thread_status status_of(pid_t pid, pid_t thread)
{
	CLEANUP(freep) char *text = NULL;
	char path[64];

	snprintf(path, sizeof(path), "/proc/%d/task/%d/status", pid, thread);
	if (read_whole_file(AT_FDCWD, path, MIB, &text, NULL) < 0)
		return (struct thread_status){ .state = 'X' };
	return (struct thread_status){
		.state = *string_after(text, "\nState:\t"),
		.tracer = (pid_t)strtol(string_after(text, "\nTracerPid:"), NULL, 10),
		.threads = strtoul(string_after(text, "\nThreads:"), NULL, 10),
	};
}

static bool has_ended(const struct thread_status *status)
{
	return status->state == 'Z' || status->state == 'X';
}

static int seize(struct frozen *process, pid_t thread, const struct thread_status *status,
		 struct layerfs_error *err)
{
	if (ptrace(PTRACE_SEIZE, thread, NULL, NULL) < 0) {
		const int cause = negative_errno();
		const struct thread_status now = status_of(process->pid, thread);

		if (has_ended(&now))
			return 0;
		/* It may be another capture, which will not take long. */
		if (now.tracer || status->tracer)
			return error_set(err, -EBUSY,
					 "process %d is being traced by %s (pid %d); detach that, "
					 "and try again",
					 process->pid, process_name(now.tracer).text, now.tracer);
		return error_cause(err, cause,
				   "cannot stop process %d, which takes the right to trace it "
				   "(CAP_SYS_PTRACE)",
				   process->pid);
	}
	ptrace(PTRACE_INTERRUPT, thread, NULL, NULL);
	process->was_stopped &= status->state == 'T';
	return array_push(&process->threads, thread) < 0 ? error_no_memory(err) : 0;
}

/* One pass over the threads. -EBUSY until it finds that all have stopped. */
static int stop_threads(struct frozen *process, struct layerfs_error *err)
{
	CLEANUP(closedirp)
	DIR *threads = open_directory(AT_FDCWD, proc_path(process->pid, "task").text);
	pid_t thread, late = process->pid;
	size_t still = 0, stopped = 0;

	while (threads && next_process(threads, &thread) > 0) {
		const struct thread_status status = status_of(process->pid, thread);
		const bool is_ours = status.tracer == gettid();
		int ret = is_ours || has_ended(&status) ? 0 : seize(process, thread, &status, err);

		if (ret < 0)
			return ret;
		stopped += is_ours && status.state == 't';
		/* Only these stay as they are: any other thread that has ended soon vanishes. */
		if ((is_ours && status.state == 't') ||
		    (status.state == 'Z' && (is_ours || thread == process->pid)))
			still++;
		else
			late = thread;
	}
	/* A listing can miss a thread while others end, and their count cannot. */
	if (still == status_of(process->pid, process->pid).threads)
		return stopped ? 0 : error_set(err, -ESRCH, "there is no process %d", process->pid);
	return error_set(err, -EBUSY,
			 "thread %d of process %d does not stop; it may be waiting for a disk, or "
			 "for a remote (see 'layerfs status')",
			 late, process->pid);
}

/* A mere stop ends these calls with EINTR, a socket's if it has a timeout. They now start again,
 * unless a handler runs. */
static void keep_waiting(pid_t thread)
{
#ifdef __x86_64__
	static const uint64_t calls[] = { SYS_epoll_wait,   SYS_epoll_pwait, SYS_epoll_pwait2,
					  SYS_semop,	    SYS_semtimedop,  SYS_rt_sigtimedwait,
					  SYS_io_getevents, SYS_read,	     SYS_readv,
					  SYS_recvfrom,	    SYS_recvmsg,     SYS_accept,
					  SYS_accept4,	    SYS_write,	     SYS_writev,
					  SYS_sendto,	    SYS_sendmsg };
	struct user_regs_struct regs;

	if (ptrace(PTRACE_GETREGS, thread, NULL, &regs) < 0 || (long)regs.rax != -EINTR)
		return;
	regs.rax = (uint64_t)-ERESTARTNOHAND;
	for (size_t i = 0; i < ARRAY_SIZE(calls); i++)
		if (regs.orig_rax == calls[i])
			ptrace(PTRACE_SETREGS, thread, NULL, &regs);
#else
	(void)thread;
#endif
}

struct tracer {
	pid_t pid;
	frozen_work work;
	void *context;
	struct layerfs_error *err;
	int result;
};

/* It neither waits for a thread, which would take its signal, nor detaches: it just ends. */
static void *trace(void *argument)
{
	struct tracer *tracer = argument;
	struct frozen process = { .pid = tracer->pid, .was_stopped = true };
	const uint64_t deadline = now_ns() + STOP_SECONDS * UINT64_C(1000000000);
	int ret;

	for (unsigned pause_us = 20;
	     (ret = stop_threads(&process, tracer->err)) == -EBUSY && now_ns() < deadline;
	     pause_us = MIN(2 * pause_us, LONGEST_PAUSE_US))
		usleep(pause_us);
	for (size_t i = 0; i < process.threads.count; i++)
		keep_waiting(process.threads.items[i]);
	tracer->result = ret < 0 ? ret : tracer->work(tracer->context, &process, tracer->err);
	free(process.threads.items);
	return NULL;
}

int process_while_frozen(pid_t pid, frozen_work work, void *context, struct layerfs_error *err)
{
	struct tracer tracer = { pid, work, context, err, 0 };
	sigset_t all, before;
	pthread_t thread;
	int ret;

	/* Ctrl-Z would keep the process stopped along with us. */
	sigfillset(&all);
	pthread_sigmask(SIG_BLOCK, &all, &before);
	ret = thread_start(&thread, trace, &tracer);
	if (ret == 0)
		pthread_join(thread, NULL);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return ret < 0 ? error_cause(err, ret, "cannot start a thread") : tracer.result;
}
