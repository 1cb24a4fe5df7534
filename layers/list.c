/* layerfs_list(): what a store holds and what that costs. */
#include <fcntl.h>

#include <layerfs/inspect.h>

#include "layers/lazy/copy/partial.h"
#include "layers/records/image_record.h"
#include "layers/records/signature.h"
#include "layers/records/working_set.h"
#include "layers/store/tag.h"
#include "support/options.h"

struct listing {
	struct layerfs_listing public;
	tag_list tags;
	ARRAY(void *) blocks; /* all else that it points to */
};

DEFINE_CLEANUP(struct layerfs_listing *, layerfs_listing_free)

/* Zeroed, and freed with the listing. */
static void *allocate(struct listing *listing, size_t count, size_t size)
{
	void *block = array_reserve(&listing->blocks, 1) < 0 ? NULL : calloc(count ?: 1, size);

	return block ? listing->blocks.items[listing->blocks.count++] = block : NULL;
}

static void *duplicate(struct listing *listing, const void *bytes, size_t len)
{
	void *copy = allocate(listing, len, 1);

	return copy && len ? memcpy(copy, bytes, len) : copy;
}

/* Both kinds of row begin with their ID. */
static void *find_row(const void *rows, size_t count, size_t size, const struct layerfs_id *id)
{
	return count ? bsearch(id, rows, count, size, id_compare) : NULL;
}

#define FIND(listing, kind, id)                                                                    \
	((struct layerfs_##kind##_info *)find_row((listing)->kind##s, (listing)->kind##_count,     \
						  sizeof(*(listing)->kind##s), id))

const struct layerfs_snapshot_info *layerfs_listing_snapshot(const struct layerfs_listing *listing,
							     const struct layerfs_id *id)
{
	return FIND(listing, snapshot, id);
}

const struct layerfs_layer_info *layerfs_listing_layer(const struct layerfs_listing *listing,
						       const struct layerfs_id *id)
{
	return FIND(listing, layer, id);
}

static int add_files(struct listing *listing, struct layerfs_snapshot_info *snapshot,
		     const struct manifest *manifest)
{
	struct layerfs_file_info *files = allocate(listing, manifest->entry_count, sizeof(*files));

	for (size_t i = 0; files && i < manifest->entry_count; i++) {
		const struct manifest_entry *entry = &manifest->entries[i];
		struct layerfs_file_info *file = &files[snapshot->file_count];

		if (entry->is_directory)
			continue;
		file->name = duplicate(listing, entry->path, strlen(entry->path) + 1);
		file->layers = duplicate(listing, entry->layers,
					 entry->layer_count * sizeof(*entry->layers));
		if (!file->name || !file->layers)
			return -ENOMEM;
		file->layer_count = entry->layer_count;
		snapshot->size += file->size = entry->length;
		snapshot->file_count++;
	}
	snapshot->files = files;
	snapshot->layer_count = manifest->layer_count;
	listing->public.stored_bytes += snapshot->own_bytes = manifest->text_len;
	return files ? 0 : -ENOMEM;
}

static int add_snapshots(struct listing *listing, struct layerfs_store *store, id_list *layers,
			 struct layerfs_error *err)
{
	CLEANUP(array_freep) id_list ids = { 0 };
	int ret = store_list(store, AREA_SNAPSHOTS, &ids, err);
	struct layerfs_snapshot_info *rows = allocate(listing, ids.count, sizeof(*rows));
	size_t sorted = 0;

	if (!(listing->public.snapshots = rows))
		return error_no_memory(err);
	for (size_t i = 0; ret == 0 && i < ids.count; i++) {
		CLEANUP(manifest_freep) struct manifest *manifest = NULL;
		struct layerfs_snapshot_info *row = &rows[listing->public.snapshot_count];

		ret = manifest_load(store, &ids.items[i], &manifest, err);
		if (ret < 0 && ret != -ENOENT && !is_damage(ret))
			return ret;
		*row = (struct layerfs_snapshot_info){ .id = ids.items[i], .damaged = !manifest };
		listing->public.snapshot_count += ret != -ENOENT; /* gc may have taken it */
		if (manifest &&
		    (add_files(listing, row, manifest) < 0 ||
		     id_list_merge(layers, &sorted, manifest->layers, manifest->layer_count) < 0))
			return error_no_memory(err);
		ret = progress_advance(store->progress, 0, err);
	}
	id_list_sort(layers);
	return ret;
}

static int add_tags(struct listing *listing)
{
	struct layerfs_listing *public = &listing->public;
	struct layerfs_tag_info *rows = allocate(listing, listing->tags.count, sizeof(*rows));
	const char **names = allocate(listing, listing->tags.count, sizeof(*names));

	if (!rows || !names)
		return -ENOMEM;
	public->tags = rows;
	public->tag_count = listing->tags.count;
	for (size_t i = 0; i < public->tag_count; i++) {
		struct layerfs_snapshot_info *snapshot =
			FIND(public, snapshot, &listing->tags.items[i].id);

		rows[i] = (struct layerfs_tag_info){ .name = listing->tags.items[i].name,
						     .snapshot = snapshot };
		if (snapshot)
			snapshot->tag_count++;
	}
	/* Each snapshot gets its stretch of the names, which is filled from the end. */
	for (size_t i = public->tag_count; i-- > 0;) {
		struct layerfs_snapshot_info *snapshot =
			(struct layerfs_snapshot_info *)rows[i].snapshot;

		if (snapshot && !snapshot->tags)
			snapshot->tags = names += snapshot->tag_count;
		if (snapshot)
			*(const char **)--snapshot->tags = rows[i].name;
	}
	return 0;
}

/* Counts each layer's users, or else charges them for it. One that is listed twice counts once. */
static void account(struct layerfs_listing *listing, size_t *last_user, bool charges)
{
	memset(last_user, -1, listing->layer_count * sizeof(*last_user));
	for (size_t s = 0; s < listing->snapshot_count; s++) {
		struct layerfs_snapshot_info *user =
			(struct layerfs_snapshot_info *)&listing->snapshots[s];

		for (size_t f = 0; f < user->file_count; f++) {
			for (size_t i = 0; i < user->files[f].layer_count; i++) {
				struct layerfs_layer_info *layer =
					FIND(listing, layer, &user->files[f].layers[i]);

				if (TAKE_VALUE(last_user[layer - listing->layers], s) == s)
					continue;
				if (charges)
					*(layer->snapshots > 1 ? &user->shared_bytes
							       : &user->own_bytes) +=
						layer->stored_bytes;
				else
					layer->snapshots++;
			}
		}
	}
}

static int add_layers(struct listing *listing, struct layerfs_store *store, const id_list *ids)
{
	struct layerfs_layer_info *rows = allocate(listing, ids->count, sizeof(*rows));
	size_t *last_user = allocate(listing, ids->count, sizeof(*last_user));

	if (!rows || !last_user)
		return -ENOMEM;
	for (size_t i = 0; i < ids->count; i++) {
		struct stat st;

		rows[i].id = ids->items[i];
		rows[i].whole = fstatat(store->area_fds[AREA_LAYERS], id_hex(&rows[i].id).text, &st,
					AT_SYMLINK_NOFOLLOW) == 0;
		rows[i].stored_bytes = rows[i].whole ? (uint64_t)st.st_size
						     : partial_stored_bytes(store, &rows[i].id);
		listing->public.stored_bytes += rows[i].stored_bytes;
	}
	listing->public.layers = rows;
	listing->public.layer_count = ids->count;
	account(&listing->public, last_user, false);
	account(&listing->public, last_user, true);
	return 0;
}

int layerfs_list(struct layerfs_store *store, const struct layerfs_list_options *options,
		 struct layerfs_listing **out, struct layerfs_error *err)
{
	struct listing *listing = calloc(1, sizeof(*listing));
	CLEANUP(layerfs_listing_freep) struct layerfs_listing *public = (void *)listing;
	CLEANUP(array_freep) id_list layers = { 0 };
	int ret = listing ? OPTIONS_CHECK(options, LAYERFS_LIST_TAG_NAMES, err)
			  : error_no_memory(err);

	/* Tags first: a snapshot is there before its tag is. */
	if (ret == 0)
		ret = tag_list_read(store, &listing->tags, err);
	if (ret == 0 && !(options->flags & LAYERFS_LIST_TAG_NAMES))
		ret = add_snapshots(listing, store, &layers, err);
	if (ret == 0 && (add_tags(listing) < 0 || add_layers(listing, store, &layers) < 0))
		ret = error_no_memory(err);
	if (ret == 0)
		*out = TAKE_PTR(public);
	return ret; // NOLINT(clang-analyzer-unix.Malloc)
}

void layerfs_listing_free(struct layerfs_listing *public)
{
	struct listing *listing = (struct listing *)public;

	if (!listing)
		return;
	for (size_t i = 0; i < listing->blocks.count; i++)
		free(listing->blocks.items[i]);
	free(listing->blocks.items);
	tag_list_free(&listing->tags);
	free(listing);
}

struct description {
	struct listing *listing;
	struct layerfs_store *store;
	struct layerfs_error cause, failure;
};

/* Keeps the cause of a negative @ret, since the rest is still worth knowing. */
static bool fails(struct description *description, int ret)
{
	if (ret < 0 && description->failure.code)
		store_warn(description->store, "%s", description->failure.message);
	if (ret < 0)
		description->failure = description->cause;
	return ret < 0;
}

static int describe_signers(struct description *description, struct layerfs_snapshot_info *row)
{
	CLEANUP(array_freep) signer_list signers = { 0 };
	int ret = signers_load(&signers, description->store, &row->id, &description->cause);
	const char **keys = allocate(description->listing, signers.count, sizeof(*keys));

	if (ret > 0)
		store_warn(description->store,
			   "a stored signature does not hold; sign or pull the snapshot again");
	for (size_t i = 0; i < signers.count; i++) {
		const struct public_key_text key = public_key_text(&signers.items[i].key);

		if (!keys || !(keys[i] = duplicate(description->listing, &key, sizeof(key))))
			return error_no_memory(&description->cause);
	}
	row->signers = keys;
	row->signer_count = signers.count;
	return ret;
}

static void describe_file(struct description *description, struct layerfs_file_info *file,
			  const struct manifest_entry *entry)
{
	CLEANUP(working_set_closep) struct working_set *set = NULL;
	int ret = working_set_open(description->store, entry, &set, &description->cause);

	/* It is only a hint, so a damaged one is no failure. */
	if (ret < 0 && ret != -ENOENT)
		store_warn(description->store, "%s", description->cause.message);
	if (ret == 0) {
		for (size_t i = 0; i < set->pages.count; i++)
			file->working_set_pages += set->pages.items[i] < pages_in(entry->length);
		file->working_set_bytes = set->stored_bytes;
		file->working_set_inherited = set->name.layers < entry->layer_count;
		file->working_set_learnt = set->flags & SET_LEARNT;
	}
	for (size_t i = 0; i < file->layer_count; i++) {
		struct layerfs_layer_info *row =
			FIND(&description->listing->public, layer, &file->layers[i]);
		CLEANUP(layer_unrefp) struct layer *layer = NULL;

		row->damaged = fails(description, layer_open(description->store, &row->id, &layer,
							     BLOB_WAIT, &description->cause));
		if (row->damaged)
			continue;
		row->data_pages = layer->index.data_pages;
		row->zero_pages = layer->zero_pages;
		row->copy_pages = layer->copy_pages;
		snprintf(row->compression, sizeof(row->compression), "%s",
			 compression_text(layer_stored_header(layer).compression).text);
	}
}

int layerfs_listing_describe(struct layerfs_listing *listing, struct layerfs_snapshot *snapshot,
			     struct layerfs_error *err)
{
	struct description description = { .listing = (struct listing *)listing,
					   .store = snapshot_store(snapshot) };
	const struct manifest *manifest = snapshot_manifest(snapshot);
	struct layerfs_snapshot_info *row = FIND(listing, snapshot, &manifest->id);
	CLEANUP(image_record_destroy) struct image_record images = { 0 };
	int ret;

	if (!row || row->damaged)
		return error_set(err, -EBADMSG, "the manifest of %s changed while it was read",
				 id_hex(&manifest->id).text);
	fails(&description, describe_signers(&description, row));
	ret = image_record_load(&images, description.store, manifest, &description.cause);
	fails(&description, ret == -ENOENT ? 0 : ret);
	for (size_t i = 0; i < row->file_count; i++) {
		struct layerfs_file_info *file = (struct layerfs_file_info *)&row->files[i];

		if (ret == 0 && i < images.trees.count)
			file->image = duplicate(description.listing, &images.trees.items[i].id,
						sizeof(*file->image));
		describe_file(&description, file, manifest_find(manifest, file->name));
	}
	if (err && description.failure.code)
		*err = description.failure;
	return description.failure.code;
}
