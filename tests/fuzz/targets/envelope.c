/* Any bytes as an encrypted snapshot's envelope: for gc, which has no key, and with the key. */
#include "layers/store/envelope.h"
#include "tests/fuzz/fuzz.h"
#include "verify/cipher.h"
#include "verify/sha256.h"

#define PATH "snapshots/alias"
#define TEXT "layerfs-snapshot 1\n"

static const struct seal seal = { true, { { 1 } }, { { 2 } } };
static struct layerfs_id layers[] = { { { 3 } }, { { 4 } } };

static void make_seeds(void)
{
	CLEANUP(cipher_end) struct cipher cipher = { 0 };
	struct sealed_chunk chunk = { .data = TEXT };
	uint8_t seed[256 + sizeof(chunk)];
	CLEANUP(freep) uint8_t *clear = NULL;
	struct file_key key;
	size_t len;

	require(envelope_encode(&seal, &(id_list){ layers, 2, 2 }, &clear, &len, NULL) == 0);
	require(file_key_derive(&seal.key, PATH, chunk.salt, &key, NULL) == 0);
	require(cipher_begin(&cipher, &key, NULL) == 0);
	require(chunk_seal(&cipher, &chunk, 0, strlen(TEXT), NULL) == 0);
	memcpy(seed, clear, len);
	memcpy(seed + len, &chunk, sizeof(chunk));
	fuzz_seed(seed, len + sizeof(chunk));
}

/* Its owner can mend the checksum, so the fuzzer may too. */
static void mend_checksum(uint8_t *bytes, size_t len)
{
	size_t end = len > 12 ? 48 + (size_t)bytes[12] * 32 + 32 : len;

	if (end + SHA256_BYTES <= len)
		sha256(bytes, end, bytes + end);
}

static bool run(const uint8_t *data, size_t len)
{
	CLEANUP(manifest_freep) struct manifest *outline = NULL;
	CLEANUP(array_freep) id_list names = { 0 };
	CLEANUP(freep) uint8_t *bytes = malloc(len + 1);
	struct layerfs_error err;
	ssize_t start;

	require(bytes);
	memcpy(bytes, data, len);
	mend_checksum(bytes, len);
	fuzz_refused(outline_parse((char *)bytes, len, &seal.alias, &outline, &err), &err);
	start = envelope_parse(bytes, len, &seal, &names, &err);
	if (fuzz_refused((int)MIN(start, 0), &err))
		/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
		return false;
	require(names.count == 2 && memcmp(names.items, layers, sizeof(layers)) == 0);
	len -= (size_t)start;
	if (fuzz_refused(sealed_file_open(&seal.key, PATH, bytes + start, &len, &err), &err))
		return false;
	require(len == strlen(TEXT) && memcmp(bytes + start, TEXT, len) == 0);
	return true;
}

FUZZ_TARGET(envelope)
