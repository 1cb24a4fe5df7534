#include "fs/tree/clones.h"

#include "layers/clone/overlay.h"

/* A path of a clone, in the snapshot that it lies on now. */
struct found {
	struct clone *clone;
	struct content *snapshot;
	const struct manifest_entry *entry; /* NULL for the top */
};

static void found_release(struct found *found)
{
	clone_close(found->clone);
	content_put(found->snapshot);
}

static int load_snapshot(struct access *access, struct contents *contents, struct found *found,
			 struct layerfs_error *err)
{
	struct clone *clone = found->clone;

	for (;;) {
		const struct layerfs_id id = clone->head.snapshot;
		int ret = access_clone(access, clone, err)
				  ?: content_get_manifest(contents, &id, &found->snapshot, err);

		/* A capture may have moved it on, and gc have been quick. */
		if (ret != -ENOENT || clone_read_head(clone, &clone->head, NULL) < 0 ||
		    id_equal(&id, &clone->head.snapshot))
			return ret;
	}
}

static int find(struct access *access, struct contents *contents, const struct node_key *key,
		struct found *found, struct layerfs_error *err)
{
	int ret = clone_open_id(contents->store, &key->id, &found->clone, err)
			  ?: load_snapshot(access, contents, found, err);

	if (ret != 0 || key->entry == TOP_ENTRY)
		return ret;
	found->entry = clone_find_entry(&key->id, found->snapshot->manifest, key->detail);
	if (!found->entry || found->entry->is_directory != (key->kind == NODE_CLONE_FILES))
		return error_set(err, -ENOENT, "the clone no longer has that path");
	return 0;
}

static int child_of_clone(const struct found *parent, const char *name, struct locator *child,
			  struct layerfs_error *err)
{
	const struct manifest *manifest = parent->snapshot->manifest;
	const struct manifest_entry *entry = manifest_find_in(manifest, parent->entry, name);
	const struct layerfs_id *id = &parent->clone->id;

	/* Unlisted. It tells whoever composes the clone's memory which snapshot that is of. */
	if (!parent->entry && strcmp(name, "MAPS") == 0) {
		*child = (struct locator){ .key = { NODE_CLONE_MAPS, .id = manifest->id } };
		return 0;
	}
	if (!entry)
		return error_set(err, -ENOENT, "no '%s'", name);
	if (entry->is_directory)
		*child = (struct locator){ .key = { NODE_CLONE_FILES, 0,
						    clone_path_number(id, entry->path), *id } };
	else if (entry_is_disk(entry))
		*child = (struct locator){ clone_disk_key(id, entry->path),
					   { .kind = ORIGIN_CLONE, .id = *id } };
	else
		*child = locator_of_file(manifest, (uint32_t)(entry - manifest->entries));
	return 0;
}

int clones_child(struct access *access, struct contents *contents, const struct node_key *directory,
		 const char *name, struct locator *child, struct layerfs_error *err)
{
	CLEANUP(found_release) struct found found = { 0 };
	int ret;

	if (directory->kind != NODE_CLONES)
		return find(access, contents, directory, &found, err)
			       ?: child_of_clone(&found, name, child, err);
	ret = clone_open(contents->store, name, &found.clone, err);
	/* It is not known whose a damaged one is. */
	if (ret < 0 && access_tenant(access))
		return error_set(err, -ENOENT, "no '%s'", name);
	if (ret == 0)
		ret = load_snapshot(access, contents, &found, err);
	if (ret == 0)
		*child = (struct locator){ .key = { NODE_CLONE_FILES, TOP_ENTRY,
						    .id = found.clone->id } };
	return ret;
}

int clones_find_directory(struct access *access, struct contents *contents,
			  const struct node_key *directory, struct content **snapshot,
			  uint32_t *entry, struct layerfs_error *err)
{
	CLEANUP(found_release) struct found found = { 0 };
	int ret = find(access, contents, directory, &found, err);

	if (ret != 0)
		return ret;
	*entry = found.entry ? (uint32_t)(found.entry - found.snapshot->manifest->entries)
			     : TOP_ENTRY;
	*snapshot = TAKE_PTR(found.snapshot);
	return 0;
}

int clones_stat_disk(struct access *access, struct contents *contents, const struct node_key *disk,
		     struct disk_attributes *attributes, const struct read_mode *mode,
		     struct layerfs_error *err)
{
	CLEANUP(found_release) struct found found = { 0 };
	CLEANUP(content_putp) struct content *below = NULL;
	int ret = find(access, contents, disk, &found, err);
	struct overlay_usage usage;
	struct locator locator;
	uint64_t size, blocks;

	if (ret != 0)
		return ret;
	usage = overlay_usage(found.clone);
	size = found.entry->length;
	blocks = div_round_up(size, 512);
	locator = locator_of_file(found.snapshot->manifest,
				  (uint32_t)(found.entry - found.snapshot->manifest->entries));
	if (content_get(contents, &locator, &below, mode, NULL) == 0)
		blocks = MIN(blocks, below->measures.blocks + usage.bytes / 512);
	*attributes = (struct disk_attributes){ { size, blocks },
						found.clone->head.owner,
						usage.changed_at };
	return 0;
}
