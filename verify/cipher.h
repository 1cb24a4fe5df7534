/*
 * A sealed file: chunks of AES-256-GCM. Each holds the file's salt and length, so that any range
 * opens with one request. docs/format.md has the bytes. No I/O.
 */
#pragma once

#include <openssl/evp.h>

#include "support/macros.h"
#include "verify/secret.h"

#define SALT_BYTES ((size_t)16)
#define CHUNK_LENGTH_BYTES ((size_t)8)
#define CHUNK_DATA_BYTES ((size_t)4096)
#define CHUNK_TAG_BYTES ((size_t)16)

/* As it is stored. @length and @data are encrypted in place. */
struct sealed_chunk {
	uint8_t salt[SALT_BYTES];
	uint8_t length[CHUNK_LENGTH_BYTES];
	uint8_t data[CHUNK_DATA_BYTES];
	uint8_t tag[CHUNK_TAG_BYTES];
};

static inline uint64_t sealed_size(uint64_t length)
{
	return MAX(div_round_up(length, CHUNK_DATA_BYTES), 1) * sizeof(struct sealed_chunk);
}

/* The greatest length that is sealed to @size. */
static inline uint64_t sealed_capacity(uint64_t size)
{
	return size / sizeof(struct sealed_chunk) * CHUNK_DATA_BYTES;
}

/* Of one file. A salt must never seal two contents under one path. */
struct file_key {
	uint8_t salt[SALT_BYTES];
	struct secret key;
};

int file_key_derive(const struct secret *owner_key, const char *path, const uint8_t *salt,
		    struct file_key *key, struct layerfs_error *err);

/* For one thread. A zeroed one has not begun. */
struct cipher {
	EVP_CIPHER_CTX *context;
	uint8_t salt[SALT_BYTES];
};

int cipher_begin(struct cipher *cipher, const struct file_key *key, struct layerfs_error *err);
void cipher_end(struct cipher *cipher);

/* Seals chunk->data as chunk @number of a file of @length. */
int chunk_seal(struct cipher *cipher, struct sealed_chunk *chunk, uint64_t number, uint64_t length,
	       struct layerfs_error *err);
/* False, with chunk->data zeroed, unless it is chunk @number of the cipher's file. */
bool chunk_open(struct cipher *cipher, struct sealed_chunk *chunk, uint64_t number,
		uint64_t *length);

/* Opens a whole file in place, and sets *@len to its length. -EBADMSG for any damage. */
int sealed_file_open(const struct secret *owner_key, const char *path, void *bytes, size_t *len,
		     struct layerfs_error *err);
