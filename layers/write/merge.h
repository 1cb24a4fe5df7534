/*
 * Keeps a long chain of deltas short and small. Deltas that give about as many pages form a class,
 * as do those that are mostly overwritten. Once a class is full, the pages that it still gives
 * become one layer. Which deltas those are depends on the stack alone.
 */
#pragma once

#include "layers/write/writer.h"

/* Sets @merged to the bytes of @options->parent in fewer layers, or to NULL if no class is full. */
int merge_old_deltas(struct staging *staging, const struct writer_options *options,
		     struct stack **merged, struct layerfs_error *err);
