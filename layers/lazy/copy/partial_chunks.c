/* The bytes of a partial copy, and its map of which chunks are there. */
#include <fcntl.h>

#include "layers/lazy/copy/partial.h"
#include "support/bytes.h"
#include "support/io.h"

#define MARKS_AT_ONCE ((size_t)2048)
#define ENTRIES_AT_ONCE ((size_t)256)

/* Those from @first to before @end. */
struct chunk_run {
	uint64_t first, end;
};

/* A map that cannot be read says that nothing is here. */
static void read_marks(const struct partial *partial, uint8_t *marks, size_t count, uint64_t first)
{
	if (pread_exact(partial->fd, marks, count, partial_map(&partial->header).offset + first) <
	    0)
		memset(marks, 0, count);
}

static int write_marks(const struct partial *partial, struct chunk_run run, bool here)
{
	uint8_t marks[MARKS_AT_ONCE];
	int ret = 0;

	memset(marks, here, sizeof(marks));
	for (uint64_t at = run.first; ret == 0 && at < run.end; at += MARKS_AT_ONCE)
		ret = pwrite_all(partial->fd, marks, (size_t)MIN(MARKS_AT_ONCE, run.end - at),
				 partial_map(&partial->header).offset + at);
	return ret;
}

/* The first chunk from @first that is @here, or is not; @end if there is none. */
static uint64_t find_mark(const struct partial *partial, uint64_t first, uint64_t end, bool here)
{
	uint8_t marks[MARKS_AT_ONCE];

	for (uint64_t at = first; at < end; at += MARKS_AT_ONCE) {
		size_t count = (size_t)MIN(MARKS_AT_ONCE, end - at);

		read_marks(partial, marks, count, at);
		for (size_t i = 0; i < count; i++)
			if ((marks[i] == 1) == here)
				return at + i;
	}
	return end;
}

/* Of a damaged frame table this gives a wrong place, but one within the frames. */
static uint64_t chunk_start(const struct partial *partial, uint64_t chunk)
{
	const struct layer_header *header = &partial->header;
	const struct partial_chunks chunks = partial_chunks(header);
	uint8_t entry[sizeof(uint64_t)] = { 0 };

	if (chunk >= chunks.tables)
		return chunk < chunks.end ? header->page_table.offset : header->file_size;
	if (chunk == chunks.leaves)
		return header->leaves.offset;
	if (chunk >= chunks.index)
		return header->index.offset + (chunk - chunks.index) * TERRAPIN_BLOCK_BYTES;
	pread_exact(partial->fd, entry, sizeof(entry),
		    header->frame_table.offset + chunk * FRAME_ENTRY_BYTES);
	return MIN(MAX(load_le(entry, sizeof(entry)), header->frames.offset), header->index.offset);
}

/* Searches the frame table, by turns where @offset is likely to be and in the middle. */
static bool find_frame(const struct partial *partial, uint64_t offset, uint64_t low,
		       uint64_t *number)
{
	const struct layer_header *header = &partial->header;
	uint64_t count = partial_chunks(header).index, high = count;
	uint64_t low_offset = header->frames.offset, high_offset = header->index.offset;
	uint8_t entries[ENTRIES_AT_ONCE][FRAME_ENTRY_BYTES];

	for (unsigned step = low > 0 ? 0 : 1; low < high; step++) {
		double share = step % 2 ? (double)(offset - low_offset) /
						  (double)(high_offset - low_offset)
					: 0.5 * (step > 0);
		uint64_t guess = (uint64_t)(share * (double)(high - low));
		uint64_t first = low + guess - MIN(guess, ENTRIES_AT_ONCE / 2);
		size_t len = (size_t)MIN(ENTRIES_AT_ONCE, high - first), at = 0;
		struct frame_entry frame;

		if (pread_exact(partial->fd, entries, len * FRAME_ENTRY_BYTES,
				header->frame_table.offset + first * FRAME_ENTRY_BYTES) < 0)
			return false;
		while (at < len && load_le(entries[at], 8) <= offset)
			at++;
		if (at == 0) {
			high = first;
			high_offset = load_le(entries[0], 8);
			continue;
		}
		*number = first + at - 1;
		low = *number + 1;
		if (frame_entry_decode(entries[at - 1], header, header->frame_pages, &frame, NULL) <
		    0)
			return false;
		low_offset = frame.offset;
		if (offset - frame.offset < frame.size)
			return true;
		if (at < len)
			return false;
	}
	return false;
}

/* The chunk that holds @offset, which is not before number @low. False if no table tells. */
static bool find_chunk(const struct partial *partial, uint64_t offset, uint64_t low,
		       uint64_t *chunk)
{
	const struct layer_header *header = &partial->header;
	const struct partial_chunks chunks = partial_chunks(header);

	if (offset < header->index.offset)
		return find_frame(partial, offset, low, chunk);
	if (offset < header->leaves.offset)
		*chunk = chunks.index + (offset - header->index.offset) / TERRAPIN_BLOCK_BYTES;
	else
		*chunk = offset < header->page_table.offset ? chunks.leaves : chunks.tables;
	return true;
}

/* The header is always here, and in no chunk. */
static struct section clip(const struct partial *partial, struct section range)
{
	uint64_t start = MAX(range.offset, LAYER_HEADER_BYTES);
	uint64_t end = MIN(section_end(range), partial->header.file_size);

	return (struct section){ start, end > start ? end - start : 0 };
}

/* The chunks that touch the clipped @range. False if they leave out frames that it cannot find. */
static bool find_run(const struct partial *partial, struct section range, struct chunk_run *run)
{
	const struct layer_header *header = &partial->header;
	const uint64_t frames = partial_chunks(header).index;
	uint64_t first = 0, last = frames - 1;
	bool has_first = range.offset == header->frames.offset ||
			 find_chunk(partial, range.offset, 0, &first);
	bool has_last = section_end(range) == header->index.offset ||
			find_chunk(partial, section_end(range) - 1, has_first ? first : 0, &last);

	run->first = has_first && has_last ? first : frames;
	run->end = has_last ? MAX(last + 1, run->first) : frames;
	return has_first && has_last;
}

bool partial_find_frame(const struct partial *partial, uint64_t offset, uint64_t *number)
{
	return offset >= LAYER_HEADER_BYTES && offset < partial->header.index.offset &&
	       find_frame(partial, offset, 0, number);
}

struct section partial_chunk_at(const struct partial *partial, uint64_t offset)
{
	uint64_t chunk, start, end;

	if (clip(partial, (struct section){ offset, 1 }).size == 0 ||
	    !find_chunk(partial, offset, 0, &chunk))
		return (struct section){ offset, 1 };
	start = MIN(chunk_start(partial, chunk), offset);
	end = MAX(chunk_start(partial, chunk + 1), offset + 1);
	return (struct section){ start, end - start };
}

static bool has_tables(const struct partial *partial)
{
	const struct partial_chunks chunks = partial_chunks(&partial->header);

	return find_mark(partial, chunks.tables, chunks.end, false) == chunks.end;
}

struct section partial_next_missing(const struct partial *partial, struct section range)
{
	const struct section none = { section_end(range), 0 }, wanted = clip(partial, range);
	const uint64_t frames = partial_chunks(&partial->header).index;
	uint64_t start = wanted.offset, end;
	struct chunk_run run;

	if (wanted.size == 0)
		return none;
	if (find_run(partial, wanted, &run) && (run.first >= frames || has_tables(partial))) {
		run.first = find_mark(partial, run.first, run.end, false);
		if (run.first == run.end)
			return none;
		start = chunk_start(partial, run.first++);
	} else if (section_end(wanted) <= partial->header.index.offset) {
		return wanted;
	} else {
		run.first = frames;
	}
	end = chunk_start(partial, find_mark(partial, run.first, run.end, true));
	if (start >= section_end(wanted) || end <= MAX(start, wanted.offset))
		return wanted;
	return (struct section){ start, end - start };
}

int partial_list_missing(const struct partial *partial, struct section range, section_list *runs)
{
	for (uint64_t at = range.offset, end = section_end(range); at < end;) {
		struct section run =
			partial_next_missing(partial, (struct section){ at, end - at });

		if (run.size && array_push(runs, run) < 0)
			return -ENOMEM;
		at = section_end(run);
	}
	return 0;
}

int partial_read(const struct partial *partial, void *buf, size_t len, uint64_t offset,
		 struct layerfs_error *err)
{
	uint64_t size = partial->header.file_size;

	if (offset > size || len > size - offset)
		return error_set(err, -EBADMSG, "a read passes the end of its file");
	if (offset + len <= LAYER_HEADER_BYTES) {
		memcpy(buf, partial->header_bytes + offset, len);
		return 0;
	}
	if (partial_has(partial, (struct section){ offset, len })) {
		int ret = pread_exact(partial->fd, buf, len, offset);

		/* As damage, so that it is dropped and fetched again. */
		return ret < 0 ? error_set(err, -EBADMSG, "cannot read its copy: %s",
					   strerror(-ret))
			       : 0;
	}
	if (partial_is_superseded(partial))
		return error_set(err, -EBADMSG, "its partial copy has been replaced");
	return error_set(err, -EREMOTE, "that part has not been fetched; 'layerfs pull' does that");
}

int partial_reserve(const struct partial *partial, struct section range)
{
	if (partial->fd < 0)
		return partial->fd;
	if (fallocate(partial->fd, FALLOC_FL_KEEP_SIZE, (off_t)range.offset, (off_t)range.size) < 0)
		return errno == ENOSPC || errno == EDQUOT || errno == EBADF ? -errno : 0;
	return 0;
}

int partial_write(const struct partial *partial, const void *bytes, struct section chunks)
{
	struct chunk_run run;
	int ret;

	if (partial->fd < 0)
		return partial->fd;
	/* The tables have been dropped meanwhile. */
	if (!find_run(partial, chunks, &run))
		return 0;
	ret = pwrite_all(partial->fd, bytes, (size_t)chunks.size, chunks.offset);
	return ret < 0 ? ret : write_marks(partial, run, true);
}

void partial_drop(const struct partial *partial, struct section range)
{
	const struct section wanted = clip(partial, range);
	struct chunk_run run;
	uint64_t start, end;

	if (wanted.size == 0)
		return;
	find_run(partial, wanted, &run);
	start = chunk_start(partial, run.first);
	end = chunk_start(partial, run.end);
	/* Only where there are marks: writing over a hole in the map would take space. */
	for (uint64_t at = run.first; (at = find_mark(partial, at, run.end, true)) < run.end;) {
		const struct chunk_run marked = { at, find_mark(partial, at + 1, run.end, false) };

		write_marks(partial, marked, false);
		at = marked.end;
	}
	if (end > start)
		fallocate(partial->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)start,
			  (off_t)(end - start));
}
