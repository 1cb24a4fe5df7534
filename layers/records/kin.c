#include "layers/records/kin.h"

#include <search.h>

enum trait {
	ABOVE_SNAPSHOT = 1 << 0,
	ABOVE_BASE = 1 << 1,
	BELOW_BASE = 1 << 2,
	BELOW_BETWEEN = 1 << 3,
	KIN = 1 << 4,
};

/* A snapshot that is in the store, or that a record names. Each is above and below itself. */
struct member {
	struct short_id id;
	unsigned traits;
	bool is_stored;
};

struct descent {
	struct member *ancestor, *heir;
};

struct family {
	const struct layerfs_store *store;
	const struct hidden *hidden;
	id_list stored;
	void *members; /* a tsearch() tree */
	ARRAY(struct descent) descents;
};

static void family_destroy(struct family *family)
{
	free(family->stored.items);
	tdestroy(family->members, free);
	free(family->descents.items);
}

/* Adds it if need be. NULL without memory. */
static struct member *member(struct family *family, const void *id)
{
	struct member *const *found = tfind(id, &family->members, short_id_compare);
	struct member *added;

	if (found)
		return *found;
	added = calloc(1, sizeof(*added));
	if (added)
		memcpy(&added->id, id, sizeof(added->id));
	if (added && !tsearch(added, &family->members, short_id_compare))
		free(TAKE_PTR(added));
	return added;
}

static int add_descents(struct family *family, const struct layerfs_id *id,
			const ancestry *ancestors, struct layerfs_error *err)
{
	struct member *heir = member(family, id);

	for (size_t i = 0; heir && i < ancestors->count; i++) {
		const struct descent descent = { member(family, &ancestors->items[i]), heir };

		if (!descent.ancestor || array_push(&family->descents, descent) < 0)
			return error_no_memory(err);
	}
	return heir ? 0 : error_no_memory(err);
}

/* After this, member() cannot fail for the snapshot, its base or any in the store. */
static int family_load(struct family *family, struct layerfs_error *err)
{
	const struct hidden *hidden = family->hidden;
	CLEANUP(array_freep) id_list recorded = { 0 };
	int ret = add_descents(family, &hidden->snapshot->id, hidden->ancestors, err)
			  ?: store_list(family->store, AREA_SNAPSHOTS, &family->stored, err)
			  ?: store_list(family->store, AREA_PROVENANCE, &recorded, err);

	if (ret == 0 && hidden->base && !member(family, hidden->base))
		return error_no_memory(err);
	for (size_t i = 0; ret == 0 && i < family->stored.count; i++) {
		struct member *each = member(family, &family->stored.items[i]);

		if (!each)
			return error_no_memory(err);
		each->is_stored = true;
	}
	for (size_t i = 0; ret == 0 && i < recorded.count; i++) {
		CLEANUP(array_freep) ancestry ancestors = { 0 };

		ret = ancestry_load(&ancestors, family->store, &recorded.items[i], err)
			      ?: add_descents(family, &recorded.items[i], &ancestors, err);
	}
	return ret;
}

/* From those that have @trait to their ancestors or their descendants, as its name says. */
static void spread(const struct family *family, enum trait trait)
{
	const bool goes_up = trait & (ABOVE_SNAPSHOT | ABOVE_BASE);

	for (bool has_spread = true; has_spread;) {
		has_spread = false;
		for (size_t i = 0; i < family->descents.count; i++) {
			const struct descent *each = &family->descents.items[i];
			const struct member *from = goes_up ? each->heir : each->ancestor;
			struct member *to = goes_up ? each->ancestor : each->heir;

			has_spread |= (from->traits & ~to->traits & trait) != 0;
			to->traits |= from->traits & trait;
		}
	}
}

static void spread_from(struct family *family, const struct layerfs_id *id, enum trait trait)
{
	member(family, id)->traits |= trait;
	spread(family, trait);
}

/* An ancestor that is gone may have been below the base: its record no longer tells. */
static void find_between(struct family *family)
{
	spread_from(family, family->hidden->base, ABOVE_BASE);
	spread_from(family, family->hidden->base, BELOW_BASE);
	if (!(member(family, &family->hidden->snapshot->id)->traits & BELOW_BASE))
		return;
	for (size_t i = 0; i < family->descents.count; i++) {
		struct member *each = family->descents.items[i].ancestor;

		if (each->traits & ABOVE_SNAPSHOT && !(each->traits & ABOVE_BASE) &&
		    (each->traits & BELOW_BASE || !each->is_stored))
			each->traits |= BELOW_BETWEEN;
	}
	spread(family, BELOW_BETWEEN);
}

static bool is_public(const struct hidden *hidden, const struct layerfs_id *layer)
{
	return hidden->public && id_list_find(hidden->public, layer);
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

static bool has_any(const struct layerfs_store *store, const struct layerfs_id *snapshot,
		    const id_list *layers)
{
	CLEANUP(manifest_freep) struct manifest *manifest = NULL;

	if (layers->count > 0)
		manifest_load(store, snapshot, &manifest, NULL);
	for (size_t i = 0; manifest && i < manifest->layer_count; i++)
		if (id_list_find(layers, &manifest->layers[i]))
			return true;
	return false;
}

/*
 * Layers tell of descent where no record does. These are its newest, unless an ancestor has that
 * too, and each that lies on a public one.
 */
static int list_telling_layers(struct family *family, id_list *layers, struct layerfs_error *err)
{
	const struct hidden *hidden = family->hidden;
	const struct manifest *snapshot = hidden->snapshot;
	const struct layerfs_id *newest = newest_layer(snapshot);

	if (newest && !is_public(hidden, newest) && array_push(layers, *newest) < 0)
		return error_no_memory(err);
	for (size_t i = 0; i < family->stored.count; i++) {
		const struct layerfs_id *id = &family->stored.items[i];

		if (member(family, id)->traits & ABOVE_SNAPSHOT && !id_equal(id, &snapshot->id) &&
		    has_any(family->store, id, layers))
			layers->count = 0;
	}
	for (const struct manifest_entry *file = snapshot->entries;
	     file < snapshot->entries + snapshot->entry_count; file++)
		for (size_t i = 1; i < file->layer_count && is_public(hidden, file->layers); i++)
			if (!is_public(hidden, &file->layers[i]) &&
			    array_push(layers, file->layers[i]) < 0)
				return error_no_memory(err);
	id_list_sort(layers);
	return 0;
}

int kin_find(const struct layerfs_store *store, const struct hidden *hidden, id_list *kin,
	     struct layerfs_error *err)
{
	const struct layerfs_id *own = &hidden->snapshot->id;
	CLEANUP(family_destroy) struct family family = { store, .hidden = hidden };
	CLEANUP(array_freep) id_list layers = { 0 };
	int ret = family_load(&family, err);

	if (ret != 0)
		return ret;
	spread_from(&family, own, ABOVE_SNAPSHOT);
	if (hidden->base)
		find_between(&family);
	ret = list_telling_layers(&family, &layers, err);
	for (size_t i = 0; i < family.stored.count; i++) {
		struct member *each = member(&family, &family.stored.items[i]);

		if ((each->traits & BELOW_BETWEEN && each->traits & BELOW_BASE) ||
		    has_any(store, &family.stored.items[i], &layers))
			each->traits |= KIN;
	}
	spread_from(&family, own, KIN);
	for (size_t i = 0; ret == 0 && i < family.stored.count; i++) {
		const struct layerfs_id *id = &family.stored.items[i];

		if (member(&family, id)->traits & KIN && !id_equal(id, own) &&
		    array_push(kin, *id) < 0)
			ret = error_no_memory(err);
	}
	return ret;
}
