#ifdef __x86_64__

#include "vmm-glue/remap/tracee.h"

#include <sys/ptrace.h>

#include "support/cleanup.h"
#include "support/error.h"
#include "support/proc.h"
#include "support/text.h"

#define SYSCALL_BYTES 2
#define NO_CALL (-1ULL)
#define SYSCALL_STOP (SIGTRAP | 0x80)
#define SIGNAL_BIT(number) (UINT64_C(1) << ((number)-1))
#define STOP_SIGNALS                                                                               \
	(SIGNAL_BIT(SIGSTOP) | SIGNAL_BIT(SIGTSTP) | SIGNAL_BIT(SIGTTIN) | SIGNAL_BIT(SIGTTOU))

#define FAULT_SIGNALS                                                                              \
	(SIGNAL_BIT(SIGTRAP) | SIGNAL_BIT(SIGSEGV) | SIGNAL_BIT(SIGBUS) | SIGNAL_BIT(SIGILL) |     \
	 SIGNAL_BIT(SIGSYS))

static int trace(int request, pid_t thread, uint64_t address, void *data)
{
	return syscall(SYS_ptrace, request, thread, address, data) < 0 ? negative_errno() : 0;
}

static uint64_t status_field(pid_t thread, const char *name, int base)
{
	CLEANUP(freep) char *status = NULL;

	if (proc_read(thread, "status", &status, NULL) < 0)
		return 0;
	return strtoull(string_after(status, name), NULL, base);
}

/* Not by waitpid(), which takes the thread's signal, and never returns for a killed leader. */
static int await_stop(pid_t thread, siginfo_t *stop)
{
	static const struct timespec patience = { .tv_nsec = 10000000 };
	sigset_t child;

	sigemptyset(&child);
	sigaddset(&child, SIGCHLD);
	while (trace(PTRACE_GETSIGINFO, thread, 0, stop) < 0)
		if (sigtimedwait(&child, NULL, &patience) < 0 &&
		    (process_live_thread(thread) != thread ||
		     !status_field(thread, "\nVmSize:", 10)))
			return -ESRCH;
	return 0;
}

static int event_of(const siginfo_t *stop)
{
	return stop->si_code > 0 && (stop->si_code & 0xff) == stop->si_signo ? stop->si_code >> 8
									     : 0;
}

static bool is_syscall_stop(const siginfo_t *stop)
{
	return stop->si_signo == SIGTRAP && stop->si_code == SYSCALL_STOP;
}

void tracee_note_stops(struct tracee *thread)
{
	thread->owed_stops |= status_field(thread->id, "\nShdPnd:", 16) & STOP_SIGNALS;
}

void tracee_resend_stops(const struct tracee *thread)
{
	for (uint64_t owed = thread->owed_stops; owed; owed &= owed - 1)
		kill(thread->id, __builtin_ctzll(owed) + 1);
}

bool threads_are_stopping(const struct frozen *process)
{
	for (size_t i = 0; i < process->threads.count; i++) {
		siginfo_t stop;

		if (trace(PTRACE_GETSIGINFO, process->threads.items[i], 0, &stop) == 0 &&
		    SIGNAL_BIT(stop.si_signo) & STOP_SIGNALS)
			return true;
	}
	return false;
}

static bool ended_with(const struct user_regs_struct *regs, int code)
{
	return (long)regs->orig_rax >= 0 && (long)regs->rax == -code;
}

struct user_regs_struct registers_on_resuming(struct user_regs_struct regs)
{
	if (ended_with(&regs, ERESTART_RESTARTBLOCK))
		regs.rax = SYS_restart_syscall;
	else if (ended_with(&regs, ERESTARTSYS) || ended_with(&regs, ERESTARTNOINTR) ||
		 ended_with(&regs, ERESTARTNOHAND))
		regs.rax = regs.orig_rax;
	else
		return regs;
	regs.rip -= SYSCALL_BYTES;
	return regs;
}

static int set_options(struct tracee *thread, pid_t pid, struct layerfs_error *err)
{
	int ret;

	thread->options = PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACECLONE;
	if (status_field(thread->id, "\nSeccomp:", 10))
		thread->options |= PTRACE_O_SUSPEND_SECCOMP;
	ret = trace(PTRACE_SETOPTIONS, thread->id, 0, pointer_to((uint64_t)thread->options));
	if (ret == -EPERM || ret == -EINVAL)
		return error_set(err, -EPERM,
				 "process %d has a seccomp filter; to work through that takes "
				 "CAP_SYS_ADMIN, no filter on layerfs itself, and a kernel with "
				 "CONFIG_CHECKPOINT_RESTORE",
				 pid);
	return ret < 0 ? error_cause(err, ret, "cannot trace process %d", pid) : 0;
}

int tracee_choose(const struct frozen *process, uint64_t stub, size_t len, struct tracee *thread,
		  struct layerfs_error *err)
{
	for (size_t i = 0; i < process->threads.count; i++) {
		const pid_t id = process->threads.items[i];
		struct user_regs_struct regs;

		/* A thread of the kernel's own is at no instruction. */
		if (trace(PTRACE_GETREGS, id, 0, &regs) < 0 || regs.rip == 0)
			continue;
		if (regs.rip - stub < len)
			return error_set(err, -EBUSY,
					 "process %d has not run since a remap of it was killed; "
					 "let it run, and try again",
					 process->pid);
		/* One that is in a call is in no restartable sequence. */
		if (!thread->id || (thread->regs.orig_rax == NO_CALL && regs.orig_rax != NO_CALL))
			*thread = (struct tracee){ .id = id, .regs = regs };
	}
	if (!thread->id)
		return error_set(err, -ESRCH, "there is no process %d", process->pid);
	return set_options(thread, process->pid, err);
}

static int set_mask(const struct tracee *thread, uint64_t mask)
{
	return trace(PTRACE_SETSIGMASK, thread->id, sizeof(mask), &mask);
}

/* Which signal to resume the thread with. One that it has blocked by then goes back in the queue.
 */
static int defer_signal(struct tracee *thread, const siginfo_t *stop, uint64_t *mask)
{
	if (event_of(stop) || is_syscall_stop(stop))
		return 0;
	thread->owed_stops |= SIGNAL_BIT(stop->si_signo) & SIGNAL_BIT(SIGSTOP);
	if (stop->si_signo == SIGSTOP ||
	    (stop->si_signo == SIGCONT && TAKE_VALUE(thread->swallows_cont, false)))
		return 0;
	*mask |= SIGNAL_BIT(stop->si_signo);
	set_mask(thread, *mask);
	return stop->si_signo;
}

/* From any stop to the entry of a call, and on to its exit. */
static int run_through_call(struct tracee *thread, uint64_t *mask)
{
	siginfo_t stop;
	int ret = await_stop(thread->id, &stop);

	for (int passed = 0; ret == 0 && passed < 2; passed += is_syscall_stop(&stop)) {
		const int number = defer_signal(thread, &stop, mask);
		unsigned long child;

		if (event_of(&stop) == PTRACE_EVENT_CLONE &&
		    trace(PTRACE_GETEVENTMSG, thread->id, 0, &child) == 0)
			thread->child = (pid_t)child;
		ret = trace(PTRACE_SYSCALL, thread->id, 0, pointer_to((uint64_t)number));
		if (ret == 0)
			ret = await_stop(thread->id, &stop);
	}
	return ret;
}

long tracee_call(struct tracee *thread, uint64_t address, const struct system_call *call)
{
	struct user_regs_struct regs = thread->regs;
	uint64_t own_mask = 0, mask;
	int ret = trace(PTRACE_GETSIGMASK, thread->id, sizeof(own_mask), &own_mask);

	/* Only the tracer can put a mask back, so it stays as it is unless a signal comes. */
	mask = own_mask & ~(thread->swallows_cont ? SIGNAL_BIT(SIGCONT) : 0);
	if (ret == 0 && mask != own_mask)
		ret = set_mask(thread, mask);
	while (ret == 0) {
		regs.rip = address;
		regs.orig_rax = NO_CALL;
		regs.rax = call->number;
		regs.rdi = call->arguments[0];
		regs.rsi = call->arguments[1];
		regs.rdx = call->arguments[2];
		regs.r10 = call->arguments[3];
		ret = trace(PTRACE_SETREGS, thread->id, 0, &regs);
		if (ret == 0)
			ret = run_through_call(thread, &mask);
		if (ret == 0)
			ret = trace(PTRACE_GETREGS, thread->id, 0, &regs);
		if (!ended_with(&regs, ERESTARTNOINTR))
			break;
	}
	trace(PTRACE_SETREGS, thread->id, 0, &thread->regs);
	if (mask != own_mask)
		set_mask(thread, own_mask);
	return ret ?: (long)regs.rax;
}

int tracee_adopt_child(const struct tracee *thread, struct tracee *child)
{
	int ret = await_stop(thread->child, &(siginfo_t){ 0 });

	*child = (struct tracee){ .id = thread->child,
				  .options = thread->options | PTRACE_O_EXITKILL };
	if (ret == 0)
		ret = trace(PTRACE_SETOPTIONS, child->id, 0, pointer_to((uint64_t)child->options));
	return ret;
}

int tracee_run_to_trap(struct tracee *child, struct user_regs_struct *regs)
{
	siginfo_t stop = { 0 };
	int ret;

	regs->orig_rax = NO_CALL;
	ret = trace(PTRACE_SETREGS, child->id, 0, regs);
	while (ret == 0 && (stop.si_code <= 0 || event_of(&stop) ||
			    !(SIGNAL_BIT(stop.si_signo) & FAULT_SIGNALS))) {
		ret = trace(PTRACE_CONT, child->id, 0, NULL);
		if (ret == 0)
			ret = await_stop(child->id, &stop);
	}
	if (ret == 0 && stop.si_signo != SIGTRAP)
		return -EFAULT;
	return ret ?: trace(PTRACE_GETREGS, child->id, 0, regs);
}

#endif
