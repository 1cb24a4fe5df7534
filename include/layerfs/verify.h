/*
 * Terrapin v0.3 IDs: one 32-byte value for any bytes, against which each 2 MiB block can be checked
 * alone. Every call here is thread-safe.
 */
#ifndef LAYERFS_VERIFY_H
#define LAYERFS_VERIFY_H

#include <layerfs/common.h>

#define LAYERFS_BLOCK_SIZE 2097152
/* "terrapin-sha256:", 64 digits and a NUL */
#define LAYERFS_ID_TEXT_SIZE 81

/* The GitOID of one block. */
struct layerfs_leaf {
	uint8_t bytes[32];
};

/* Leaves that have been checked against an ID, for checking blocks. */
struct layerfs_verifier;

/**
 * layerfs_id_format() - Write an ID as "terrapin-sha256:HEX"
 *
 * Return: @text.
 */
LAYERFS_API char *layerfs_id_format(const struct layerfs_id *id, char text[LAYERFS_ID_TEXT_SIZE]);

/**
 * layerfs_id_parse() - Read an ID as people paste it
 * @text: 64 hex digits, with or without "terrapin-sha256:", in either case, between any blanks
 *
 * Return: 0, or -EINVAL with @id untouched.
 */
LAYERFS_API int layerfs_id_parse(const char *text, struct layerfs_id *id,
				 struct layerfs_error *error);

/**
 * layerfs_id_of_bytes() - Compute the ID of bytes in memory
 */
LAYERFS_API void layerfs_id_of_bytes(const void *data, size_t len, struct layerfs_id *id);

/**
 * layerfs_id_of_fd() - Compute the ID of a whole file or block device, or of what is left in a pipe
 *
 * Uses all cores and skips holes. Moves the file offset.
 *
 * Return: 0, -ESTALE if a file changed meanwhile, or the negative errno of a failed read.
 */
LAYERFS_API int layerfs_id_of_fd(int fd, struct layerfs_id *id, struct layerfs_error *error);

/* The same by name, where "-" is standard input. @progress may be NULL. */
LAYERFS_API int layerfs_id_of_file(const char *path, struct layerfs_progress *progress,
				   struct layerfs_id *id, struct layerfs_error *error);

/**
 * layerfs_leaf_of_block() - Compute the leaf of one block
 * @len: LAYERFS_BLOCK_SIZE, or less for the last block. Empty data is one empty block.
 */
LAYERFS_API void layerfs_leaf_of_block(const void *block, size_t len, struct layerfs_leaf *leaf);

/**
 * layerfs_verifier_new() - Check the leaves of some data against its ID
 * @id: trusted
 * @length: of the data, in bytes; untrusted
 * @leaves: @count of them, one for each block; untrusted, and copied
 * @verifier: release it with layerfs_verifier_free()
 *
 * Return: 0, -EBADMSG unless @length and @leaves are those of @id, or -ENOMEM.
 */
LAYERFS_API int layerfs_verifier_new(const struct layerfs_id *id, uint64_t length,
				     const struct layerfs_leaf *leaves, size_t count,
				     struct layerfs_verifier **verifier,
				     struct layerfs_error *error);

/**
 * layerfs_verifier_check() - Check the block that starts at @index * LAYERFS_BLOCK_SIZE
 *
 * Return: 0, -EBADMSG if those are not its bytes, or -ERANGE if the data has no such block.
 */
LAYERFS_API int layerfs_verifier_check(const struct layerfs_verifier *verifier, uint64_t index,
				       const void *block, size_t len, struct layerfs_error *error);

/* Accepts NULL. */
LAYERFS_API void layerfs_verifier_free(struct layerfs_verifier *verifier);

#endif
