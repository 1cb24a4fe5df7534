#include "fs/tree/tree.h"

#include <sys/stat.h>

#include "fs/tree/clones.h"

#define LINK_NAME_FORMAT "%04zu"

/* The names that do not come from the store. */
static const struct fixed_name {
	enum node_kind directory;
	enum node_kind kind;
	const char *name;
} fixed_names[] = {
	{ NODE_ROOT, NODE_STATUS, "status" },	    { NODE_ROOT, NODE_TAGS, "tags" },
	{ NODE_ROOT, NODE_SNAPSHOTS, "snapshots" }, { NODE_ROOT, NODE_LAYERS, "layers" },
	{ NODE_ROOT, NODE_IMAGES, "images" },	    { NODE_FILES, NODE_MANIFEST, "MANIFEST" },
	{ NODE_FILES, NODE_LINKS, "LAYERS" },	    { NODE_FILES, NODE_MAPS, "MAPS" },
	{ NODE_LAYER, NODE_INFO, "info" },	    { NODE_LAYER, NODE_EXTENTS, "extents" },
	{ NODE_LAYER, NODE_PAGES, "pages" },	    { NODE_LAYER, NODE_FLAT, "flat" },
	{ NODE_ROOT, NODE_CLONES, "clones" },
};

static bool holds_fixed(const struct node_key *directory, const struct fixed_name *fixed)
{
	return directory->kind == fixed->directory && directory->entry == TOP_ENTRY;
}

static bool mirrors_manifest(const struct node_key *directory)
{
	return directory->kind == NODE_FILES || directory->kind == NODE_LINKS ||
	       directory->kind == NODE_MAPS;
}

static int no_such_name(const char *name, struct layerfs_error *err)
{
	return error_set(err, -ENOENT, "no '%s'", name);
}

static int get_layer(struct tree *tree, const struct layerfs_id *id, struct content **content,
		     struct layerfs_error *err)
{
	const struct locator locator = locator_of(NODE_LAYER, id, TOP_ENTRY);

	return content_get(tree->contents, &locator, content, tree->mode, err);
}

/*
 * A layer's NODE_FLAT or NODE_PAGES. Without copies and hidden pages, the first reads the same as a
 * stack of the layer alone, so the two are one inode.
 */
static int data_of_layer(struct tree *tree, enum node_kind kind, const struct layerfs_id *id,
			 struct locator *data, struct layerfs_error *err)
{
	CLEANUP(content_putp) struct content *content = NULL;
	int ret = get_layer(tree, id, &content, err);
	uint32_t mask = 0;

	if (ret == 0 && tree->contents->masks)
		ret = mask_number(tree->contents->masks, content->layer, &mask, tree->mode, err);
	if (ret < 0)
		return ret;
	*data = locator_of(kind, id, TOP_ENTRY);
	if (kind == NODE_FLAT && content->layer->copy_pages == 0)
		data->key = key_of_stack(id, 1, content->layer->index.length);
	data->key = key_with_mask(data->key, mask);
	return 0;
}

static int child_of_stack(const struct node_key *directory, const struct manifest_entry *file,
			  const char *name, struct locator *child, struct layerfs_error *err)
{
	size_t position = strtoul(name, NULL, 10);
	char spelling[24];

	snprintf(spelling, sizeof(spelling), LINK_NAME_FORMAT, position);
	if (position >= file->layer_count || strcmp(spelling, name) != 0)
		return no_such_name(name, err);
	*child = locator_of(NODE_LAYER_LINK, &directory->id, directory->entry);
	child->key.detail = position;
	return 0;
}

static int child_in_manifest(const struct manifest *manifest, const struct node_key *directory,
			     const char *name, struct locator *child, struct layerfs_error *err)
{
	const struct manifest_entry *parent =
		directory->entry == TOP_ENTRY ? NULL : &manifest->entries[directory->entry];
	const struct manifest_entry *found;
	uint32_t entry;

	if (parent && !parent->is_directory)
		return child_of_stack(directory, parent, name, child, err);
	found = manifest_find_in(manifest, parent, name);
	if (!found)
		return no_such_name(name, err);

	entry = (uint32_t)(found - manifest->entries);
	if (found->is_directory || directory->kind == NODE_LINKS)
		*child = locator_of(directory->kind, &manifest->id, entry);
	else if (directory->kind == NODE_MAPS)
		*child = locator_of(NODE_MAP, &manifest->id, entry);
	else
		*child = locator_of_file(manifest, entry);
	return 0;
}

static bool is_named_by_id(enum node_kind directory)
{
	return directory == NODE_SNAPSHOTS || directory == NODE_LAYERS || directory == NODE_IMAGES;
}

static bool child_by_id(enum node_kind directory, const char *name, struct locator *child)
{
	struct layerfs_id id;

	if (!is_named_by_id(directory) || !id_from_hex(&id, name))
		return false;
	if (directory == NODE_IMAGES)
		*child = (struct locator){ { NODE_IMAGE, .id = id }, { .kind = ORIGIN_SNAPSHOT } };
	else
		*child = locator_of(directory == NODE_LAYERS ? NODE_LAYER : NODE_FILES, &id,
				    TOP_ENTRY);
	return true;
}

static int child_in_store(struct tree *tree, enum node_kind directory, const char *name,
			  struct locator *child, struct layerfs_error *err)
{
	struct layerfs_id id;
	int ret;

	if (directory == NODE_TAGS) {
		ret = access_tag(tree->access, name, &id, err);
		if (ret == 0)
			*child = locator_of(NODE_TAG, &id, TOP_ENTRY);
		return ret;
	}
	if (!child_by_id(directory, name, child))
		return no_such_name(name, err);
	if (directory == NODE_IMAGES)
		return access_image(tree->access, &child->key.id, &child->origin.id, tree->mode,
				    err);
	return tree_check_origin(tree, child, err);
}

int tree_child(struct tree *tree, const struct node_key *directory, const char *name,
	       struct locator *child, struct layerfs_error *err)
{
	CLEANUP(content_putp) struct content *snapshot = NULL;
	int ret;

	for (size_t i = 0; i < ARRAY_SIZE(fixed_names); i++) {
		const struct fixed_name *fixed = &fixed_names[i];

		if (!holds_fixed(directory, fixed) || strcmp(name, fixed->name) != 0)
			continue;
		if (fixed->kind == NODE_FLAT || fixed->kind == NODE_PAGES)
			return data_of_layer(tree, fixed->kind, &directory->id, child, err);
		*child =
			locator_of(fixed->kind,
				   directory->kind == NODE_ROOT ? NULL : &directory->id, TOP_ENTRY);
		return 0;
	}
	if (key_is_in_clones(directory))
		return clones_child(tree->access, tree->contents, directory, name, child, err);
	if (!mirrors_manifest(directory))
		return child_in_store(tree, directory->kind, name, child, err);
	ret = content_get_manifest(tree->contents, &directory->id, &snapshot, err);
	return ret < 0 ? ret : child_in_manifest(snapshot->manifest, directory, name, child, err);
}

int tree_listed_child(struct tree *tree, const struct node_key *directory, const char *name,
		      struct node_key *key)
{
	struct locator child = { 0 };
	int ret;

	if (is_named_by_id(directory->kind))
		ret = child_by_id(directory->kind, name, &child) ? 0 : -ENOENT;
	else
		ret = tree_child(tree, directory, name, &child, NULL);
	*key = child.key;
	return ret;
}

bool tree_name_is_volatile(const struct node_key *child)
{
	return child->kind == NODE_TAG || child->kind == NODE_LAYER ||
	       key_has_many_origins(child) || child->kind > NODE_CLONES ||
	       (child->kind == NODE_FILES && child->entry == TOP_ENTRY);
}

int tree_link_target(struct tree *tree, const struct node_key *link, char target[PATH_MAX],
		     struct layerfs_error *err)
{
	CLEANUP(content_putp) struct content *snapshot = NULL;
	const struct manifest_entry *file;
	char *end;
	int ret;

	if (link->kind == NODE_TAG) {
		snprintf(target, PATH_MAX, "../snapshots/%s", id_hex(&link->id).text);
		return 0;
	}
	if (link->kind == NODE_CLONE_MAPS) {
		snprintf(target, PATH_MAX, "../../snapshots/%s/MAPS", id_hex(&link->id).text);
		return 0;
	}
	ret = content_get_manifest(tree->contents, &link->id, &snapshot, err);
	if (ret < 0)
		return ret;
	file = &snapshot->manifest->entries[link->entry];

	/* Out of snapshots/HEX/LAYERS/FILE, and of each directory in the file's path. */
	end = stpcpy(target, "../../../../");
	for (const char *slash = file->path; (slash = strchr(slash, '/')); slash++)
		end = stpcpy(end, "../");
	stpcpy(stpcpy(end, "layers/"), id_hex(&file->layers[link->detail]).text);
	return 0;
}

char *tree_path_of_data(struct contents *contents, const struct locator *locator)
{
	CLEANUP(content_putp) struct content *snapshot = NULL;
	const struct origin *origin = &locator->origin;

	if (locator->key.kind == NODE_IMAGE)
		return string_format("images/%s", id_hex(&locator->key.id).text);
	if (origin->kind == ORIGIN_LAYER)
		return string_format("layers/%s/%s", id_hex(&origin->id).text,
				     locator->key.kind == NODE_PAGES ? "pages" : "flat");
	if (content_get_manifest(contents, &origin->id, &snapshot, NULL) < 0)
		return NULL;
	return string_format("snapshots/%s/%s", id_hex(&origin->id).text,
			     snapshot->manifest->entries[origin->entry].path);
}

int tree_measure(struct tree *tree, const struct locator *locator, struct measures *measures,
		 struct layerfs_error *err)
{
	CLEANUP(content_putp) struct content *content = NULL;
	char target[PATH_MAX];
	int ret = 0;

	*measures = (struct measures){ 0 };
	if (key_is_report(&locator->key)) {
		measures->size = REPORT_NOMINAL_BYTES;
	} else if (key_file_type(&locator->key) == S_IFLNK) {
		ret = tree_link_target(tree, &locator->key, target, err);
		measures->size = ret == 0 ? strlen(target) : 0;
	} else if (locator->key.kind == NODE_CLONE_DISK) {
		struct disk_attributes disk = { 0 };

		ret = clones_stat_disk(tree->access, tree->contents, &locator->key, &disk,
				       tree->mode, err);
		*measures = disk.measures;
	} else if (key_file_type(&locator->key) == S_IFREG) {
		ret = content_get(tree->contents, locator, &content, tree->mode, err);
		if (ret == 0)
			*measures = content->measures;
	}
	if (ret == 0 || locator->key.kind != NODE_STACK)
		return ret;

	/* It is the open that fails. A failed lookup would cut those who map it off its name. */
	*measures = (struct measures){ .size = locator->key.detail, .blocks = BLOCKS_UNKNOWN };
	return 0;
}

/* What the origin of @locator has now by the name that led to it. */
static int data_of_origin(struct tree *tree, const struct locator *locator, struct locator *data,
			  struct layerfs_error *err)
{
	CLEANUP(content_putp) struct content *snapshot = NULL;
	const struct origin *origin = &locator->origin;
	int ret;

	if (origin->kind == ORIGIN_LAYER)
		return data_of_layer(tree, locator->key.kind == NODE_PAGES ? NODE_PAGES : NODE_FLAT,
				     &origin->id, data, err);
	ret = content_get_manifest(tree->contents, &origin->id, &snapshot, err);
	if (ret == 0 && origin->entry < snapshot->manifest->entry_count)
		*data = locator_of_file(snapshot->manifest, origin->entry);
	return ret;
}

int tree_check_origin(struct tree *tree, const struct locator *locator, struct layerfs_error *err)
{
	const struct origin *origin = &locator->origin;
	struct locator data = { 0 };
	int ret = 0;

	if (origin->kind == ORIGIN_SNAPSHOT)
		ret = access_snapshot(tree->access, &origin->id, err);
	else if (origin->kind == ORIGIN_LAYER)
		ret = access_layer(tree->access, &origin->id, err);
	if (ret < 0 || !key_takes_mask(&locator->key))
		return ret;

	/* A worker may have died while it changed the origin of this node, or its mask has changed.
	 */
	ret = data_of_origin(tree, locator, &data, err);
	if (ret == 0 && key_compare(&data.key, &locator->key) != 0)
		return error_set(err, key_has_many_origins(&locator->key) ? -ENOENT : -ESTALE,
				 "%s has no such file", id_hex(&origin->id).text);
	return ret;
}

static int each_name_in_manifest(const struct manifest *manifest, uint32_t directory,
				 int (*visit)(void *, const char *, struct layerfs_error *),
				 void *context, struct layerfs_error *err)
{
	const struct manifest_entry *parent =
		directory == TOP_ENTRY ? NULL : &manifest->entries[directory];
	size_t skip = parent ? strlen(parent->path) + 1 : 0;
	int ret = 0;

	for (size_t i = 0; parent && ret == 0 && i < parent->layer_count; i++) {
		char name[24];

		snprintf(name, sizeof(name), LINK_NAME_FORMAT, i);
		ret = visit(context, name, err);
	}
	for (size_t i = parent ? directory + 1 : 0; ret == 0 && i < manifest->entry_count; i++) {
		/* NOLINTNEXTLINE(clang-analyzer-core.NullDereference) */
		const char *path = manifest->entries[i].path;

		if (parent && (strncmp(path, parent->path, skip - 1) != 0 || path[skip - 1] != '/'))
			break;
		if (!strchr(path + skip, '/'))
			ret = visit(context, path + skip, err);
	}
	return ret;
}

int tree_each_name(struct tree *tree, const struct node_key *directory,
		   int (*visit)(void *context, const char *name, struct layerfs_error *err),
		   void *context, struct layerfs_error *err)
{
	CLEANUP(content_putp) struct content *snapshot = NULL;
	int ret = 0;

	if (directory->kind == NODE_TAGS)
		return access_each(tree->access, AREA_TAGS, visit, context, err);
	if (directory->kind == NODE_SNAPSHOTS)
		return access_each(tree->access, AREA_SNAPSHOTS, visit, context, err);
	if (directory->kind == NODE_LAYERS)
		return access_each(tree->access, AREA_LAYERS, visit, context, err);
	if (directory->kind == NODE_IMAGES)
		return access_each(tree->access, AREA_IMAGES, visit, context, err);
	if (directory->kind == NODE_CLONES)
		return store_each(tree->contents->store, AREA_CLONES, visit, context, err);
	if (directory->kind == NODE_CLONE_FILES) {
		uint32_t entry = TOP_ENTRY;

		ret = clones_find_directory(tree->access, tree->contents, directory, &snapshot,
					    &entry, err);
		return ret ?: each_name_in_manifest(snapshot->manifest, entry, visit, context, err);
	}

	for (size_t i = 0; ret == 0 && i < ARRAY_SIZE(fixed_names); i++)
		if (holds_fixed(directory, &fixed_names[i]))
			ret = visit(context, fixed_names[i].name, err);
	if (ret < 0 || !mirrors_manifest(directory))
		return ret;
	ret = content_get_manifest(tree->contents, &directory->id, &snapshot, err);
	if (ret < 0)
		return ret;
	return each_name_in_manifest(snapshot->manifest, directory->entry, visit, context, err);
}
