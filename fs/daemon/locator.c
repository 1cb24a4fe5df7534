#include "fs/daemon/locator.h"

#include <sys/stat.h>

struct locator locator_of(enum node_kind kind, const struct layerfs_id *id, uint32_t entry)
{
	struct locator locator = { .key = { .kind = kind, .entry = entry } };

	if (id) {
		locator.key.id = *id;
		locator.origin.kind = kind >= NODE_LAYER ? ORIGIN_LAYER : ORIGIN_SNAPSHOT;
		locator.origin.entry = entry;
		locator.origin.id = *id;
	}
	return locator;
}

struct locator locator_of_file(const struct manifest *manifest, uint32_t entry)
{
	const struct manifest_entry *file = &manifest->entries[entry];

	return (struct locator){
		.key = key_of_stack(file->layers, file->layer_count, file->length),
		.origin = { .kind = ORIGIN_SNAPSHOT, .entry = entry, .id = manifest->id },
	};
}

mode_t key_file_type(const struct node_key *key)
{
	switch (key->kind) {
	case NODE_ROOT:
	case NODE_TAGS:
	case NODE_SNAPSHOTS:
	case NODE_LAYERS:
	case NODE_IMAGES:
	case NODE_FILES:
	case NODE_LINKS:
	case NODE_MAPS:
	case NODE_LAYER:
	case NODE_CLONES:
	case NODE_CLONE_FILES:
		return S_IFDIR;
	case NODE_TAG:
	case NODE_LAYER_LINK:
	case NODE_CLONE_MAPS:
		return S_IFLNK;
	default:
		return S_IFREG;
	}
}
