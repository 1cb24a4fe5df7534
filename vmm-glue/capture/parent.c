#include "vmm-glue/capture/parent.h"

#include "layers/read/map_entry.h"
#include "layers/store/node_key.h"
#include "support/error.h"
#include "support/mount_table.h"

static bool has_inode(const struct manifest_entry *file, ino_t inode)
{
	const struct node_key key = key_of_stack(file->layers, file->layer_count, file->length);

	return !file->is_directory && key_inode(&key) == inode;
}

/* Equal files are one inode. Of those, the one that @path names, if it names any. */
static const struct manifest_entry *find_file(const struct manifest *manifest, ino_t inode,
					      const char *path)
{
	const struct manifest_entry *found = NULL;

	for (size_t i = 0; i < manifest->entry_count; i++) {
		const struct manifest_entry *file = &manifest->entries[i];

		if (has_inode(file, inode) &&
		    (!found || (path_ends_with(path, file->path) &&
				(!path_ends_with(path, found->path) ||
				 strlen(file->path) > strlen(found->path)))))
			found = file;
	}
	return found;
}

/* True once @parent is open. */
static bool try_snapshot(struct layerfs_store *store, const struct layerfs_id *id,
			 const struct mapped_range *range, struct parent *parent)
{
	CLEANUP(layerfs_snapshot_closep) struct layerfs_snapshot *snapshot = NULL;
	const struct manifest_entry *file;

	if (snapshot_open_id(store, id, &snapshot, NULL) < 0)
		return false;
	file = find_file(snapshot_manifest(snapshot), range->inode, range->path);
	if (!file)
		return false;
	parent->file = (struct snapshot_file){ .id = *id,
					       .name = file->path,
					       .length = file->length,
					       .device = range->device,
					       .inode = range->inode,
					       .fd = -1 };
	parent->snapshot = TAKE_PTR(snapshot);
	return true;
}

/* A jail's table of mounts tells which snapshots are bound into it. */
static bool try_bound(struct layerfs_store *store, pid_t pid, const struct mapped_range *range,
		      struct parent *parent)
{
	CLEANUP(mount_table_free) struct mount_table table = { 0 };
	struct layerfs_id id;
	char root[PATH_MAX];

	mount_table_read(pid, &table, NULL);
	FOR_EACH_MOUNT (mount, &table) {
		snprintf(root, sizeof(root), "%s/", mount->root);
		if (mount->device == range->device && path_find_id(root, SNAPSHOTS_FOLDER, &id) &&
		    try_snapshot(store, &id, range, parent))
			return true;
	}
	return false;
}

/* Any snapshot that has the file will do, but the one that was meant has the likeliest others. */
static int find_snapshot(struct layerfs_store *store, pid_t pid, const struct mapped_range *range,
			 struct parent *parent, struct layerfs_error *err)
{
	CLEANUP(array_freep) id_list all = { 0 };
	int ret;

	if (try_snapshot(store, &range->id, range, parent) || try_bound(store, pid, range, parent))
		return 0;
	ret = store_list(store, AREA_SNAPSHOTS, &all, err);
	for (size_t i = 0; ret == 0 && i < all.count; i++)
		if (try_snapshot(store, &all.items[i], range, parent))
			return 0;
	return ret
		       ?: error_set(err, -ENOENT, "store %s has no snapshot with %s", store->path,
				    range->path);
}

/* What the mount's MAPS says of @stack. */
static int plan_of_stack(const struct stack *stack, struct plan *plan)
{
	int ret = plan_uniform(plan, SOURCE_ZERO, 0, 0);

	for (size_t i = 0; ret == 0 && i < stack->layer_count; i++) {
		struct plan_source source;

		snprintf(source.path, sizeof(source.path), "layers/%s/%s",
			 id_hex(&stack->layers[i]->id).text, i ? "pages" : "flat");
		ret = array_push(&plan->sources, source);
	}
	for (uint64_t page = 0; ret == 0 && page < pages_in(stack->length);) {
		const struct map_entry entry = longest_map_entry_at(stack, page);
		const uint32_t source =
			entry.layer ? SOURCE_FIRST_LAYER + entry.depth : SOURCE_ZERO;

		ret = array_push(&plan->segments,
				 (struct segment){ page, entry.count, entry.source, source });
		page += entry.count;
	}
	return ret;
}

int parent_open(struct layerfs_store *store, pid_t pid, const struct mapped_range *range,
		struct parent *parent, struct layerfs_error *err)
{
	const struct stack *stack;
	int ret = find_snapshot(store, pid, range, parent, err);

	if (ret == 0)
		ret = snapshot_stack(parent->snapshot, parent->file.name, &stack, err);
	if (ret == 0 && plan_of_stack(stack, &parent->plan) < 0)
		return error_no_memory(err);
	return ret;
}

void parent_close(struct parent *parent)
{
	layerfs_snapshot_close(parent->snapshot);
	plan_free(&parent->plan);
}
