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

bool key_takes_mask(const struct node_key *key)
{
	return key->kind == NODE_STACK || key->kind == NODE_FLAT || key->kind == NODE_PAGES;
}

struct node_key key_with_mask(struct node_key key, uint32_t number)
{
	if (key_takes_mask(&key))
		key.entry = number || key.kind == NODE_STACK ? number : TOP_ENTRY;
	return key;
}

uint32_t key_mask(const struct node_key *key)
{
	return key_takes_mask(key) && key->entry != TOP_ENTRY ? key->entry : 0;
}

int key_compare(const void *a, const void *b)
{
	return memcmp(a, b, sizeof(struct node_key));
}

uint64_t key_inode(const struct node_key *key)
{
	const struct node_key plain = key_with_mask(*key, 0);

	/* Some programs hold the number in a signed type. */
	return key->kind == NODE_ROOT ? ROOT_INODE : XXH3_64bits(&plain, sizeof(plain)) >> 1 | 2;
}
