#include "support/progress.h"

#include <stdlib.h>

int layerfs_progress_new(layerfs_progress_fn *report, void *context,
			 struct layerfs_progress **progress, struct layerfs_error *err)
{
	*progress = malloc(sizeof(**progress));
	if (!*progress)
		return error_no_memory(err);
	**progress = (struct layerfs_progress){ { .report = report, .context = context } };
	return 0;
}

void layerfs_progress_cancel(struct layerfs_progress *progress)
{
	progress->state.cancelled = true;
}

void layerfs_progress_free(struct layerfs_progress *progress)
{
	free(progress);
}
