/* SHA-256, one message at a time or many at once. Thread-safe; nothing here can fail. */
#pragma once

#include <openssl/sha.h>
#include <stddef.h>
#include <stdint.h>

#define SHA256_BYTES ((size_t)32)
/* A batch of this many messages, or a multiple, is hashed at full speed. */
#define SHA256_LANES 16

void sha256(const void *data, size_t len, uint8_t digest[SHA256_BYTES]);

/* Hashes one message that comes in parts. */
struct sha256_stream {
	SHA256_CTX state;
};
void sha256_begin(struct sha256_stream *stream);
void sha256_add(struct sha256_stream *stream, const void *data, size_t len);
void sha256_end(struct sha256_stream *stream, uint8_t digest[SHA256_BYTES]);

/* Hashes @count messages of @len bytes each, by the fastest means for that count. */
void sha256_batch(const uint8_t *const *messages, size_t count, size_t len,
		  uint8_t (*digests)[SHA256_BYTES]);

/*
 * Starting the lanes takes a while, so it waits until a process has hashed enough to
 * repay them. A server calls this at its start, so that no request bears that cost.
 */
void sha256_prepare(void);

/* The batch hasher in use, once prepared. LAYERFS_HASHER=openssl forces the plain one. */
const char *sha256_hasher_name(void);
