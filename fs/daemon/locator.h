/* Names for the things in the mount tree, which mean the same to every worker. */
#pragma once

#include "layers/store/node_key.h"

enum origin_kind {
	ORIGIN_NONE,
	ORIGIN_SNAPSHOT,
	ORIGIN_LAYER,
	ORIGIN_CLONE,
};

/* The object of the store that a node comes from. Stacks and images may have many. */
struct origin {
	uint32_t kind;	/* enum origin_kind */
	uint32_t entry; /* in the manifest */
	struct layerfs_id id;
};

struct locator {
	struct node_key key;
	struct origin origin;
};

#define BLOCKS_UNKNOWN UINT64_MAX

struct measures {
	uint64_t size;
	uint64_t blocks; /* of 512 bytes; BLOCKS_UNKNOWN while a stack is damaged */
};

/* A locator whose key names a snapshot or a layer, which is then its origin, or neither. */
struct locator locator_of(enum node_kind kind, const struct layerfs_id *id, uint32_t entry);
/* The flat file of entry number @entry. */
struct locator locator_of_file(const struct manifest *manifest, uint32_t entry);

static inline bool key_has_many_origins(const struct node_key *key)
{
	return key->kind == NODE_STACK || key->kind == NODE_IMAGE;
}

/* S_IFDIR, S_IFLNK or S_IFREG */
mode_t key_file_type(const struct node_key *key);

/* The two files whose text changes. */
static inline bool key_is_report(const struct node_key *key)
{
	return key->kind == NODE_STATUS || key->kind == NODE_INFO;
}

/* Their st_size, as in sysfs: the length is known only once they are read. */
#define REPORT_NOMINAL_BYTES 4096
