/* The progress bar: one line of standard error, redrawn by a thread of its own. */
#pragma once

#include <layerfs/common.h>

/* Shows nothing unless standard error is a terminal and the work turns out to be long. */
void progress_bar_start(const char *label);
layerfs_progress_fn progress_bar_update;
/* Erases the bar for good. Harmless without one. */
void progress_bar_stop(void);
/* Erases the bar until its next turn. Hold the lock of stderr from here to the end of your line. */
void progress_bar_erase(void);
