/*
 * The one way into a partial copy. Bytes are held outside it until a chunk is whole and has been
 * checked, so that wrong ones are never written, whenever the process ends.
 */
#pragma once

#include "layers/lazy/copy/chunk_check.h"
#include "layers/lazy/copy/spill_buffer.h"

/* For one thread. Set the first three, and zero the rest. */
struct chunk_writer {
	const struct partial *partial;
	struct reverse_table *reverse; /* NULL to judge frames by their checksums */
	bool rechecks; /* the bytes are the copy's own: drop the wrong ones, write none */

	uint64_t wrong_chunks;
	uint64_t bytes_not_kept; /* for want of room, which @failure explains */
	int failure;

	struct section held;
	uint64_t hold_until;
	struct spill_buffer buffer;
	struct frame_checker *checker;
	uint64_t unsynced;
};

/* Takes bytes of the layer's file, out of a stream that ends at @stream_end or before. */
void chunk_writer_add(struct chunk_writer *writer, const uint8_t *bytes, struct section range,
		      uint64_t stream_end);
/* The same for @range of the file @fd. What cannot be read is taken for zeros. */
void chunk_writer_add_file(struct chunk_writer *writer, int fd, struct section range);
/* Keeps the right chunks among the bytes that are still held, and forgets the rest. */
void chunk_writer_flush(struct chunk_writer *writer);
/* Flushes it, too. Its counts stay. */
void chunk_writer_destroy(struct chunk_writer *writer);

/* Checks the copy's chunks in @range again, and drops the wrong ones. Returns how many.
 * Frames must lie wholly within it.
 */
uint64_t chunks_recheck(const struct partial *partial, struct reverse_table *reverse,
			struct section range);
