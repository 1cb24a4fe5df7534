/*
 * Holds all threads of another process still, as its tracer. The kernel lets them go on when the
 * tracer ends, so they do however this process ends, and no signal of theirs is lost.
 */
#pragma once

#include <sys/types.h>

#include <layerfs/common.h>

#include "support/array.h"

/* The kernel's own results of an interrupted call. */
#define ERESTARTSYS 512
#define ERESTARTNOINTR 513
#define ERESTARTNOHAND 514
#define ERESTART_RESTARTBLOCK 516

struct frozen {
	pid_t pid;
	ARRAY(pid_t) threads;
	bool was_stopped; /* by a signal; it stays so */
};

typedef int (*frozen_work)(void *context, const struct frozen *process, struct layerfs_error *err);

/* Calls @work, on a thread of its own. -EBUSY if the process does not stop in a few seconds. */
int process_while_frozen(pid_t pid, frozen_work work, void *context, struct layerfs_error *err);
