/*
 * Any answer to a read of a sealed file: the input says which pieces of it come, where they claim
 * to belong, and what is flipped. Only the file's own bytes may come out, and all or a failure.
 */
#include "layers/remote/backends/unsealer.h"
#include "support/bytes.h"
#include "tests/fuzz/fuzz.h"

#define CHUNKS 5
#define LENGTH (CHUNKS * CHUNK_DATA_BYTES - 100)
#define STEP_BYTES 8 /* from, to, length and the byte to flip, in 16 bits each */

static const struct remote_object object = { "working-sets/alias", .seal = { .is_set = true } };
static const struct section ranges[] = { { 10, 20 }, { 4000, 200 }, { LENGTH - 300, 300 } };
static struct sealed_chunk file[CHUNKS];

static uint8_t byte_at(uint64_t offset)
{
	return (uint8_t)(1 + offset % 251);
}

static void make_seeds(void)
{
	CLEANUP(cipher_end) struct cipher cipher = { 0 };
	uint8_t whole[STEP_BYTES] = { 0 };
	struct file_key key;

	require(file_key_derive(&object.seal.key, object.path, file[0].salt, &key, NULL) == 0);
	require(cipher_begin(&cipher, &key, NULL) == 0);
	for (size_t i = 0; i < CHUNKS; i++) {
		for (size_t at = 0; at < CHUNK_DATA_BYTES; at++)
			file[i].data[at] = byte_at(i * CHUNK_DATA_BYTES + at);
		require(chunk_seal(&cipher, &file[i], i, LENGTH, NULL) == 0);
	}
	store_le(whole + 4, 2, sizeof(file));
	store_le(whole + 6, 2, UINT16_MAX);
	fuzz_seed(whole, sizeof(whole));
}

static int take(void *given, uint64_t offset, const uint8_t *bytes, size_t len,
		struct layerfs_error *err)
{
	require(offset < LENGTH && len <= LENGTH - offset);
	for (size_t i = 0; i < len; i++)
		require(bytes[i] == byte_at(offset + i));
	memset((bool *)given + offset, true, len);
	return 0;
}

static int send_piece(struct range_read *stored, const uint8_t *step, struct layerfs_error *err)
{
	const size_t from = load_le(step, 2) % sizeof(file), flipped = load_le(step + 6, 2);
	const size_t len = MIN(load_le(step + 4, 2), sizeof(file) - from);
	uint8_t piece[sizeof(file)];

	memcpy(piece, (uint8_t *)file + from, len);
	if (flipped < len)
		piece[flipped] ^= 1;
	return stored->take(stored->context, load_le(step + 2, 2), piece, len, err);
}

static bool run(const uint8_t *data, size_t len)
{
	bool given[LENGTH] = { false };
	struct range_read read = { ranges, ARRAY_SIZE(ranges), UNKNOWN_SIZE, take, given, false };
	struct unsealer unsealer;
	struct layerfs_error err;
	int ret = 0;

	/* Only the answer to one range can be the whole file. */
	if (len % 2) {
		read.ranges += 2;
		read.count = 1;
	}
	unsealer_start(&unsealer, &object, &read);
	unsealer.stored.ranges_ignored = len % 2;
	for (size_t at = 0; ret == 0 && at + STEP_BYTES <= len; at += STEP_BYTES)
		ret = send_piece(&unsealer.stored, data + at, &err);
	if (fuzz_refused(unsealer_finish(&unsealer, ret, &err), &err))
		return false;
	require(read.file_size == LENGTH);
	for (size_t i = 0; i < read.count; i++)
		require(!memchr(given + read.ranges[i].offset, false, read.ranges[i].size));
	return true;
}

FUZZ_TARGET(sealed_ranges)
