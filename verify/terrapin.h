/*
 * Terrapin v0.3: an ID for any bytes, against which each 2 MiB block can be checked alone.
 *
 * A block's leaf is its GitOID. To check blocks, get the leaves from anywhere, check them once
 * with terrapin_leaves_match(), then check each block with terrapin_block_matches().
 */
#pragma once

#include <layerfs/common.h>

#include "support/macros.h"
#include "support/progress.h"
#include "verify/sha256.h"

#define TERRAPIN_BLOCK_BYTES (2 * MIB)

struct terrapin_leaf {
	uint8_t bytes[SHA256_BYTES];
};

#define LEAVES_PER_BLOCK (TERRAPIN_BLOCK_BYTES / sizeof(struct terrapin_leaf))

/* The leaf of a whole block of zeros. */
extern const struct terrapin_leaf terrapin_zero_leaf;

/* The empty input has one leaf too. */
static inline uint64_t terrapin_leaf_count(uint64_t length)
{
	return length ? div_round_up(length, TERRAPIN_BLOCK_BYTES) : 1;
}

/* None of these four allocates or fails. */
void terrapin_leaf_of(const void *block, size_t len, struct terrapin_leaf *leaf);
void terrapin_id_of_leaves(const struct terrapin_leaf *leaves, uint64_t length,
			   struct layerfs_id *id);
bool terrapin_leaves_match(const struct terrapin_leaf *leaves, uint64_t length,
			   const struct layerfs_id *id);
bool terrapin_block_matches(const void *block, size_t len, const struct terrapin_leaf *leaf);

/* The root of the tree that stands on a row of @count digests, of any level. */
void terrapin_root(const struct terrapin_leaf *row, uint64_t count, struct terrapin_leaf *root);
void terrapin_id_of_root(const struct terrapin_leaf *root, uint64_t length, struct layerfs_id *id);

/* The ID of bytes in memory. */
void terrapin_id_of(const void *data, size_t len, struct layerfs_id *id);

/*
 * The ID of all that @fd holds: a file, whose holes are skipped, a block device or a pipe. Moves
 * the file offset. -ESTALE if a file changes meanwhile. The caller adds the name to the message.
 */
int terrapin_id_of_fd(int fd, struct progress *progress, struct layerfs_id *id,
		      struct layerfs_error *err);
