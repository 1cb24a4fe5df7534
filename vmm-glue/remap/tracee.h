/* Runs a frozen x86-64 thread for a moment. SIGCHLD must be blocked, and have its default action.
 */
#pragma once

#include <signal.h>
#include <sys/user.h>

#include "vmm-glue/compose/kernel.h"
#include "vmm-glue/process/freeze.h"

struct tracee {
	pid_t id;
	struct user_regs_struct regs; /* its own, which it has again after each call */
	long options;
	pid_t child;	     /* the last that it has cloned */
	bool swallows_cont;  /* the next SIGCONT is our own doing */
	uint64_t owed_stops; /* signals that were held back or withdrawn, a bit for each */
};

/*
 * Picks a thread, and suspends its seccomp filter for as long as it is traced. -EBUSY if any is
 * still in the @len bytes of code at @stub.
 */
int tracee_choose(const struct frozen *process, uint64_t stub, size_t len, struct tracee *thread,
		  struct layerfs_error *err);
/* Returns the result of @call, of four arguments at most. @address has a syscall instruction. */
long tracee_call(struct tracee *thread, uint64_t address, const struct system_call *call);

/* Waits for the child that @thread has cloned, which from then on dies with its tracer. */
int tracee_adopt_child(const struct tracee *thread, struct tracee *child);
/* Runs such a child from @regs to a breakpoint, and sets @regs. It gets no signals. */
int tracee_run_to_trap(struct tracee *child, struct user_regs_struct *regs);

/* What the kernel makes of @regs when no handler runs: an interrupted call starts again. */
struct user_regs_struct registers_on_resuming(struct user_regs_struct regs);
/* Whether a signal has stopped the process, or is about to. */
bool threads_are_stopping(const struct frozen *process);
/* SIGCONT withdraws them. So note those that are pending before one, and send them after it. */
void tracee_note_stops(struct tracee *thread);
void tracee_resend_stops(const struct tracee *thread);
