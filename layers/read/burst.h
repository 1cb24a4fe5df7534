/*
 * A guest that starts cold faults all over a layer, and would wait for the disk each time. During
 * such a burst, a thread reads the file in large chunks around the faults, and shortly afterwards
 * takes them out of the page cache again. Thread-safe.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define BURST_REMEMBERED_CHUNKS 64

/* Of one open file. Start zeroed. */
struct burst {
	_Atomic uint64_t period, reads, chunks_added;
	_Atomic uint64_t chunks[BURST_REMEMBERED_CHUNKS];
};

/* Notes a read of @fd. True if it is part of a burst, which then sees to the file's cache. */
bool burst_note(struct burst *burst, int fd, uint64_t offset);
