/* A flat file as a composed mapping sees it: ranges of its layers' files, and zeros. */
#pragma once

#include "layers/read/stack.h"

/* In pages. */
struct map_entry {
	uint64_t count;
	const struct layer *layer; /* NULL for zeros */
	uint32_t depth;		   /* of that layer in the stack */
	enum layer_view view;	   /* which of that layer's files */
	uint64_t source;	   /* where in that file; 0 for zeros */
};

/* One that starts at @page, which must lie within the file, and ends with its run or hole. */
struct map_entry map_entry_at(const struct stack *stack, uint64_t page);
/* The longest one that starts at @page. */
struct map_entry longest_map_entry_at(const struct stack *stack, uint64_t page);
