/* What tells the files of a mount apart. It follows from the store's objects alone. */
#pragma once

#include "layers/store/manifest.h"

enum node_kind {
	NODE_ROOT,
	NODE_STATUS,
	NODE_TAGS,
	NODE_SNAPSHOTS,
	NODE_LAYERS,
	NODE_IMAGES,

	/* The key's ID is a snapshot's. */
	NODE_TAG,
	NODE_MANIFEST,
	NODE_FILES,	 /* snapshots/HEX, or a directory of the snapshot */
	NODE_LINKS,	 /* LAYERS, or a directory below it */
	NODE_LAYER_LINK, /* the key's detail is the position in the stack */
	NODE_MAPS,	 /* MAPS, or a directory below it */
	NODE_MAP,

	/* The key's ID is a layer's. */
	NODE_LAYER,
	NODE_INFO,
	NODE_EXTENTS,
	NODE_PAGES,
	NODE_FLAT, /* of a layer with copy extents; that of any other is a NODE_STACK */

	/* A flat file. The key's ID is a hash of its layers' IDs, and the detail is its length. */
	NODE_STACK,
	NODE_IMAGE, /* the key's ID is that of its bytes */

	NODE_CLONES,
	/* The key's ID is a clone's, and its detail a clone_path_number(). */
	NODE_CLONE_FILES, /* clones/NAME, whose entry is TOP_ENTRY, or a directory below it */
	NODE_CLONE_DISK,
	NODE_CLONE_MAPS, /* a link; the key's ID is that of the snapshot below */
};

/* In place of a position in the manifest: the snapshot's own directory. */
#define TOP_ENTRY UINT32_MAX

/* Equal keys are one inode. It has no padding, and compares as bytes. */
struct node_key {
	uint32_t kind;	/* enum node_kind */
	uint32_t entry; /* in the manifest; or see key_with_mask() */
	uint64_t detail;
	struct layerfs_id id;
};

struct node_key key_of_stack(const struct layerfs_id *layers, size_t count, uint64_t length);

/* The flat or pages of a layer with some pages hidden. The number 0 stands for no mask. */
#define MAX_MASK_NUMBER (TOP_ENTRY - 1)
bool key_takes_mask(const struct node_key *key);
struct node_key key_with_mask(struct node_key key, uint32_t number);
uint32_t key_mask(const struct node_key *key);

/* Also a tsearch() comparison, of anything that begins with its key. */
int key_compare(const void *a, const void *b);

/* By custom. */
#define ROOT_INODE 1

/* st_ino. It is the same in every mount, under any mask. */
uint64_t key_inode(const struct node_key *key);
