/*
 * Mark and sweep. While it runs no tag moves and nothing is published, but readers go on taking
 * leases, so each object is deleted under a lock that no lease can share.
 */
#include "layers/gc.h"

#include <fcntl.h>

#include "layers/clone/sweep.h"
#include "layers/records/ancestry.h"
#include "layers/records/confidential.h"
#include "layers/records/tagging.h"
#include "layers/records/working_set.h"
#include "layers/store/envelope.h"
#include "layers/store/lease.h"
#include "layers/store/tag.h"
#include "support/io.h"
#include "support/options.h"

/* The IDs of one kind that own anything in the store, and which of them stay. */
struct marks {
	id_list ids;
	bool *kept;
};

struct collection {
	struct layerfs_store *store;
	int collector;
	bool dry_run;
	struct marks snapshots, layers, learnt;
	const struct snapshot_set *without; /* whose tags count as removed; may be NULL */
	id_list tagged, joints;
	enum store_area area; /* being swept */
	struct layerfs_gc_report report;
};

static void collection_destroy(struct collection *gc)
{
	free(gc->snapshots.ids.items);
	free(gc->snapshots.kept);
	free(gc->layers.ids.items);
	free(gc->layers.kept);
	free(gc->learnt.ids.items);
	free(gc->learnt.kept);
	free(gc->tagged.items);
	free(gc->joints.items);
	lease_end_turnp(&gc->collector);
}

static struct marks *marks_of(struct collection *gc, enum store_area area)
{
	if (area == AREA_LAYERS || area == AREA_PARTIAL || area == AREA_WORKING_SETS)
		return &gc->layers;
	return area == AREA_LEARNT ? &gc->learnt : &gc->snapshots;
}

/* NULL for an ID that was not there when the collection began. */
static bool *mark_of(const struct marks *marks, const struct layerfs_id *id)
{
	const struct layerfs_id *found = id_list_find(&marks->ids, id);

	return found ? &marks->kept[found - marks->ids.items] : NULL;
}

static int list_owners(struct collection *gc, struct layerfs_error *err)
{
	for (enum store_area area = 0; area <= AREA_SNAPSHOTS; area++) {
		int ret = store_list(gc->store, area, &marks_of(gc, area)->ids, err);

		if (ret < 0)
			return ret;
	}
	gc->snapshots.kept = calloc(gc->snapshots.ids.count + 1, sizeof(bool));
	gc->layers.kept = calloc(gc->layers.ids.count + 1, sizeof(bool));
	gc->learnt.kept = calloc(gc->learnt.ids.count + 1, sizeof(bool));
	return gc->snapshots.kept && gc->layers.kept && gc->learnt.kept ? 0 : error_no_memory(err);
}

static void keep(const struct marks *marks, const struct layerfs_id *id)
{
	bool *kept = mark_of(marks, id);

	if (kept)
		*kept = true;
}

static void keep_file(const struct collection *gc, const struct manifest_entry *file)
{
	struct layerfs_id set = { 0 };

	for (size_t i = 0; i < file->layer_count; i++) {
		keep(&gc->layers, &file->layers[i]);
		if (gc->learnt.ids.count == 0)
			continue;
		set = i > 0 ? working_set_id_over(&set, &file->layers[i]) : file->layers[i];
		keep(&gc->learnt, &set);
	}
}

static int keep_snapshot(struct collection *gc, const struct layerfs_id *id,
			 struct layerfs_error *err)
{
	CLEANUP(manifest_freep) struct manifest *manifest = NULL;
	bool *kept = mark_of(&gc->snapshots, id);
	int ret = kept && *kept ? 1 : outline_load(gc->store, id, &manifest, err);

	if (ret != 0)
		return MIN(ret, 0);
	for (size_t i = 0; i < manifest->entry_count; i++)
		keep_file(gc, &manifest->entries[i]);
	keep(&gc->snapshots, id);
	return progress_advance(gc->store->progress, 0, err);
}

static int keep_tagged(void *context, const char *tag, struct layerfs_error *err)
{
	struct collection *gc = context;
	struct layerfs_id id;
	int ret = tag_read(gc->store, tag, &id, err);

	if (ret == -ENOENT || (gc->without && gc->without->tags.count > 0 &&
			       bsearch(&tag, gc->without->tags.items, gc->without->tags.count,
				       sizeof(tag), string_order)))
		return 0;
	if (ret == 0 && array_push(&gc->tagged, id) < 0)
		return error_no_memory(err);
	if (ret == 0)
		ret = keep_snapshot(gc, &id, err);
	return sweep_blame(ret, "tag", tag, err);
}

/* A writer leases its snapshot before the manifest is there. */
static int keep_leased(struct collection *gc, const struct layerfs_id *id,
		       struct layerfs_error *err)
{
	int ret = keep_snapshot(gc, id, err);

	if (ret == 0 || ret == -ENOENT)
		return 0;
	return error_context(err, ret,
			     "no layer was deleted, since what an open snapshot needs is unknown");
}

static int keep_cloned(void *context, const struct layerfs_id *id, struct layerfs_error *err)
{
	return keep_snapshot(context, id, err);
}

/* All that stays without a tag. */
static int mark_held(struct collection *gc, struct layerfs_error *err)
{
	int ret = clones_sweep(gc->store, gc->dry_run, keep_cloned, gc, &gc->report, err);

	for (size_t i = 0; ret == 0 && i < gc->snapshots.ids.count; i++)
		if (!gc->snapshots.kept[i] &&
		    lease_is_held(gc->collector, &gc->snapshots.ids.items[i]))
			ret = keep_leased(gc, &gc->snapshots.ids.items[i], err);
	return ret
		       ?: ancestry_list_joints(gc->store, &gc->snapshots.ids, gc->snapshots.kept,
					       &gc->joints, err);
}

/* Of a file, or of the files in a writer's folder. */
static uint64_t bytes_in(int dir_fd, const char *name, bool descend)
{
	CLEANUP(closedirp) DIR *dir = NULL;
	struct dirent *entry;
	uint64_t sum = 0;
	struct stat st;

	if (fstatat(dir_fd, name, &st, AT_SYMLINK_NOFOLLOW) < 0)
		return 0;
	if (!S_ISDIR(st.st_mode))
		return MIN((uint64_t)st.st_size, (uint64_t)st.st_blocks * 512);
	dir = descend ? open_directory(dir_fd, name) : NULL;
	while (dir && next_entry(dir, &entry) > 0)
		sum += bytes_in(dirfd(dir), entry->d_name, false);
	return sum;
}

uint64_t gc_bytes_of(const struct layerfs_store *store, enum store_area area, const char *name)
{
	return bytes_in(store->area_fds[area], name, true);
}

static int delete_object(struct collection *gc, const char *name, struct layerfs_error *err)
{
	int area_fd = gc->store->area_fds[gc->area];
	uint64_t bytes = bytes_in(area_fd, name, true);
	int ret = gc->dry_run ? 0 : remove_tree(area_fd, name);

	if (ret < 0)
		return error_cause(err, ret, "cannot delete %s/%s/%s", gc->store->path,
				   store_area_name(gc->area), name);
	gc->report.bytes += bytes;
	if (gc->area == AREA_SNAPSHOTS)
		gc->report.snapshots++;
	else if (gc->area == AREA_LAYERS)
		gc->report.layers++;
	else if (gc->area != AREA_PROVENANCE)
		gc->report.leftovers++;
	return progress_advance(gc->store->progress, 0, err);
}

static bool is_garbage(struct collection *gc, const struct layerfs_id *owner, const char *name)
{
	const bool *kept = mark_of(marks_of(gc, gc->area), owner);

	return gc->area == AREA_TMP || (kept && !*kept && !is_joint_record(&gc->joints, name));
}

static int sweep_name(void *context, const char *name, struct layerfs_error *err)
{
	struct collection *gc = context;
	struct layerfs_id owner;
	int ret;

	if (!store_name_owner(name, &owner))
		return 0;
	/* Only a snapshot without tags goes by the labels that were left on it. */
	if (gc->area == AREA_PROVENANCE && id_list_find(&gc->tagged, &owner) &&
	    tagging_record_use(gc->store, name) == RECORD_LEFT_BEHIND)
		return delete_object(gc, name, err);
	if (!is_garbage(gc, &owner, name))
		return 0;
	if (gc->dry_run ? lease_is_held(gc->collector, &owner)
			: !lease_try_seize(gc->collector, &owner))
		return gc->area == AREA_SNAPSHOTS ? keep_leased(gc, &owner, err) : 0;
	ret = delete_object(gc, name, err);
	lease_release(gc->collector, &owner);
	return ret;
}

static int sweep(struct collection *gc, enum store_area area, struct layerfs_error *err)
{
	gc->area = area;
	return store_each(gc->store, area, sweep_name, gc, err);
}

/* The syncs see to it that no crash brings back a tag or a manifest whose layers are gone. */
static int collect(struct collection *gc, struct layerfs_error *err)
{
	int ret = list_owners(gc, err);

	if (ret == 0)
		ret = store_each(gc->store, AREA_TAGS, keep_tagged, gc, err) ?: mark_held(gc, err);
	id_list_sort(&gc->tagged);
	if (ret == 0 && !gc->dry_run) {
		confidential_mark_chains(gc->store);
		ret = store_sync(gc->store, AREA_TAGS, err);
	}
	if (ret == 0)
		ret = sweep(gc, AREA_SNAPSHOTS, err);
	if (ret == 0 && !gc->dry_run)
		ret = store_sync(gc->store, AREA_SNAPSHOTS, err);
	for (enum store_area area = 0; ret == 0 && area < AREA_SNAPSHOTS; area++)
		ret = sweep(gc, area, err);
	return ret < 0 ? ret : sweep(gc, AREA_TMP, err);
}

int layerfs_gc(struct layerfs_store *store, const struct layerfs_gc_options *options,
	       struct layerfs_gc_report *report, struct layerfs_error *err)
{
	CLEANUP(collection_destroy)
	struct collection gc = { .store = store,
				 .collector = -1,
				 .dry_run = options && options->flags & LAYERFS_GC_DRY_RUN };
	int ret = OPTIONS_CHECK(options, LAYERFS_GC_DRY_RUN, err);

	if (report)
		*report = gc.report;
	if (ret < 0 || store->is_absent)
		return ret;
	/* A dry run takes only a reader's lock, which a read-only store grants too. */
	gc.collector = gc.dry_run ? lease_exclude_gc(store, err) : lease_begin_gc(store, err);
	ret = gc.collector < 0 ? gc.collector : collect(&gc, err);
	if (report)
		*report = gc.report;
	return ret;
}

/* Two dry runs: one keeps just the set, and one all else. */
struct measurement {
	struct collection set, rest;
	bool heeds_leases;
	uint64_t bytes, freed_bytes;
};

static void measurement_destroy(struct measurement *measurement)
{
	collection_destroy(&measurement->set);
	collection_destroy(&measurement->rest);
}

static bool is_marked(struct collection *gc, const struct layerfs_id *owner)
{
	const bool *kept = mark_of(marks_of(gc, gc->area), owner);

	return kept && *kept;
}

static int measure_name(void *context, const char *name, struct layerfs_error *err)
{
	struct measurement *measurement = context;
	struct collection *rest = &measurement->rest;
	struct layerfs_id owner;
	uint64_t bytes;

	/* A tag's record goes with the tag, and gc never sees it. */
	if (!store_name_owner(name, &owner) || !is_marked(&measurement->set, &owner) ||
	    (rest->area == AREA_PROVENANCE &&
	     tagging_record_use(rest->store, name) == RECORD_OF_TAG))
		return 0;
	measurement->bytes += bytes = gc_bytes_of(rest->store, rest->area, name);
	if (is_garbage(rest, &owner, name) &&
	    !(measurement->heeds_leases && lease_is_held(rest->collector, &owner)))
		measurement->freed_bytes += bytes;
	return progress_advance(rest->store->progress, 0, err);
}

static int measure(struct measurement *measurement, struct layerfs_error *err)
{
	int ret = 0;

	measurement->bytes = measurement->freed_bytes = 0;
	for (enum store_area area = 0; ret == 0 && area <= AREA_SNAPSHOTS; area++) {
		measurement->set.area = measurement->rest.area = area;
		ret = store_each(measurement->rest.store, area, measure_name, measurement, err);
	}
	return ret;
}

int gc_measure(struct layerfs_store *store, const struct snapshot_set *set,
	       struct layerfs_measure_report *report, struct layerfs_error *err)
{
	CLEANUP(measurement_destroy)
	struct measurement measurement = {
		.set = { store, .collector = -1 },
		.rest = { store, .collector = lease_exclude_gc(store, err), .dry_run = true,
			  .without = set },
	};
	struct collection *rest = &measurement.rest;
	uint64_t unheld_bytes;
	int ret = rest->collector < 0 ? rest->collector : list_owners(rest, err);

	if (ret == 0)
		ret = list_owners(&measurement.set, err);
	for (size_t i = 0; ret == 0 && i < set->ids.count; i++) {
		ret = keep_snapshot(&measurement.set, &set->ids.items[i], err);
		ret = ret == -ENOENT ? 0 : ret; /* gc has taken it meanwhile */
	}
	if (ret == 0)
		ret = store_each(store, AREA_TAGS, keep_tagged, rest, err)
			      ?: measure(&measurement, err);
	unheld_bytes = measurement.freed_bytes;
	measurement.heeds_leases = true;
	if (ret == 0)
		ret = mark_held(rest, err) ?: measure(&measurement, err);
	report->bytes = measurement.bytes;
	report->own_bytes = measurement.freed_bytes;
	report->held_bytes = unheld_bytes - MIN(unheld_bytes, measurement.freed_bytes);
	return ret;
}
