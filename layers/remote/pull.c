/* The second half of a pull: the layers, whole or lazily, and then the snapshot and its tag. */
#include "layers/audit.h"
#include "layers/lazy/complete.h"
#include "layers/lazy/lazy.h"
#include "layers/lazy/lazy_blob.h"
#include "layers/lazy/origin.h"
#include "layers/records/ancestry.h"
#include "layers/records/confidential.h"
#include "layers/records/image_record.h"
#include "layers/records/tagging.h"
#include "layers/records/working_set_write.h"
#include "layers/remote/backends/sealed.h"
#include "layers/remote/lookup.h"
#include "layers/remote/mark.h"
#include "layers/remote/provenance.h"
#include "layers/remote/sealed_blobs.h"
#include "layers/remote/working_sets.h"
#include "layers/store/lease.h"
#include "support/options.h"
#include "support/parallel.h"
#include "support/pipeline.h"

#define PARALLEL_LAYERS 4
#define PARALLEL_LAZY_LAYERS 16
/* Each stream also checks what it fetches. */
#define STREAMS_PER_LAYER MAX(4, pipeline_threads())

struct pulled_layer {
	struct layer *open;
	bool moved, new_origin;
};

struct pull {
	struct network network;
	struct blob_opener opener;
	struct remote_snapshot found;
	struct staging *staging; /* of the records, the manifest and the tag */
	const char *remote_tag;
	struct provenance provenance;
	bool lazy, is_confidential;
	int leases;
	struct pulled_layer *layers; /* in the order of found.layers */
};

static void pull_destroy(struct pull *pull)
{
	for (size_t i = 0; pull->layers && i < pull->found.layers.count; i++)
		layer_unref(pull->layers[i].open);
	free(pull->layers);
	staging_free(pull->staging);
	provenance_free(&pull->provenance);
	remote_snapshot_free(&pull->found);
	closep(&pull->leases);
	network_destroy(&pull->network);
}

static int take_leases(struct pull *pull, struct layerfs_error *err)
{
	const struct remote_snapshot *found = &pull->found;
	int ret;

	pull->leases = lease_holder_open(pull->network.store, err);
	ret = pull->leases < 0 ? pull->leases : lease_take(pull->leases, &found->manifest->id, err);
	for (size_t i = 0; ret == 0 && i < found->layers.count; i++)
		ret = lease_take(pull->leases, &found->layers.items[i], err);
	return ret;
}

static int audit_stored(struct layerfs_store *store, const struct layerfs_id *id,
			struct layerfs_error *err)
{
	struct blob *blob;
	int ret = blob_open_stored(store, id, &blob, err);

	return ret < 0 ? ret : audit_blob(blob, id, store->progress, err);
}

static void note_sealed_blobs(const struct pull *pull, const struct layerfs_id *id)
{
	struct sources sources = { 0 };

	remote_snapshot_sources(&pull->found, id, &sources, NULL);
	for (const struct source *source = sources.items; source < sources.items + sources.count;
	     source++)
		if (source->seal.is_set && source->remote->ops->mount_blob)
			sealed_blob_note(pull->network.store, id, source);
}

/* A file that is here already is checked too, so that pulling again repairs it. */
static int get_whole_layer(void *context, size_t index, struct layerfs_error *err)
{
	struct pull *pull = context;
	struct layerfs_store *store = pull->network.store;
	const struct layerfs_id *id = &pull->found.layers.items[index];
	struct sources sources = { 0 };
	struct fetch fetch = fetch_begin(&pull->network, id, &sources);
	int ret = store_has(store, AREA_LAYERS, id) ? audit_stored(store, id, err) : -ENOENT;

	if (is_damage(ret))
		store_warn(store, "%s; fetching it again", err->message);
	if (is_damage(ret) || ret == -ENOENT) {
		pull->layers[index].moved = true;
		fetch.progress = store->progress;
		ret = remote_snapshot_sources(&pull->found, id, &sources, err);
		if (ret == 0)
			ret = fetch_whole_layer(&fetch, STREAMS_PER_LAYER, err);
	}
	if (ret < 0)
		return ret;
	origin_remove(store, id);
	note_sealed_blobs(pull, id);
	return layer_open(store, id, &pull->layers[index].open, BLOB_WAIT, err);
}

static int begin_lazy_layer(void *context, size_t index, struct layerfs_error *err)
{
	struct pull *pull = context;
	struct layerfs_store *store = pull->network.store;
	const struct layerfs_id *id = &pull->found.layers.items[index];
	struct sources sources = { 0 };
	int ret;

	if (store_has(store, AREA_LAYERS, id) &&
	    layer_open(store, id, &pull->layers[index].open, BLOB_WAIT, NULL) == 0)
		return 0;
	pull->layers[index].moved = true;
	pull->layers[index].new_origin = !partial_exists(store, id);
	ret = remote_snapshot_sources(&pull->found, id, &sources, err);
	if (ret == 0)
		ret = fetch_start_of_layer(fetch_begin(&pull->network, id, &sources), err);
	return ret < 0 ? error_context(err, ret, "layer %s", id_hex(id).text) : 0;
}

static int record_origins(struct pull *pull, struct layerfs_error *err)
{
	CLEANUP(staging_freep) struct staging *staging = NULL;
	int ret = staging_begin(pull->network.store, &staging, err);

	for (size_t i = 0; ret == 0 && i < pull->found.layers.count; i++) {
		const struct layerfs_id *id = &pull->found.layers.items[i];
		struct sources sources;

		if (!pull->layers[i].moved)
			continue;
		ret = remote_snapshot_sources(&pull->found, id, &sources, err);
		if (ret == 0)
			ret = origin_stage(&pull->network, staging, id, &sources, err);
	}
	return ret < 0 ? ret : staging_publish(staging, err);
}

static int open_lazily(struct blob_opener *opener, struct layerfs_store *store,
		       const struct layerfs_id *id, const struct read_mode *mode,
		       struct blob_check *check, struct layerfs_error *err)
{
	(void)store;
	return lazy_blob_try(&CONTAINER_OF(opener, struct pull, opener)->network, id, mode, check,
			     err);
}

/* The copy is synced, so that after a power cut its extents are whole and verify stays clean. */
static int open_lazy_layer(void *context, size_t index, struct layerfs_error *err)
{
	struct pull *pull = context;
	const struct layerfs_id *id = &pull->found.layers.items[index];
	CLEANUP(partial_close) struct partial partial = PARTIAL_CLOSED;
	int ret;

	if (!pull->layers[index].moved)
		return 0;
	ret = layer_open(pull->network.store, id, &pull->layers[index].open, BLOB_WAIT, err);
	if (ret == 0 && partial_open(pull->network.store, id, &partial, NULL) == 0 &&
	    partial.fd >= 0 && fdatasync(partial.fd) < 0)
		return error_errno(err, "cannot write to store %s", pull->network.store->path);
	return ret;
}

static int get_lazy_layers(struct pull *pull, struct layerfs_error *err)
{
	struct layerfs_store *store = pull->network.store;
	struct blob_opener *before = store->opener;
	size_t count = pull->found.layers.count;
	int ret;

	store->opener = &pull->opener;
	ret = parallel_for(count, PARALLEL_LAZY_LAYERS, begin_lazy_layer, pull, err);
	if (ret == 0)
		ret = record_origins(pull, err);
	if (ret == 0)
		ret = parallel_for(count, PARALLEL_LAZY_LAYERS, open_lazy_layer, pull, err);
	store->opener = before;

	for (size_t i = 0; ret == -EBADMSG && i < count; i++)
		if (pull->layers[i].new_origin && !pull->layers[i].open)
			origin_remove(store, &pull->found.layers.items[i]);
	return ret;
}

/* Damage to it is no reason to do without the snapshot. */
static int get_provenance(struct pull *pull, struct layerfs_error *err)
{
	const struct remote_snapshot *found = &pull->found;
	int ret = provenance_fetch(found->remotes.items[found->chosen].remote,
				   &found->inventories[found->chosen], pull->remote_tag,
				   &pull->provenance, &pull->network.policy, err);

	if (ret != -EBADMSG && ret != -ENOENT)
		return ret;
	network_log(&pull->network, "left out its time, parent and labels: %s", err->message);
	return 0;
}

static int get_confidential_mark(struct pull *pull, struct layerfs_error *err)
{
	const struct remote_snapshot *found = &pull->found;
	int ret;

	if (pull->is_confidential)
		return 0;
	ret = remote_has_mark(found->remotes.items[found->chosen].remote, &found->manifest->id,
			      &pull->network.policy, err);
	pull->is_confidential = ret > 0;
	return MIN(ret, 0);
}

static int get_layers_or_records(void *context, size_t index, struct layerfs_error *err)
{
	struct pull *pull = context;
	const struct remote_snapshot *found = &pull->found;
	const struct working_set_source source = { found->remotes.items[found->chosen].remote,
						   &found->inventories[found->chosen],
						   &pull->network.policy };

	if (index == 1)
		return working_sets_fetch(&source, pull->network.store, found->manifest,
					  &found->layers, pull->staging, err);
	if (index == 2)
		return get_provenance(pull, err);
	if (index == 3)
		return get_confidential_mark(pull, err);
	if (index == 4) {
		remote_snapshot_collect_signatures(&pull->found, &pull->network);
		return 0;
	}
	if (pull->lazy)
		return get_lazy_layers(pull, err);
	return parallel_for(found->layers.count, PARALLEL_LAYERS, get_whole_layer, pull, err);
}

/* Layers that are each sound need not fit together as the manifest says. */
static int check_stacks(const struct pull *pull, struct layerfs_error *err)
{
	const struct manifest *manifest = pull->found.manifest;

	for (size_t i = 0; i < manifest->entry_count; i++) {
		CLEANUP(stack_freep) struct stack *stack = NULL;
		int ret = stack_open(pull->network.store, &manifest->entries[i], &stack, BLOB_WAIT,
				     err);

		if (ret < 0)
			return ret;
	}
	return 0;
}

/* Only its file's bytes prove a tree. A lazy pull lacks them, so it keeps the store's own tree. */
static int stage_images(const struct pull *pull, struct layerfs_error *err)
{
	struct layerfs_store *store = pull->network.store;
	const struct manifest *manifest = pull->found.manifest;
	const byte_list *bytes = &pull->found.images;
	CLEANUP(image_record_destroy) struct image_record record = { 0 };
	int ret = 0;

	if (!bytes->count || (pull->lazy && image_record_load(&record, store, manifest, NULL) == 0))
		return 0;
	if (!pull->lazy)
		ret = image_record_parse(&record, bytes->items, bytes->count, manifest, err);
	for (size_t i = 0; ret == 0 && !pull->lazy && i < record.trees.count; i++)
		ret = image_tree_check(&record.trees.items[i], store, manifest, err);
	return ret < 0 ? ret
		       : staging_put(pull->staging, AREA_IMAGES, id_hex(&manifest->id).text,
				     bytes->items, bytes->count, err);
}

static int list_public(const struct pull *pull, id_list *public, struct layerfs_error *err)
{
	const struct remote_snapshot *found = &pull->found;
	struct remote *remote = found->remotes.items[found->chosen].remote;
	int ret = 0;

	for (size_t i = 0; ret == 0 && remote_is_sealed(remote) && i < found->layers.count; i++) {
		struct seal seal;

		ret = remote_seal_of(remote, &found->layers.items[i], &seal, err);
		if (ret == 0 && !seal.is_set && array_push(public, found->layers.items[i]) < 0)
			ret = error_no_memory(err);
	}
	return ret;
}

static int list_ancestors(const struct pull *pull, id_list *here, struct layerfs_error *err)
{
	CLEANUP(array_freep) ancestry ancestors = { 0 };
	CLEANUP(array_freep) id_list all = { 0 };
	int ret = ancestry_add_lineage(&ancestors, &pull->provenance.lineage, err);

	if (ret == 0 && ancestors.count > 0)
		ret = store_list(pull->network.store, AREA_SNAPSHOTS, &all, err);
	for (size_t i = 0; ret == 0 && i < all.count; i++)
		if (ancestry_has(&ancestors, &all.items[i]) && array_push(here, all.items[i]) < 0)
			ret = error_no_memory(err);
	return ret;
}

/* An ancestor may be confidential here, and not where it comes from. Returns the turn. */
static int inherit(const struct pull *pull, struct layerfs_error *err)
{
	CLEANUP(array_freep) id_list sources = { 0 };
	CLEANUP(array_freep) id_list public = { 0 };
	const struct heir heir = { pull->found.manifest, &pull->provenance.lineage, &sources,
				   .is_confidential = pull->is_confidential, &public };

	return list_ancestors(pull, &sources, err)
		       ?: list_public(pull, &public, err)
		       ?: confidential_inherit(pull->network.store, pull->staging, &heir, err);
}

static int publish(struct pull *pull, const char *tag, const struct layerfs_tag_options *options,
		   struct layerfs_error *err)
{
	struct remote_snapshot *found = &pull->found;
	const struct manifest *manifest = found->manifest;
	const struct tagging tagging = { &manifest->id, tag, options, .made = &pull->provenance };
	CLEANUP(lease_end_turnp) int turn = -1;
	/* What was here already may be from a writer that died between its rename and its sync. */
	int ret = store_sync(pull->network.store, AREA_LAYERS, err);

	if (ret == 0 && pull->lazy)
		ret = store_sync(pull->network.store, AREA_PARTIAL, err);
	if (ret == 0 && found->signers.count)
		ret = signers_save(&found->signers, pull->network.store, &manifest->id, err);
	if (ret == 0)
		ret = staging_put(pull->staging, AREA_SNAPSHOTS, id_hex(&manifest->id).text,
				  manifest->text, manifest->text_len, err);
	turn = ret ?: inherit(pull, err);
	return turn < 0 ? turn : tagging_publish(pull->network.store, pull->staging, &tagging, err);
}

int layerfs_pull(struct layerfs_store *given, const char *remote, const char *tag,
		 const struct layerfs_pull_options *options, struct layerfs_transfer_report *report,
		 struct layerfs_error *err)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = NULL; /* its opener changes */
	int ret = OPTIONS_CHECK(options, LAYERFS_TRANSFER_PLAIN_HTTP | LAYERFS_PULL_LAZY, err);
	struct remote_name from;

	if (ret == 0)
		ret = tagging_check(given, tag, options->tagging, err)
			      ?: remote_parse(remote, tag, &from, err);
	if (ret == 0)
		ret = store_reopen(given, &store, err);
	if (ret != 0)
		return ret;

	CLEANUP(pull_destroy)
	struct pull pull = { .opener = { open_lazily },
			     .remote_tag = from.tag,
			     .lazy = options->flags & LAYERFS_PULL_LAZY,
			     .is_confidential = options->secret,
			     .leases = -1 };
	const id_list *layers = &pull.found.layers;

	network_init(&pull.network, store,
		     timeout_or(options->timeout_ms, REMOTE_DEFAULT_TIMEOUT_MS));
	ret = remote_snapshot_look_up(&pull.found, &pull.network, &from, options, err);
	if (ret == 0)
		ret = staging_begin(store, &pull.staging, err);
	if (ret == 0)
		ret = take_leases(&pull, err);
	/* Partial copies will be deleted on the strength of the whole files that are here. */
	if (ret == 0)
		ret = store_sync(store, AREA_LAYERS, err);
	if (ret < 0)
		return ret;
	pull.layers = calloc(layers->count + 1, sizeof(*pull.layers));
	if (!pull.layers)
		return error_no_memory(err);
	/* Once it has a trusted signature, a pull does not wait for a list of the others. */
	ret = parallel_for(options->trust ? 4 : 5, 5, get_layers_or_records, &pull, err);
	if (ret == 0)
		ret = check_stacks(&pull, err);
	if (ret == 0)
		ret = stage_images(&pull, err);
	if (ret == 0)
		ret = publish(&pull, tag, options->tagging, err);
	if (ret == 0)
		working_sets_trim(store);
	if (ret < 0 || !report)
		return ret;

	*report = (struct layerfs_transfer_report){ pull.found.manifest->id, layers->count,
						    .bytes = pull.network.traffic.bytes_fetched };
	for (size_t i = 0; i < layers->count; i++)
		report->layers_moved += pull.layers[i].moved;
	return 0;
}
