/* How far long work has come, and a way to stop it. Every @progress may be NULL. */
#pragma once

#include <stdatomic.h>

#include "support/error.h"

struct progress {
	_Atomic uint64_t done;	/* bytes */
	_Atomic uint64_t total; /* bytes known so far; less than @done for a pipe */
	atomic_bool cancelled;	/* a signal handler may set it */
	layerfs_progress_fn *report;
	void *context;
};

struct layerfs_progress {
	struct progress state;
};

/* Returns -ECANCELED once the work should stop. */
static inline int progress_advance(struct progress *progress, uint64_t bytes,
				   struct layerfs_error *err)
{
	if (!progress)
		return 0;
	progress->done += bytes;
	if (progress->report)
		progress->report(progress->context, progress->done, progress->total);
	return progress->cancelled ? error_set(err, -ECANCELED, "interrupted") : 0;
}

static inline void progress_expect(struct progress *progress, uint64_t bytes)
{
	if (progress)
		progress->total += bytes;
	progress_advance(progress, 0, NULL);
}
