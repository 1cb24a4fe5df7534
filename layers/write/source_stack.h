/* The checked pages of a stack as a source, for flatten, compress, export and verify. */
#pragma once

#include "layers/read/stack.h"
#include "layers/write/source.h"

struct stack_source_options {
	const struct stack
		*base;		 /* leave out the pages that equal its pages; else those of zeros */
	const bool *only_layers; /* in place of that: all that these give, zeros too */
	bool demand_checksums;	 /* see reader_demand_checksums() */
};

/* Of the first @length bytes of @stack, which must outlive it. @options may be NULL. */
int stack_source_new(const struct stack *stack, uint64_t length,
		     const struct stack_source_options *options, struct page_source **source,
		     struct layerfs_error *err);
