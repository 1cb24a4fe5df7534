/*
 * Any bytes as the header of a partial copy, then as its chunk map, then as the end of the layer's
 * file, where the tables are. Whatever they say, every answer lies within the file and moves on.
 * If the tables are sound, exactly the chunks that the map marks may be read. Nothing that is wrong
 * gets through the chunk writer.
 */
#include <fcntl.h>

#include "layers/lazy/copy/chunk_writer.h"
#include "support/io.h"
#include "tests/fixtures/sample_layer.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/scratch_store.h"

#define MAX_FILE_SIZE (256 * KIB)

static struct layerfs_id id;

static void make_seeds(void)
{
	static struct sample_layer sample;
	static uint8_t seed[MAX_FILE_SIZE];

	sample_layer_init(&sample);
	for (size_t encoding = 0; encoding < SAMPLE_ENCODINGS; encoding++) {
		CLEANUP(forged_layer_free) struct forged_layer forged = { 0 };
		const struct layer_header *header = &forged.header;
		size_t len = LAYER_HEADER_BYTES, tail;

		sample_layer_forge(&sample, encoding, &forged);
		id = header->id;
		layer_header_encode(header, seed);
		for (size_t i = 0; i < partial_map(header).size; i++)
			seed[len++] = i % 2 || i >= partial_chunks(header).index;
		tail = header->file_size - section_end(header->frames);
		memcpy(seed + len, forged.file.items + section_end(header->frames), tail);
		fuzz_seed(seed, len + tail);
	}
}

/* Returns the marks, or NULL if the input ends before they do. */
static const uint8_t *put_copy(const uint8_t *data, size_t len)
{
	const int dir_fd = fuzz_store()->area_fds[AREA_PARTIAL];
	const struct partial_name name = partial_name(&id, 0);
	const size_t head = MIN(len, LAYER_HEADER_BYTES);
	uint8_t bytes[LAYER_HEADER_BYTES] = { 0 };
	CLEANUP(closep) int fd = -1;
	struct layer_header header;
	struct section map;
	size_t tail;

	memcpy(bytes, data, head);
	forge_header_checksum(bytes);
	fuzz_put(dir_fd, name.text, bytes, head);
	if (layer_header_decode(bytes, &header, NULL) < 0 || header.file_size > MAX_FILE_SIZE)
		return NULL;
	map = partial_map(&header);
	if (map.size > len - head)
		return NULL;
	tail = MIN(len - head - map.size, header.file_size - LAYER_HEADER_BYTES);
	fd = open_regular(dir_fd, name.text, O_WRONLY, NULL);
	require(pwrite_all(fd, data + head, map.size, map.offset) == 0);
	require(pwrite_all(fd, data + len - tail, tail, header.file_size - tail) == 0);
	return data + head;
}

static bool is_readable(const struct partial *partial, struct section chunk)
{
	struct layerfs_error err;
	uint8_t byte;

	return !fuzz_refused(partial_read(partial, &byte, 1, section_end(chunk) - 1, &err), &err);
}

static void check_bounds(const struct partial *partial)
{
	const uint64_t size = partial->header.file_size;
	section_list runs = { 0 };

	for (uint64_t at = 0; at < size; at += 1 + size / 16) {
		const struct section chunk = partial_chunk_at(partial, at);

		require(chunk.offset <= at && at < section_end(chunk) &&
			section_end(chunk) <= size);
		require(partial_list_missing(partial, (struct section){ at, size - at }, &runs) ==
			0);
	}
	for (size_t i = 0; i < runs.count; i++)
		require(runs.items[i].offset >= LAYER_HEADER_BYTES &&
			section_end(runs.items[i]) <= size);
	free(runs.items);
}

static void check_map(const struct partial *partial, const uint8_t *marks)
{
	uint64_t at = LAYER_HEADER_BYTES;

	for (size_t i = 0; i < partial_map(&partial->header).size; i++) {
		const struct section chunk = partial_chunk_at(partial, at);

		require(chunk.offset == at && is_readable(partial, chunk) == (marks[i] == 1));
		at = section_end(chunk);
	}
	require(at == partial->header.file_size);
}

static bool run(const uint8_t *data, size_t len)
{
	static const uint8_t zeros[MAX_FILE_SIZE];
	CLEANUP(partial_close) struct partial partial = PARTIAL_CLOSED;
	CLEANUP(reverse_table_destroy) struct reverse_table reverse = REVERSE_TABLE_EMPTY;
	CLEANUP(chunk_writer_destroy)
	struct chunk_writer writer = { .partial = &partial, .reverse = &reverse };
	const uint8_t *marks = put_copy(data, len);
	const struct layer_header *header = &partial.header;
	struct layerfs_error err;

	if (fuzz_refused(partial_open(fuzz_store(), &id, &partial, &err), &err))
		return false;
	require(marks);
	check_bounds(&partial);
	if (reverse_table_load(&reverse, &partial))
		check_map(&partial, marks);

	chunks_recheck(&partial, &reverse, (struct section){ 0, header->file_size });
	partial_drop(&partial, header->index);
	chunk_writer_add(&writer, zeros, (struct section){ 0, header->file_size },
			 header->file_size);
	require(!is_readable(&partial, header->index));
	return true;
}

FUZZ_TARGET(partial_copy)
