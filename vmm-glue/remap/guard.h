/* Work that must not be cut short while it holds another process, however this one ends. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include <layerfs/common.h>

/*
 * Calls @work in a child, out of reach of what kills our session or our name, and of the OOM
 * killer. If we die, the child gets SIGTERM, which process_while_frozen() puts off until its work
 * is done.
 */
int guard_run(int (*work)(const void *context, struct layerfs_error *err), const void *context,
	      struct layerfs_error *err);

/* Where we may, has @thread (0 for this one) run before all others: a stopped process waits for it.
 */
void guard_hurry(pid_t thread, bool hurries);
