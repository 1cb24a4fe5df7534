#include "verify/terrapin.h"

#include "support/bytes.h"
#include "verify/gitoid.h"
#include "verify/id.h"

const struct terrapin_leaf terrapin_zero_leaf = {
	{ 0x67, 0xcb, 0xed, 0x9b, 0x97, 0xdd, 0xab, 0xde, 0x28, 0x63, 0xf4,
	  0xda, 0xef, 0xa4, 0xf5, 0x71, 0x76, 0x56, 0x7a, 0x7c, 0x3c, 0xcf,
	  0xa1, 0x56, 0x0c, 0x10, 0x65, 0xf9, 0xc8, 0xaf, 0x74, 0xd6 }
};

void terrapin_leaf_of(const void *block, size_t len, struct terrapin_leaf *leaf)
{
	if (len == TERRAPIN_BLOCK_BYTES && bytes_are_zero(block, len))
		*leaf = terrapin_zero_leaf;
	else
		gitoid(block, len, leaf->bytes);
}

/* The digest of one node, each of whose children covers @span bytes. Less than a block: a leaf. */
static void node_of(const uint8_t *data, uint64_t len, uint64_t span, struct terrapin_leaf *node)
{
	struct sha256_stream stream;

	if (span < TERRAPIN_BLOCK_BYTES) {
		terrapin_leaf_of(data, (size_t)len, node);
		return;
	}
	gitoid_begin(&stream, div_round_up(len, span) * sizeof(*node));
	for (uint64_t at = 0; at < len; at += span) {
		struct terrapin_leaf child;

		node_of(data + at, MIN(span, len - at), span / LEAVES_PER_BLOCK, &child);
		sha256_add(&stream, &child, sizeof(child));
	}
	sha256_end(&stream, node->bytes);
}

static void root_of_bytes(const void *data, uint64_t len, struct terrapin_leaf *root)
{
	uint64_t span = TERRAPIN_BLOCK_BYTES / LEAVES_PER_BLOCK;

	while (div_round_up(len, span) > LEAVES_PER_BLOCK)
		span *= LEAVES_PER_BLOCK;
	node_of(data, len, span, root);
}

void terrapin_root(const struct terrapin_leaf *row, uint64_t count, struct terrapin_leaf *root)
{
	if (count == 1)
		*root = *row;
	else
		root_of_bytes(row, count * sizeof(*row), root);
}

void terrapin_id_of_root(const struct terrapin_leaf *root, uint64_t length, struct layerfs_id *id)
{
	char hex[2 * SHA256_BYTES + 1], manifest[160];
	int len;

	hex_encode(hex, root->bytes, sizeof(root->bytes));
	len = snprintf(manifest, sizeof(manifest),
		       "terrapin: sha256\nblock_size: %zu\nlength: %" PRIu64 "\ntree: %s\n",
		       TERRAPIN_BLOCK_BYTES, length, hex);
	gitoid(manifest, (size_t)len, id->bytes);
}

void terrapin_id_of_leaves(const struct terrapin_leaf *leaves, uint64_t length,
			   struct layerfs_id *id)
{
	struct terrapin_leaf root;

	terrapin_root(leaves, terrapin_leaf_count(length), &root);
	terrapin_id_of_root(&root, length, id);
}

bool terrapin_leaves_match(const struct terrapin_leaf *leaves, uint64_t length,
			   const struct layerfs_id *id)
{
	struct layerfs_id found;

	terrapin_id_of_leaves(leaves, length, &found);
	return id_equal(&found, id);
}

bool terrapin_block_matches(const void *block, size_t len, const struct terrapin_leaf *leaf)
{
	struct terrapin_leaf found;

	terrapin_leaf_of(block, len, &found);
	return memcmp(&found, leaf, sizeof(found)) == 0;
}

void terrapin_id_of(const void *data, size_t len, struct layerfs_id *id)
{
	struct terrapin_leaf root;

	root_of_bytes(data, len, &root);
	terrapin_id_of_root(&root, len, id);
}
