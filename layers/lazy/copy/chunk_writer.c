#include "layers/lazy/copy/chunk_writer.h"

#include <fcntl.h>

#include "support/io.h"

#define BATCH_BYTES (256 * KIB)
#define WRITEBACK_BYTES (4 * MIB)

static bool is_held(const struct chunk_writer *writer, struct section range)
{
	return range.size && range.offset >= writer->held.offset &&
	       section_end(range) <= section_end(writer->held);
}

static const uint8_t *held_at(const struct chunk_writer *writer, uint64_t offset)
{
	return writer->buffer.bytes + (offset - writer->held.offset);
}

static void keep(struct chunk_writer *writer, struct section chunks)
{
	int ret = partial_write(writer->partial, held_at(writer, chunks.offset), chunks);

	if (ret < 0) {
		writer->failure = ret;
		writer->bytes_not_kept += chunks.size;
	}
	/* The disk may as well work while the network does. */
	writer->unsynced += chunks.size;
	if (writer->unsynced >= WRITEBACK_BYTES) {
		sync_file_range(writer->partial->fd, 0, (off_t)section_end(chunks),
				SYNC_FILE_RANGE_WRITE);
		writer->unsynced = 0;
	}
}

static void carry_out(struct chunk_writer *writer, struct section chunks, enum verdict verdict)
{
	if (chunks.size == 0)
		return;
	if (verdict == VERDICT_RIGHT && !writer->rechecks)
		keep(writer, chunks);
	if (verdict == VERDICT_WRONG && writer->rechecks)
		partial_drop(writer->partial, chunks);
	writer->wrong_chunks += verdict == VERDICT_WRONG;
}

static bool awaits_verdict(const struct chunk_writer *writer, struct section chunk)
{
	return is_held(writer, chunk) && partial_has(writer->partial, chunk) == writer->rechecks;
}

static void flush_index(struct chunk_writer *writer)
{
	const struct partial *partial = writer->partial;
	const struct layer_header *header = &partial->header;
	uint64_t end = MIN(section_end(writer->held), header->leaves.offset);

	if (awaits_verdict(writer, header->leaves))
		carry_out(writer, header->leaves,
			  chunk_check_leaves(header, held_at(writer, header->leaves.offset)));
	for (uint64_t at = MAX(writer->held.offset, header->index.offset); at < end;) {
		const struct section block = partial_chunk_at(partial, at);

		if (awaits_verdict(writer, block))
			carry_out(writer, block,
				  chunk_check_index_block(partial, held_at(writer, block.offset),
							  block));
		at = section_end(block);
	}
}

/* They replace those that are here, since only their frames can show that tables were forged. */
static void flush_tables(struct chunk_writer *writer)
{
	const struct layer_header *header = &writer->partial->header;
	const struct section tables = layer_tables(header);

	if (is_held(writer, tables))
		carry_out(writer, tables,
			  chunk_check_tables(header, held_at(writer, tables.offset)));
}

static bool can_judge_frames(const struct chunk_writer *writer)
{
	return writer->reverse ? reverse_table_load(writer->reverse, writer->partial)
			       : partial_has(writer->partial, writer->partial->header.frame_table);
}

/* Neighbours that are right go into the copy in one write. */
static void judge_frames(struct chunk_writer *writer, struct section range)
{
	const struct section first = partial_chunk_at(writer->partial, range.offset);
	uint64_t at = first.offset < range.offset ? section_end(first) : range.offset, number;
	uint64_t end = MIN(section_end(range), section_end(writer->held));
	struct frame_verdict verdicts[MAX_FRAME_VERDICTS];
	struct section right = { at, 0 };
	size_t count = 1;

	if (!partial_find_frame(writer->partial, at, &number))
		return;
	for (; at < end && count > 0; number += count) {
		count = chunk_check_frames(writer->checker, held_at(writer, at),
					   (struct section){ at, end - at }, number, verdicts);
		for (size_t i = 0; i < count; i++) {
			at = section_end(verdicts[i].frame);
			if (verdicts[i].verdict == VERDICT_RIGHT) {
				right.size = at - right.offset;
				continue;
			}
			carry_out(writer, right, VERDICT_RIGHT);
			carry_out(writer, verdicts[i].frame, verdicts[i].verdict);
			right = (struct section){ at, 0 };
		}
	}
	carry_out(writer, right, VERDICT_RIGHT);
}

static void flush_frames(struct chunk_writer *writer)
{
	const struct section frames = writer->partial->header.frames;
	uint64_t start = MAX(writer->held.offset, frames.offset);
	uint64_t end = MIN(section_end(writer->held), section_end(frames));

	if (start >= end || !can_judge_frames(writer))
		return;
	if (!writer->checker)
		writer->checker = frame_checker_new(writer->partial, writer->reverse);
	if (!writer->checker)
		writer->failure = -ENOMEM;
	else if (writer->rechecks ||
		 !partial_has(writer->partial, (struct section){ start, end - start }))
		judge_frames(writer, (struct section){ start, end - start });
}

void chunk_writer_flush(struct chunk_writer *writer)
{
	if (writer->held.size && writer->buffer.bytes) {
		flush_index(writer);
		flush_tables(writer);
		flush_frames(writer);
	}
	writer->held = (struct section){ 0 };
	writer->hold_until = 0;
}

/* How far the stream must get before the chunk at @offset can be judged. */
static uint64_t horizon(const struct chunk_writer *writer, uint64_t offset, uint64_t stream_end)
{
	const struct partial *partial = writer->partial;
	const struct layer_header *header = &partial->header;
	uint64_t frames_end = section_end(header->frames);

	if (offset < frames_end) {
		if (stream_end > frames_end &&
		    !(can_judge_frames(writer) && partial_has(partial, header->index)))
			return stream_end;
		offset = MIN(offset + BATCH_BYTES, frames_end) - 1;
	} else if (offset < header->leaves.offset && stream_end > header->leaves.offset) {
		return stream_end;
	}
	return MIN(section_end(partial_chunk_at(partial, offset)), stream_end);
}

void chunk_writer_add(struct chunk_writer *writer, const uint8_t *bytes, struct section range,
		      uint64_t stream_end)
{
	if (range.offset != section_end(writer->held))
		chunk_writer_flush(writer);
	for (uint64_t at = range.offset, len; at < section_end(range); at += len) {
		if (writer->held.size == 0) {
			int ret;

			writer->held.offset = at;
			writer->hold_until = horizon(writer, at, stream_end);
			ret = spill_buffer_reserve(&writer->buffer, writer->partial->store,
						   writer->hold_until - at);
			writer->failure = ret < 0 ? ret : writer->failure;
		}
		len = MIN(section_end(range), writer->hold_until) - at;
		if (writer->buffer.bytes)
			memcpy(writer->buffer.bytes + writer->held.size,
			       bytes + (at - range.offset), len);
		else
			writer->bytes_not_kept += len;
		writer->held.size += len;
		if (at + len == writer->hold_until)
			chunk_writer_flush(writer);
	}
}

void chunk_writer_add_file(struct chunk_writer *writer, int fd, struct section range)
{
	uint8_t buf[64 * KIB];

	for (uint64_t at = range.offset; at < section_end(range); at += sizeof(buf)) {
		size_t len = (size_t)MIN(sizeof(buf), section_end(range) - at);

		if (pread_exact(fd, buf, len, at) < 0)
			memset(buf, 0, len);
		chunk_writer_add(writer, buf, (struct section){ at, len }, section_end(range));
	}
}

void chunk_writer_destroy(struct chunk_writer *writer)
{
	chunk_writer_flush(writer);
	spill_buffer_free(&writer->buffer);
	frame_checker_free(TAKE_PTR(writer->checker));
}

static bool overlap(struct section a, struct section b)
{
	return MAX(a.offset, b.offset) < MIN(section_end(a), section_end(b));
}

uint64_t chunks_recheck(const struct partial *partial, struct reverse_table *reverse,
			struct section range)
{
	const struct layer_header *header = &partial->header;
	const struct section tables = layer_tables(header);
	struct chunk_writer writer = { partial, reverse, .rechecks = true };

	/* Each is judged by those before it. */
	if (overlap(range, header->leaves))
		chunk_writer_add_file(&writer, partial->fd, header->leaves);
	for (uint64_t at = MAX(range.offset, header->index.offset);
	     at < MIN(section_end(range), header->leaves.offset);) {
		const struct section block = partial_chunk_at(partial, at);

		if (partial_has(partial, block))
			chunk_writer_add_file(&writer, partial->fd, block);
		at = section_end(block);
	}
	if (overlap(range, tables) && partial_has(partial, header->page_table))
		chunk_writer_add_file(&writer, partial->fd, tables);
	if (overlap(range, header->frames)) {
		range.size = MIN(range.size, section_end(header->frames) - range.offset);
		chunk_writer_add_file(&writer, partial->fd, range);
	}
	chunk_writer_destroy(&writer);
	return writer.wrong_chunks;
}
