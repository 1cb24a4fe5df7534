/* OpenSSL's low-level calls, unlike EVP, allocate nothing, start no provider and cannot fail. */
#define OPENSSL_SUPPRESS_DEPRECATED

#include "verify/sha256.h"

#include <stdatomic.h>

#include "support/macros.h"
#include "verify/lanes.h"

/* Hashing this much in lanes saves about the time that starting them takes. */
#define BYTES_BEFORE_LANES (4 * MIB)

static _Atomic size_t bytes_batched;

void sha256_begin(struct sha256_stream *stream)
{
	SHA256_Init(&stream->state);
}

void sha256_add(struct sha256_stream *stream, const void *data, size_t len)
{
	SHA256_Update(&stream->state, data, len);
}

void sha256_end(struct sha256_stream *stream, uint8_t digest[SHA256_BYTES])
{
	SHA256_Final(digest, &stream->state);
}

void sha256(const void *data, size_t len, uint8_t digest[SHA256_BYTES])
{
	struct sha256_stream stream;

	sha256_begin(&stream);
	sha256_add(&stream, data, len);
	sha256_end(&stream, digest);
}

static bool lanes_pay_off(size_t bytes)
{
	return bytes_batched >= BYTES_BEFORE_LANES ||
	       atomic_fetch_add(&bytes_batched, bytes) + bytes >= BYTES_BEFORE_LANES;
}

void sha256_batch(const uint8_t *const *messages, size_t count, size_t len,
		  uint8_t (*digests)[SHA256_BYTES])
{
	const struct lanes *lanes = count > 1 && lanes_pay_off(count * len) ? lanes_find() : NULL;
	const size_t rest = lanes ? count % lanes->count : count;
	size_t done = lanes && rest >= lanes->fewest ? count : count - rest;

	if (done > 0 && !lanes_hash(messages, done, len, digests))
		done = 0;
	for (size_t i = done; i < count; i++)
		sha256(messages[i], len, digests[i]);
}

void sha256_prepare(void)
{
	bytes_batched = BYTES_BEFORE_LANES;
	lanes_find();
}

const char *sha256_hasher_name(void)
{
	sha256_prepare();
	return lanes_find() ? lanes_find()->name : "openssl";
}
