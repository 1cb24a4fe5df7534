/* The reads of one restore, in their order, and which of them were a guest's. Not thread-safe. */
#pragma once

#include "layers/read/stack.h"

/* One open file. */
struct trace_reader {
	const struct layer *layer; /* whose file it is, in a composed mapping; or NULL */
	bool is_prefetcher;
	bool has_huge_readahead; /* so only its reads of one page are wanted by anyone */
};

struct trace_read {
	uint32_t page, count;
	uint32_t reader : 31;
	uint32_t is_fault : 1; /* or a read(2) that is no longer than one */
};

/* Zeroed, it is empty. */
struct trace {
	ARRAY(struct trace_reader) readers;
	ARRAY(struct trace_read) reads;
	bool goes_on; /* so that what looks short may be the start of a scan */
};

/* Without memory, the read is left out. */
void trace_add(struct trace *trace, uint32_t reader, struct page_range pages, bool is_fault);
/* Of a trace that goes on. Returns 0 or -ENOMEM. Free @copy either way. */
int trace_copy(const struct trace *trace, struct trace *copy);
void trace_free(struct trace *trace);

enum touch {
	TOUCH_FAULT,
	TOUCH_READ_CALL,
	TOUCH_SCAN, /* a checksum, a backup or a migration */
	TOUCH_PREFETCH,
};

/* Calls @visit for each page that was read, by its number in @stack. Returns 0 or -ENOMEM. */
int trace_each(const struct trace *trace, const struct stack *stack,
	       void (*visit)(void *context, uint64_t page, enum touch touch), void *context);
