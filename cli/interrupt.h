/* A call that may take long: it shows its progress, and a signal stops it cleanly. */
#pragma once

#include "cli/command.h"
#include "cli/progress_bar.h"

/*
 * From here on SIGINT, SIGTERM and SIGHUP cancel @progress, and only a repeated one
 * kills. SIGPIPE is ignored. On a terminal a thread draws the bar: interruptible_end() before
 * printing a result. Not for a command that forks or execs.
 */
int interruptible_begin(const struct invocation *call, struct layerfs_progress **progress,
			struct layerfs_error *err);

/* Lets a signal kill at once again, for work that may block where it cannot be cancelled. */
void let_signals_kill(void);
/* Erases the bar, and lets signals act as they did before. Harmless if no work has begun. */
void interruptible_end(void);

/* The signal that cancelled the work, or 0. */
int interrupting_signal(void);
/* A shell ends its loop or its pipeline only for a child that the signal itself ended. */
void die_of(int number);
