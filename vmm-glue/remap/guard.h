/*
 * A process for work that must not be cut short while it holds a VMM, however this one ends. It has
 * neither our name nor our session, and the OOM killer passes over it. Where it can, it also leaves
 * our descendants, and our cgroup for the VMM's.
 */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include <layerfs/common.h>

struct guard {
	int lifeline; /* a socket to it */
	pid_t child;
};

/* Calls @work in a guard, with all signals blocked. Returns once that is out of reach. */
int guard_post(struct guard *guard, pid_t vmm, const char *name,
	       void (*work)(const void *context, int lifeline), const void *context,
	       struct layerfs_error *err);
/* Waits until it has ended. */
void guard_await(struct guard *guard);

/*
 * Returns what @work returns in a guard. If we die, that gets SIGTERM, which process_while_frozen()
 * puts off until its work is done.
 */
int guard_run(pid_t vmm, int (*work)(const void *context, struct layerfs_error *err),
	      const void *context, struct layerfs_error *err);

/* Where we may, has @thread (0 for this one) run before all others: a stopped process waits for it.
 */
void guard_hurry(pid_t thread, bool hurries);
