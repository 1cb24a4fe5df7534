#include "layers/records/confidential.h"

#include <fcntl.h>

#include "layers/records/last_capture.h"
#include "layers/records/provenance.h"
#include "support/io.h"

#define CHAIN_PREFIX "vm." /* then the boot's ID, a dot and the chain's */

struct confidential_name confidential_name(const struct layerfs_id *snapshot)
{
	struct confidential_name name;

	snprintf(name.text, sizeof(name.text), "%s.confidential", id_hex(snapshot).text);
	return name;
}

/* In doubt, it has. */
static bool has_mark(const struct layerfs_store *store, const char *name)
{
	const int area = store->area_fds[AREA_SIGNATURES];
	struct stat st;

	return area >= 0 && (fstatat(area, name, &st, AT_SYMLINK_NOFOLLOW) == 0 || errno != ENOENT);
}

bool is_confidential(const struct layerfs_store *store, const struct layerfs_id *snapshot)
{
	return has_mark(store, confidential_name(snapshot).text);
}

int confidential_stage(struct staging *staging, const struct layerfs_id *snapshot,
		       struct layerfs_error *err)
{
	return staging_put(staging, AREA_SIGNATURES, confidential_name(snapshot).text,
			   CONFIDENTIAL_TEXT, strlen(CONFIDENTIAL_TEXT), err);
}

/* The top of its deepest stack. */
static const struct layerfs_id *newest_layer(const struct manifest *snapshot)
{
	const struct manifest_entry *deepest = NULL;

	for (const struct manifest_entry *file = snapshot->entries;
	     file < snapshot->entries + snapshot->entry_count; file++)
		if (file->layer_count > 0 &&
		    (!deepest || file->layer_count > deepest->layer_count ||
		     (file->layer_count == deepest->layer_count && file->length > deepest->length)))
			deepest = file;
	return deepest ? &deepest->layers[deepest->layer_count - 1] : NULL;
}

static bool has_layer(const struct layerfs_store *store, const struct layerfs_id *snapshot,
		      const struct layerfs_id *layer)
{
	CLEANUP(manifest_freep) struct manifest *manifest = NULL;

	manifest_load(store, snapshot, &manifest, NULL);
	for (size_t i = 0; manifest && i < manifest->layer_count; i++)
		if (id_equal(&manifest->layers[i], layer))
			return true;
	return false;
}

/* A layer that only @snapshot and its descendants have, or NULL. */
static const struct layerfs_id *own_layer(const struct layerfs_store *store,
					  const struct manifest *snapshot, const id_list *public)
{
	const struct layerfs_id *layer = newest_layer(snapshot);
	CLEANUP(provenance_free) struct provenance record = { 0 };

	provenance_load(store, &snapshot->id, NULL, &record, NULL);
	if (!layer || id_list_find(public, layer) ||
	    (record.lineage.has_parent && has_layer(store, &record.lineage.parent, layer)))
		return NULL;
	return layer;
}

struct relative {
	struct layerfs_id id;
	struct lineage lineage;
	bool descends;
};
typedef ARRAY(struct relative) family; /* sorted by ID */

static int compare_short_ids(const void *a, const void *b)
{
	return memcmp(a, b, sizeof(struct short_id));
}

static bool descends(const family *all, const void *short_id)
{
	const struct relative *found =
		bsearch(short_id, all->items, all->count, sizeof(*found), compare_short_ids);

	return found && found->descends;
}

/* A record names only some ancestors of a long line, so this is repeated while it finds any. */
static bool find_more_descendants(const family *all)
{
	bool found_any = false;

	for (struct relative *each = all->items; each < all->items + all->count; each++) {
		if (each->descends || !each->lineage.has_parent)
			continue;
		each->descends = descends(all, &each->lineage.parent);
		for (size_t i = 0; i < each->lineage.ancestor_count; i++)
			each->descends |= descends(all, &each->lineage.ancestors[i]);
		found_any |= each->descends;
	}
	return found_any;
}

/* Layers tell of descent where there is no provenance. */
static int find_descendants(const struct layerfs_store *store, const struct manifest *snapshot,
			    const id_list *public, family *all, struct layerfs_error *err)
{
	const struct layerfs_id *layer = own_layer(store, snapshot, public);
	CLEANUP(array_freep) id_list ids = { 0 };
	int ret = store_list(store, AREA_SNAPSHOTS, &ids, err);

	for (const struct layerfs_id *id = ids.items; ret == 0 && id < ids.items + ids.count;
	     id++) {
		CLEANUP(provenance_free) struct provenance record = { 0 };
		const bool is_known =
			id_equal(id, &snapshot->id) || (layer && has_layer(store, id, layer));

		provenance_load(store, id, NULL, &record, NULL);
		if (array_push(all, (struct relative){ *id, record.lineage, is_known }) < 0)
			ret = error_no_memory(err);
	}
	while (ret == 0 && find_more_descendants(all))
		continue;
	return ret;
}

int confidential_mark(struct layerfs_store *store, const struct manifest *snapshot,
		      const id_list *public, struct layerfs_error *err)
{
	CLEANUP(staging_freep) struct staging *staging = NULL;
	CLEANUP(array_freep) family all = { 0 };
	int ret;

	if (is_confidential(store, &snapshot->id))
		return 0;
	ret = staging_begin(store, &staging, err)
		      ?: find_descendants(store, snapshot, public, &all, err);
	for (const struct relative *each = all.items; ret == 0 && each < all.items + all.count;
	     each++)
		if (each->descends && !id_equal(&each->id, &snapshot->id))
			ret = confidential_stage(staging, &each->id, err);
	/* Its own comes last, since that says that all this is done. */
	return ret ?: confidential_stage(staging, &snapshot->id, err) ?: staging_publish(staging, err);
}

struct chain_marks {
	const struct layerfs_store *store;
	char start[64]; /* of the names in this boot */
};

static struct chain_marks chain_marks(const struct layerfs_store *store)
{
	struct chain_marks marks = { .store = store };
	CLEANUP(freep) char *boot = NULL;

	read_whole_file(AT_FDCWD, "/proc/sys/kernel/random/boot_id", KIB, &boot, NULL);
	snprintf(marks.start, sizeof(marks.start), CHAIN_PREFIX "%.36s", boot ?: "");
	return marks;
}

static int forget_if_past(void *context, const char *name, struct layerfs_error *err)
{
	const struct chain_marks *marks = context;

	(void)err;
	if (string_starts(name, CHAIN_PREFIX) && !string_starts(name, marks->start))
		unlinkat(marks->store->area_fds[AREA_SIGNATURES], name, 0);
	return 0;
}

static int mark_chain(void *context, const char *record, struct layerfs_error *err)
{
	const struct chain_marks *marks = context;
	struct layerfs_id snapshot, chain;
	char name[NAME_MAX];

	(void)err;
	if (!last_capture_parse(record, &snapshot, &chain) ||
	    !is_confidential(marks->store, &snapshot))
		return 0;
	snprintf(name, sizeof(name), "%s.%s", marks->start, id_hex(&chain).text);
	/* gc must go on, above all on a full disk. */
	if (mknodat(marks->store->area_fds[AREA_SIGNATURES], name, S_IFREG | 0600, 0) < 0 &&
	    errno != EEXIST)
		store_warn(marks->store, "cannot note that the VM of %s is confidential: %s",
			   id_hex(&snapshot).text, strerror(errno));
	return 0;
}

void confidential_mark_chains(const struct layerfs_store *store)
{
	struct chain_marks marks = chain_marks(store);

	store_each(store, AREA_SIGNATURES, forget_if_past, &marks, NULL);
	store_each(store, AREA_CAPTURES, mark_chain, &marks, NULL);
}

bool chain_is_confidential(const struct layerfs_store *store, const struct layerfs_id *chain)
{
	char name[NAME_MAX];

	snprintf(name, sizeof(name), "%s.%s", chain_marks(store).start, id_hex(chain).text);
	return has_mark(store, name);
}
