#include "layers/catalog.h"

#include <fcntl.h>

#include "layers/lazy/copy/partial.h"
#include "layers/read/layer.h"

const struct catalog_snapshot *catalog_snapshot(const struct catalog *catalog,
						const struct layerfs_id *id)
{
	const struct layerfs_id *found = id_list_find(&catalog->snapshot_ids, id);

	return found ? &catalog->snapshots[found - catalog->snapshot_ids.items] : NULL;
}

const struct catalog_layer *catalog_layer(const struct catalog *catalog,
					  const struct layerfs_id *id)
{
	const struct layerfs_id *found = id_list_find(&catalog->layer_ids, id);

	return found ? &catalog->layers[found - catalog->layer_ids.items] : NULL;
}

static int add_snapshot(struct layerfs_store *store, struct catalog *catalog,
			const struct layerfs_id *id, struct layerfs_error *err)
{
	struct catalog_snapshot *snapshot = &catalog->snapshots[catalog->snapshot_ids.count];
	int ret = manifest_load(store, id, &snapshot->manifest, err);

	if (ret < 0 && !is_damage(ret))
		return ret == -ENOENT ? 0 : ret;
	snapshot->id = catalog->snapshot_ids.items[catalog->snapshot_ids.count++] = *id;
	if (!snapshot->manifest)
		return 0;
	free(TAKE_PTR(snapshot->manifest->text));
	snapshot->own_bytes = snapshot->manifest->text_len;
	catalog->stored_bytes += snapshot->own_bytes;
	for (size_t i = 0; i < snapshot->manifest->entry_count; i++)
		snapshot->length += snapshot->manifest->entries[i].length;
	return progress_advance(store->progress, 0, err);
}

/* gc may take some of them meanwhile. */
static int read_snapshots(struct layerfs_store *store, struct catalog *catalog,
			  struct layerfs_error *err)
{
	int ret = store_list(store, AREA_SNAPSHOTS, &catalog->snapshot_ids, err);
	size_t listed = TAKE_VALUE(catalog->snapshot_ids.count, 0);

	catalog->snapshots = calloc(listed + 1, sizeof(*catalog->snapshots));
	if (ret == 0 && !catalog->snapshots)
		return error_no_memory(err);
	for (size_t i = 0; ret == 0 && i < listed; i++) {
		struct layerfs_id id = catalog->snapshot_ids.items[i];

		ret = add_snapshot(store, catalog, &id, err);
	}
	return ret;
}

static int attach_tags(struct catalog *catalog, struct layerfs_error *err)
{
	for (size_t i = 0; i < catalog->tags.count; i++) {
		const struct tag *tag = &catalog->tags.items[i], **tags;
		struct catalog_snapshot *snapshot =
			(struct catalog_snapshot *)catalog_snapshot(catalog, &tag->id);

		if (!snapshot)
			continue;
		tags = reallocarray(snapshot->tags, snapshot->tag_count + 1, sizeof(struct tag *));
		if (!tags)
			return error_no_memory(err);
		tags[snapshot->tag_count++] = tag;
		snapshot->tags = tags;
	}
	return 0;
}

static int read_layers(struct layerfs_store *store, struct catalog *catalog,
		       struct layerfs_error *err)
{
	id_list *ids = &catalog->layer_ids;
	size_t distinct = 0;

	for (size_t i = 0; i < catalog->snapshot_ids.count; i++) {
		const struct manifest *manifest = catalog->snapshots[i].manifest;

		if (manifest &&
		    id_list_merge(ids, &distinct, manifest->layers, manifest->layer_count) < 0)
			return error_no_memory(err);
	}
	id_list_sort(ids);
	catalog->layers = calloc(ids->count + 1, sizeof(*catalog->layers));
	if (!catalog->layers)
		return error_no_memory(err);
	for (size_t i = 0; i < ids->count; i++) {
		struct catalog_layer *layer = &catalog->layers[i];
		struct stat st;

		layer->whole = fstatat(store->area_fds[AREA_LAYERS], id_hex(&ids->items[i]).text,
				       &st, AT_SYMLINK_NOFOLLOW) == 0;
		layer->stored_bytes = layer->whole ? (uint64_t)st.st_size
						   : partial_stored_bytes(store, &ids->items[i]);
		catalog->stored_bytes += layer->stored_bytes;
	}
	return 0;
}

/* Calls @visit once for each snapshot and each layer that it lists, however often it does. */
static int each_use(struct catalog *catalog,
		    void (*visit)(struct catalog_snapshot *snapshot, struct catalog_layer *layer),
		    struct layerfs_error *err)
{
	CLEANUP(freep) size_t *last_user = calloc(catalog->layer_ids.count + 1, sizeof(*last_user));

	if (!last_user)
		return error_no_memory(err);
	for (size_t user = 1; user <= catalog->snapshot_ids.count; user++) {
		struct catalog_snapshot *snapshot = &catalog->snapshots[user - 1];

		for (size_t i = 0; snapshot->manifest && i < snapshot->manifest->layer_count; i++) {
			ptrdiff_t at = catalog_layer(catalog, &snapshot->manifest->layers[i]) -
				       catalog->layers;

			if (last_user[at] != user)
				visit(snapshot, &catalog->layers[at]);
			last_user[at] = user;
		}
	}
	/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
	return 0;
}

static void count_user(struct catalog_snapshot *snapshot, struct catalog_layer *layer)
{
	(void)snapshot;
	layer->users++;
}

static void charge(struct catalog_snapshot *snapshot, struct catalog_layer *layer)
{
	*(layer->users > 1 ? &snapshot->shared_bytes : &snapshot->own_bytes) += layer->stored_bytes;
}

int catalog_read(struct layerfs_store *store, struct catalog *catalog, struct layerfs_error *err)
{
	/* Tags first: a snapshot is there before its tag is. */
	int ret = tag_list_read(store, &catalog->tags, err);

	if (ret == 0)
		ret = read_snapshots(store, catalog, err);
	if (ret == 0)
		ret = attach_tags(catalog, err);
	if (ret == 0)
		ret = read_layers(store, catalog, err);
	if (ret == 0)
		ret = each_use(catalog, count_user, err);
	return ret < 0 ? ret : each_use(catalog, charge, err);
}

void catalog_free(struct catalog *catalog)
{
	for (size_t i = 0; i < catalog->snapshot_ids.count; i++) {
		manifest_free(catalog->snapshots[i].manifest);
		free(catalog->snapshots[i].tags);
	}
	free(catalog->snapshots);
	free(catalog->layers);
	free(catalog->snapshot_ids.items);
	free(catalog->layer_ids.items);
	tag_list_free(&catalog->tags);
	*catalog = (struct catalog){ 0 };
}
