/* layerfs_list(): what a store holds and what that costs. */
#include <fcntl.h>

#include <layerfs/inspect.h>

#include "layers/lazy/copy/partial.h"
#include "layers/records/image_record.h"
#include "layers/records/provenance.h"
#include "layers/records/signature.h"
#include "layers/records/working_set.h"
#include "layers/store/envelope.h"
#include "layers/store/tag.h"
#include "support/options.h"

struct listing {
	struct layerfs_listing public;
	tag_list tags;
	const struct layerfs_selector *selector;
	uint64_t now_us;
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

static int compare_name_with_tag(const void *name, const void *tag)
{
	return strcmp(name, ((const struct layerfs_tag_info *)tag)->name);
}

const struct layerfs_tag_info *layerfs_listing_tag(const struct layerfs_listing *listing,
						   const char *name)
{
	return bsearch(name, listing->tags, listing->tag_count, sizeof(*listing->tags),
		       compare_name_with_tag);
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

		ret = outline_load(store, &ids.items[i], &manifest, err);
		if (ret < 0 && ret != -ENOENT && !is_damage(ret))
			return ret;
		*row = (struct layerfs_snapshot_info){ .id = ids.items[i],
						       .damaged = !manifest,
						       .encrypted =
							       manifest && manifest->is_outline };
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

static const char **copy_labels(struct listing *listing, const label_set *labels)
{
	const char **copy = allocate(listing, labels->count, sizeof(*copy));

	for (size_t i = 0; copy && i < labels->count; i++)
		if (!(copy[i] = duplicate(listing, labels->items[i], strlen(labels->items[i]) + 1)))
			return NULL;
	return copy;
}

/* Makes a row of each tag that the selector picks. A snapshot is left out unless one is its own. */
static int select_tags(struct listing *listing, struct layerfs_store *store, bool reads_records,
		       struct layerfs_error *err)
{
	struct layerfs_listing *public = &listing->public;
	struct layerfs_tag_info *rows = allocate(listing, listing->tags.count, sizeof(*rows));

	if (!(public->tags = rows))
		return error_no_memory(err);
	for (size_t i = 0; i < listing->tags.count; i++) {
		const struct tag *tag = &listing->tags.items[i];
		struct layerfs_snapshot_info *snapshot = FIND(public, snapshot, &tag->id);
		CLEANUP(provenance_free) struct provenance record = { 0 };
		int ret = reads_records && !tag->damaged && !(snapshot && snapshot->encrypted)
				  ? provenance_of(store, &tag->id, tag->name, &record, err)
				  : 0;
		const bool picked = selector_matches(listing->selector, listing->now_us, &record);

		if (ret < 0)
			return ret;
		if (snapshot)
			snapshot->left_out = (snapshot->tag_count += picked) == 0;
		if (!picked)
			continue;
		rows[public->tag_count] =
			(struct layerfs_tag_info){ tag->name, snapshot, record.tagged_us,
						   copy_labels(listing, &record.labels),
						   .label_count = record.labels.count };
		if (!rows[public->tag_count++].labels)
			return error_no_memory(err);
	}
	return 0;
}

static int compare_short_ids(const void *a, const void *b)
{
	return memcmp(a, b, sizeof(struct short_id));
}

static int add_lineage(struct listing *listing, struct layerfs_store *store,
		       struct layerfs_snapshot_info *row)
{
	const struct layerfs_listing *public = &listing->public;
	CLEANUP(provenance_free) struct provenance record = { 0 };
	const struct lineage *lineage = &record.lineage;
	struct stat st;

	if (fstatat(store->area_fds[AREA_PROVENANCE], id_hex(&row->id).text, &st, 0) < 0 ||
	    provenance_load(store, &row->id, NULL, &record, NULL) < 0)
		return 0;
	row->own_bytes += (uint64_t)st.st_size;
	listing->public.stored_bytes += (uint64_t)st.st_size;
	row->created_us = lineage->created_us;
	if (!lineage->has_parent)
		return 0;
	row->parent = duplicate(listing, &lineage->parent, sizeof(lineage->parent));
	row->ancestor = FIND(public, snapshot, &lineage->parent);
	for (size_t i = 0; !row->ancestor && i < lineage->ancestor_count; i++)
		row->ancestor = bsearch(&lineage->ancestors[i], public->snapshots,
					public->snapshot_count, sizeof(*row), compare_short_ids);
	return row->parent ? 0 : -ENOMEM;
}

/* The labels of one tag, present or past, on their way into those of its snapshot. */
struct sighting {
	struct layerfs_snapshot_info *snapshot;
	uint64_t tagged_us;
	const char *label;
};

struct labelling {
	struct listing *listing;
	struct layerfs_store *store;
	ARRAY(struct sighting) sightings;
	bool *was_tagged, *was_picked; /* by snapshot, for those that have no tag now */
};

static int add_sightings(struct labelling *labelling, const struct layerfs_tag_info *tag)
{
	struct layerfs_snapshot_info *snapshot = (struct layerfs_snapshot_info *)tag->snapshot;
	int ret = tag->labels ? 0 : -ENOMEM;

	for (size_t i = 0; ret == 0 && snapshot && i < tag->label_count; i++)
		ret = array_push(&labelling->sightings,
				 (struct sighting){ snapshot, tag->tagged_us, tag->labels[i] });
	return ret;
}

static int add_past_tag(void *context, const char *name, struct layerfs_error *err)
{
	struct labelling *labelling = context;
	struct listing *listing = labelling->listing;
	CLEANUP(provenance_free) struct provenance record = { 0 };
	struct layerfs_tag_info past = { 0 };
	struct layerfs_id id;

	if (store_name_owner(name, &id))
		past.snapshot = FIND(&listing->public, snapshot, &id);
	if (!past.snapshot || past.snapshot->tag_count > 0 || past.snapshot->left_out ||
	    provenance_load_named(labelling->store, name, &record, NULL) < 0)
		return 0;
	labelling->was_tagged[past.snapshot - listing->public.snapshots] = true;
	if (!selector_matches(listing->selector, listing->now_us, &record))
		return 0;
	labelling->was_picked[past.snapshot - listing->public.snapshots] = true;
	past.tagged_us = record.tagged_us;
	past.labels = copy_labels(listing, &record.labels);
	past.label_count = record.labels.count;
	return add_sightings(labelling, &past) < 0 ? error_no_memory(err) : 0;
}

static int compare_sightings(const void *left, const void *right)
{
	const struct sighting *a = left, *b = right;

	if (a->snapshot != b->snapshot)
		return a->snapshot < b->snapshot ? -1 : 1;
	return label_compare(a->label, b->label)
		       ?: (a->tagged_us > b->tagged_us) - (a->tagged_us < b->tagged_us);
}

static int unite_labels(struct listing *listing, struct sighting *sightings, size_t count)
{
	const char **next = allocate(listing, count, sizeof(*next));

	if (next && count > 0)
		qsort(sightings, count, sizeof(*sightings), compare_sightings);
	for (size_t i = 0; next && i < count; i++) {
		struct layerfs_snapshot_info *snapshot = sightings[i].snapshot;

		if (snapshot->label_count > 0 && label_compare(next[-1], sightings[i].label) == 0)
			continue;
		if (snapshot->label_count++ == 0)
			snapshot->labels = next;
		*next++ = sightings[i].label;
	}
	return next ? 0 : -ENOMEM;
}

static int add_provenance(struct listing *listing, struct layerfs_store *store,
			  struct layerfs_error *err)
{
	const struct layerfs_listing *public = &listing->public;
	struct labelling labelling = {
		listing, store,
		.was_tagged = allocate(listing, public->snapshot_count, sizeof(bool)),
		.was_picked = allocate(listing, public->snapshot_count, sizeof(bool))
	};
	int ret = labelling.was_tagged && labelling.was_picked ? 0 : -ENOMEM;

	if (ret == 0)
		ret = store_each(store, AREA_PROVENANCE, add_past_tag, &labelling, err);
	for (size_t i = 0; ret == 0 && i < public->tag_count; i++)
		ret = add_sightings(&labelling, &public->tags[i]);
	if (ret == 0)
		ret = unite_labels(listing, labelling.sightings.items, labelling.sightings.count);
	for (size_t i = 0; ret == 0 && i < public->snapshot_count; i++) {
		struct layerfs_snapshot_info *row =
			(struct layerfs_snapshot_info *)&public->snapshots[i];

		ret = add_lineage(listing, store, row);
		if (labelling.was_tagged[i])
			row->left_out = !labelling.was_picked[i];
		else if (row->tag_count == 0 && !row->left_out)
			row->left_out = !selector_matches(
				listing->selector, listing->now_us,
				&(struct provenance){ .tagged_us = row->created_us });
	}
	free(labelling.sightings.items);
	return ret == -ENOMEM ? error_no_memory(err) : ret;
}

static int add_tag_names(struct listing *listing)
{
	const struct layerfs_listing *public = &listing->public;
	const struct layerfs_tag_info *rows = public->tags;
	const char **names = allocate(listing, public->tag_count, sizeof(*names));

	if (!names)
		return -ENOMEM;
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
	bool is_whole;

	if (ret != 0)
		return ret; // NOLINT(clang-analyzer-unix.Malloc)
	is_whole = !(options->flags & LAYERFS_LIST_TAG_NAMES);
	listing->selector = options->selector;
	listing->now_us = provenance_now_us();
	/* Tags first: a snapshot is there before its tag is. */
	ret = selector_check(options->selector, err) ?: tag_list_read(store, &listing->tags, err);
	if (ret == 0 && is_whole)
		ret = add_snapshots(listing, store, &layers, err);
	if (ret == 0)
		ret = select_tags(listing, store, is_whole || !selector_is_empty(options->selector),
				  err);
	if (ret == 0 && is_whole)
		ret = add_provenance(listing, store, err);
	if (ret == 0 && (add_tag_names(listing) < 0 || add_layers(listing, store, &layers) < 0))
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
