/* SHA-256 of several messages at once, through libipsec-mb. For sha256.c. */
#pragma once

#include <openssl/sha.h>
#include <stdbool.h>
#include <stdint.h>

struct lanes {
	const char *name;
	size_t count;
	size_t fewest; /* messages that are worth a pass */
};

/* The fastest that the build, the CPU and $LAYERFS_HASHER all allow, or NULL. */
const struct lanes *lanes_find(void);

/* As sha256_batch(), or false, with nothing usable in @digests, if the lanes cannot do it. */
bool lanes_hash(const uint8_t *const *messages, size_t count, size_t len,
		uint8_t (*digests)[SHA256_DIGEST_LENGTH]);
