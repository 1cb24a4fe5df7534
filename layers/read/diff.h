/* Where two files differ, from their indexes alone. */
#pragma once

#include "layers/read/stack.h"

/*
 * Calls @visit for each longest range of pages that differ, in order, until it returns other than
 * 0. The shorter file counts as zeros past its end.
 */
int stack_diff(const struct stack *a, const struct stack *b,
	       int (*visit)(void *context, uint64_t page, uint64_t count), void *context,
	       const struct read_mode *mode, struct layerfs_error *err);
