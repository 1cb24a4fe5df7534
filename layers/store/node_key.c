#include "layers/store/node_key.h"

#include <xxhash.h>

#include "verify/sha256.h"

struct node_key key_of_stack(const struct layerfs_id *layers, size_t count, uint64_t length)
{
	struct node_key key = { .kind = NODE_STACK, .detail = length };

	if (count)
		sha256(layers, count * sizeof(*layers), key.id.bytes);
	return key;
}

int key_compare(const void *a, const void *b)
{
	return memcmp(a, b, sizeof(struct node_key));
}

uint64_t key_inode(const struct node_key *key)
{
	/* Some programs hold the number in a signed type. */
	return key->kind == NODE_ROOT ? ROOT_INODE : XXH3_64bits(key, sizeof(*key)) >> 1 | 2;
}
