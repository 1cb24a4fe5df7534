/* SHA-256 in 16 lanes of AVX-512, through libipsec-mb. For sha256.c, which has the fallback. */
#pragma once

#include <openssl/sha.h>
#include <stdbool.h>
#include <stdint.h>

/* Whether the build, the CPU and $LAYERFS_HASHER all allow it. */
bool lanes_available(void);

/* As sha256_batch(), or false, with nothing usable in @digests, if the lanes cannot do it. */
bool lanes_hash(const uint8_t *const *messages, size_t count, size_t len,
		uint8_t (*digests)[SHA256_DIGEST_LENGTH]);
