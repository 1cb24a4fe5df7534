#include "layers/lazy/relocate.h"

#include "layers/lazy/copy/partial.h"
#include "layers/records/confidential.h"
#include "support/bytes.h"
#include "support/io.h"

#define REST_NS (1000 * NS_PER_MS)
/* A search of many tags must leave most of the time for retries. */
#define RESTS_PER_SEARCH 4
#define MAX_LIKELY_SNAPSHOTS 8

/* Hold the network's lock. */
static struct fresh_look *find_look(const struct network *network, const struct layerfs_id *layer,
				    const struct source *source)
{
	for (size_t i = 0; i < network->looks.count; i++) {
		struct fresh_look *look = &network->looks.items[i];

		if (source_is_same(&look->source, source) && id_equal(&look->layer, layer))
			return look;
	}
	return NULL;
}

void relocate_recall(struct network *network, const struct layerfs_id *layer,
		     struct sources *sources)
{
	LOCK_SCOPE(&network->lock);

	for (size_t i = 0; i < sources->count; i++) {
		const struct fresh_look *look = find_look(network, layer, &sources->items[i]);

		if (look && look->has_moved)
			sources->items[i] = look->source;
	}
}

/* False if another thread is looking, or has just looked. */
static bool begin_look(struct network *network, const struct layerfs_id *layer,
		       const struct source *source, bool *likely_only)
{
	LOCK_SCOPE(&network->lock);
	struct fresh_look *look = find_look(network, layer, source);

	if (!look)
		return array_push(&network->looks,
				  (struct fresh_look){ *layer, *source, .next_ns = UINT64_MAX }) ==
		       0;
	if (now_ns() < look->next_ns)
		return false;
	look->next_ns = UINT64_MAX;
	*likely_only = now_ns() < look->next_of_all_ns;
	return true;
}

static void end_look(struct network *network, const struct layerfs_id *layer,
		     const struct source *source, bool has_moved, uint64_t searched_ns)
{
	LOCK_SCOPE(&network->lock);
	struct fresh_look *look = find_look(network, layer, source);

	look->next_ns = now_ns() + REST_NS;
	look->next_of_all_ns = MAX(look->next_of_all_ns, now_ns() + RESTS_PER_SEARCH * searched_ns);
	look->has_moved |= has_moved;
	if (has_moved)
		look->source = *source;
}

/* A snapshot with a layer that no remote has given was made here, and may never have been pushed.
 */
static bool was_pulled_with(const struct layerfs_store *store, const struct layerfs_id *snapshot,
			    const struct layerfs_id *layer, bool *lists_layer)
{
	CLEANUP(manifest_freep) struct manifest *manifest = NULL;
	bool is_all_lazy = true;

	*lists_layer = false;
	if (manifest_load(store, snapshot, &manifest, NULL) < 0)
		return false;
	for (size_t i = 0; i < manifest->layer_count; i++)
		*lists_layer |= id_equal(&manifest->layers[i], layer);
	for (size_t i = 0; *lists_layer && is_all_lazy && i < manifest->layer_count; i++)
		is_all_lazy = partial_exists(store, &manifest->layers[i]);
	return *lists_layer && is_all_lazy;
}

/*
 * The snapshot that @source came with, then the store's own that list the layer. To ask for one
 * tells the remote its ID, which is not for it to know of what is encrypted.
 */
static void list_likely(const struct layerfs_store *store, const struct layerfs_id *layer,
			const struct source *source, id_list *likely)
{
	CLEANUP(array_freep) id_list all = { 0 };
	CLEANUP(array_freep) id_list less_likely = { 0 };

	if (!bytes_are_zero(&source->snapshot, sizeof(source->snapshot)))
		array_push(likely, source->snapshot);
	if (!source->seal.is_set)
		store_list(store, AREA_SNAPSHOTS, &all, NULL);
	for (size_t i = 0; i < all.count && likely->count < MAX_LIKELY_SNAPSHOTS; i++) {
		bool lists_layer;

		if (id_equal(&all.items[i], &source->snapshot) ||
		    is_confidential(store, &all.items[i]))
			continue;
		if (was_pulled_with(store, &all.items[i], layer, &lists_layer))
			array_push(likely, all.items[i]);
		else if (lists_layer)
			array_push(&less_likely, all.items[i]);
	}
	for (size_t i = 0; i < less_likely.count && likely->count < MAX_LIKELY_SNAPSHOTS; i++)
		array_push(likely, less_likely.items[i]);
}

struct search {
	const struct layerfs_id *layer;
	struct source *source;
	struct backoff *backoff;
};

/* A snapshot may still name a blob that is gone, so only a file that answers counts. */
static int take_other_file(void *context, const struct inventory *inventory,
			   struct layerfs_error *err)
{
	const struct search *search = context;
	struct source *source = search->source;
	const struct layerfs_id *name = source->seal.is_set ? &source->seal.alias : search->layer;
	struct remote_object object;
	int ret;

	if (!inventory_find(inventory, AREA_LAYERS, name, &object) ||
	    strcmp(object.digest.text, source->digest.text) == 0)
		return -ENOENT;
	object.seal = source->seal;
	ret = remote_find_layer(source->remote, &object, search->layer, search->backoff, err);
	if (ret < 0)
		return backoff_gave_up(ret) ? ret : -ENOENT;
	*source =
		(struct source){ source->remote, object.digest, inventory->snapshot, source->seal };
	return 0;
}

static int look_afresh(const struct network *network, const struct layerfs_id *layer,
		       struct source *source, bool likely_only, struct backoff *backoff)
{
	struct search search = { layer, source, backoff };
	CLEANUP(array_freep) id_list likely = { 0 };
	struct remote *remote = source->remote;
	struct layerfs_error err;

	remote->one_range_only = remote->ignores_ranges = false;
	if (remote->ops->forget)
		remote->ops->forget(remote);
	if (!remote->ops->search)
		return -ENOENT;
	list_likely(network->store, layer, source, &likely);
	return remote->ops->search(
		remote, &likely, (struct snapshot_visitor){ take_other_file, &search, likely_only },
		backoff, &err);
}

bool relocate(struct network *network, const struct layerfs_id *layer, struct source *source,
	      struct backoff *backoff)
{
	uint64_t began_ns = now_ns();
	bool likely_only = false;
	int ret;

	if (!begin_look(network, layer, source, &likely_only))
		return false;
	ret = look_afresh(network, layer, source, likely_only, backoff);
	end_look(network, layer, source, ret == 0,
		 ret == -ENOENT && !likely_only ? now_ns() - began_ns : 0);
	return ret == 0;
}
