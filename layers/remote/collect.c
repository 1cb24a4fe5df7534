/* layerfs_remote_gc(): deletes what the snapshots on a remote no longer need. */
#include "layers/records/provenance.h"
#include "layers/remote/gc_lock.h"
#include "layers/remote/survey.h"
#include "layers/store/envelope.h"
#include "layers/store/lease.h"
#include "support/options.h"
#include "support/parallel.h"

#define DEFAULT_GRACE_US ((uint64_t)24 * 3600 * 1000000)
/* What is listed may go before it is read, by an rm or another gc. */
#define MAX_SURVEYS 4
#define SURVEY_PAUSE_NS (200 * NS_PER_MS)

struct collection {
	struct survey survey;
	bool dry_run;
	uint64_t old_us; /* what was written after this is spared */
	entry_list entries, tags;
	struct gc_lock *gc_lock;
	bool sweeps_manifests;

	pthread_mutex_t lock; /* for all below */
	id_list spared;	      /* owners that stay, tagged or not */
	id_list roots;	      /* snapshots that stay */
	id_list read;	      /* of those, the ones whose layers are known */
	id_list layers;
	size_t sorted_layers;
	struct layerfs_gc_report report;
};

static void collection_destroy(struct collection *gc)
{
	free(gc->entries.items);
	free(gc->tags.items);
	free(gc->spared.items);
	free(gc->roots.items);
	free(gc->read.items);
	free(gc->layers.items);
	survey_end(&gc->survey);
}

/* Lists all but the tags. Manifests come late, as in a push, so that none misses its layers. */
static int find_spared(struct collection *gc, struct layerfs_error *err)
{
	int ret = 0;

	gc->entries.count = gc->spared.count = 0;
	for (enum store_area area = 0; ret == 0 && area < AREA_COUNT; area++)
		if (area != AREA_TAGS)
			ret = survey_list(&gc->survey, area, &gc->entries, err);
	for (size_t i = 0; ret == 0 && i < gc->entries.count; i++) {
		const struct remote_entry *entry = &gc->entries.items[i];
		struct layerfs_id owner;

		if (entry->written_us > gc->old_us && !is_removal_mark(entry, &owner) &&
		    store_name_owner(entry->name, &owner) && array_push(&gc->spared, owner) < 0)
			ret = error_no_memory(err);
	}
	return ret ?: unremoved_snapshots(&gc->entries, &gc->spared, err);
}

/* It is a store, whose own gc knows of pushes and mounts, and spares what is leased. */
static int collect_directory(struct collection *gc, struct layerfs_error *err)
{
	const struct layerfs_gc_options options = { .flags = gc->dry_run ? LAYERFS_GC_DRY_RUN : 0 };
	struct layerfs_store_options opening = gc->survey.listeners;
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = NULL;
	CLEANUP(closep) int leases = -1;
	int ret;

	opening.flags = LAYERFS_STORE_NO_CREATE;
	ret = layerfs_store_open_with(gc->survey.remote->location, &opening, &store, err)
		      ?: find_spared(gc, err);
	if (ret == 0 && (leases = lease_holder_open(store, err)) < 0)
		return leases;
	for (size_t i = 0; ret == 0 && i < gc->spared.count; i++)
		ret = lease_take(leases, &gc->spared.items[i], err);
	return ret ?: layerfs_gc(store, &options, &gc->report, err);
}

static int add_root(void *context, const struct sighted_tag *tag, struct layerfs_error *err)
{
	struct collection *gc = context;
	LOCK_SCOPE(&gc->lock);

	if (tag->state == -EMEDIUMTYPE || tag->state == TAG_LEAVING)
		return 0;
	if (tag->state < 0)
		return tag->state;
	return array_push(&gc->roots, tag->inventory.snapshot) < 0 ? error_no_memory(err) : 0;
}

static int find_roots(struct collection *gc, struct layerfs_error *err)
{
	int ret;

	gc->tags.count = gc->roots.count = 0;
	ret = survey_list(&gc->survey, AREA_TAGS, &gc->tags, err)
		      ?: survey_tags(&gc->survey, &gc->tags, add_root, gc, err);
	for (size_t i = 0; ret == 0 && i < gc->entries.count; i++) {
		struct layerfs_id id;

		if (gc->entries.items[i].area == AREA_SNAPSHOTS &&
		    id_from_hex(&id, gc->entries.items[i].name) && id_list_find(&gc->spared, &id) &&
		    array_push(&gc->roots, id) < 0)
			ret = error_no_memory(err);
	}
	id_list_sort(&gc->roots);
	return ret;
}

static int keep_layers_of(void *context, size_t index, struct layerfs_error *err)
{
	struct collection *gc = context;
	const struct inventory inventory = { .snapshot = gc->roots.items[index] };
	CLEANUP(manifest_freep) struct manifest *manifest = NULL;
	CLEANUP(array_freep) byte_list text = { 0 };
	int ret;

	if (id_list_find(&gc->read, &inventory.snapshot))
		return 0;
	ret = survey_get_manifest(&gc->survey, gc->survey.remote, &inventory, &text, err)
		      ?: outline_parse(text.items ?: "", text.count, &inventory.snapshot, &manifest,
				       err);
	if (ret != 0)
		return ret;
	LOCK_SCOPE(&gc->lock);

	ret = id_list_merge(&gc->layers, &gc->sorted_layers, manifest->layers,
			    manifest->layer_count);
	return ret < 0 ? error_no_memory(err) : 0;
}

static int mark(struct collection *gc, struct layerfs_error *err)
{
	int ret = -ENOENT;

	for (unsigned surveys = 0; ret == -ENOENT && surveys < MAX_SURVEYS; surveys++) {
		pause_ns(surveys ? SURVEY_PAUSE_NS : 0);
		ret = find_spared(gc, err) ?: find_roots(gc, err);
		if (ret == 0)
			ret = parallel_for(gc->roots.count, PARALLEL_REQUESTS, keep_layers_of, gc,
					   err);
	}
	if (ret == -ENOENT || ret == -EBADMSG)
		return error_context(err, -EBADMSG,
				     "nothing was deleted, since what a snapshot needs is unknown "
				     "(push it again, or remove it)");
	if (ret < 0)
		return error_context(err, ret, "nothing was deleted");
	id_list_sort(&gc->layers);
	gc->sorted_layers = gc->layers.count;
	if (id_list_merge(&gc->read, &(size_t){ 0 }, gc->roots.items, gc->roots.count) < 0)
		return error_no_memory(err);
	id_list_sort(&gc->read);
	return 0;
}

/* True only for the names that layerfs gives its objects in a bucket. */
static bool is_own(const struct remote_entry *entry, struct layerfs_id *owner)
{
	const char *suffix = entry->name + ID_HEX_DIGITS, *key = strchr(entry->name, '.');
	const size_t digits = sizeof(struct key_name) - 1;

	if (entry->area == AREA_TMP)
		return is_removal_mark(entry, owner);
	if (!store_name_owner(entry->name, owner))
		return false;
	if (entry->area == AREA_PROVENANCE && *suffix)
		return key == suffix &&
		       strlen(entry->name) == strlen(provenance_name(owner, "").text);
	if (entry->area == AREA_SIGNATURES && key == suffix)
		return strlen(key + 1) == digits &&
		       key_name_parse(key + 1, digits, &(struct key_name){ 0 });
	return !*suffix;
}

static bool is_garbage(const struct collection *gc, const struct remote_entry *entry)
{
	struct layerfs_id owner;

	return is_own(entry, &owner) && !id_list_find(&gc->spared, &owner) &&
	       !id_list_find(&gc->roots, &owner) && !id_list_find(&gc->layers, &owner);
}

static void count(struct layerfs_gc_report *report, const struct remote_entry *entry)
{
	report->bytes += entry->size;
	if (entry->area == AREA_SNAPSHOTS)
		report->snapshots++;
	else if (entry->area == AREA_LAYERS)
		report->layers++;
	else
		report->leftovers++;
}

static int sweep_entry(void *context, size_t index, struct layerfs_error *err)
{
	struct collection *gc = context;
	const struct remote_entry *entry = &gc->entries.items[index];
	const struct remote_object object = remote_object(entry->area, entry->name);
	int ret;

	if ((entry->area == AREA_SNAPSHOTS) != gc->sweeps_manifests || !is_garbage(gc, entry))
		return 0;
	ret = gc_lock_remove(gc->gc_lock, &object, err);
	if (ret < 0)
		return ret;
	LOCK_SCOPE(&gc->lock);

	count(&gc->report, entry);
	return 0;
}

/* Manifests go first, so that an interruption leaves none without its layers. */
static int mark_and_sweep(void *context, struct gc_lock *lock, struct layerfs_error *err)
{
	struct collection *gc = context;
	int ret = mark(gc, err);

	gc->gc_lock = lock;
	for (int round = 0; ret == 0 && round < 2; round++) {
		gc->sweeps_manifests = round == 0;
		ret = parallel_for(gc->entries.count, PARALLEL_REQUESTS, sweep_entry, gc, err);
	}
	return ret;
}

/* The first marking holds up no push, and reads the manifests for the second. */
static int collect_bucket(struct collection *gc, struct layerfs_error *err)
{
	struct layerfs_gc_report planned = { 0 };
	int ret = mark(gc, err);

	for (size_t i = 0; ret == 0 && i < gc->entries.count; i++)
		if (is_garbage(gc, &gc->entries.items[i]))
			count(&planned, &gc->entries.items[i]);
	if (gc->dry_run)
		gc->report = planned;
	if (gc->dry_run || planned.snapshots + planned.layers + planned.leftovers == 0)
		return ret;
	return gc_lock_run(gc->survey.remote, &gc->survey.policy, mark_and_sweep, gc, err);
}

/*
 * Only the registry knows who else needs a blob, so that leaves the tags of signatures whose
 * snapshot is gone. They have no age, and a push writes them first, so any grace spares them.
 */
static int collect_registry(struct collection *gc, struct layerfs_error *err)
{
	int ret = find_roots(gc, err);

	if (ret < 0)
		return error_context(err, ret, "nothing was deleted");
	for (size_t i = 0; ret == 0 && gc->old_us == UNKNOWN_TIME && i < gc->tags.count; i++) {
		const struct remote_entry *tag = &gc->tags.items[i];
		struct layerfs_id id;

		if (tag_kind(tag->name, &id) != TAG_OF_SIGNATURE || id_list_find(&gc->roots, &id))
			continue;
		ret = gc->dry_run ? 0 : survey_remove(&gc->survey, AREA_TAGS, tag->name, err);
		gc->report.leftovers += ret == 0;
	}
	return ret;
}

static int collect(struct collection *gc, struct layerfs_error *err)
{
	const struct survey *survey = &gc->survey;
	int ret;

	if (survey->name.tag[0] || survey->name.pinned)
		return error_set(err, -EINVAL, "gc takes a whole remote, without :TAG or @ID");
	ret = survey_check_writable(survey, err) ?: survey_ping(&gc->survey, err);
	if (ret < 0)
		return ret;
	if (survey->remote->kind == REMOTE_DIRECTORY)
		return collect_directory(gc, err);
	return survey->remote->kind == REMOTE_S3 ? collect_bucket(gc, err)
						 : collect_registry(gc, err);
}

int layerfs_remote_gc(const char *remote, const struct layerfs_remote_options *options,
		      struct layerfs_gc_report *report, struct layerfs_error *err)
{
	CLEANUP(collection_destroy) struct collection gc = { .lock = PTHREAD_MUTEX_INITIALIZER };
	const uint64_t now_us = provenance_now_us();
	int ret = OPTIONS_CHECK(options,
				LAYERFS_TRANSFER_PLAIN_HTTP | LAYERFS_REMOTE_DRY_RUN |
					LAYERFS_REMOTE_NO_GRACE,
				err);

	gc.dry_run = options->flags & LAYERFS_REMOTE_DRY_RUN;
	gc.old_us = options->flags & LAYERFS_REMOTE_NO_GRACE
			    ? UNKNOWN_TIME
			    : now_us - MIN(now_us, options->grace_us ?: DEFAULT_GRACE_US);
	if (ret == 0)
		ret = survey_begin(&gc.survey, remote, options, err);
	if (ret == 0 && (ret = collect(&gc, err)) < 0)
		error_prepend(err, "%s", gc.survey.name.location);
	if (report)
		*report = gc.report;
	return ret;
}
