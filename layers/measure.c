/* layerfs_measure() and layerfs_store_size(): what snapshots take on disk together. */
#include "layers/gc.h"
#include "layers/records/provenance.h"
#include "layers/store/tag.h"
#include "support/options.h"

DEFINE_CLEANUP(struct layerfs_listing *, layerfs_listing_free)

static void snapshot_set_free(struct snapshot_set *set)
{
	free(set->ids.items);
	free(set->tags.items);
}

static int add_snapshot(struct snapshot_set *set, const struct layerfs_snapshot_info *snapshot)
{
	int ret = array_push(&set->ids, snapshot->id);

	for (size_t i = 0; ret == 0 && i < snapshot->tag_count; i++)
		ret = array_push(&set->tags, snapshot->tags[i]);
	return ret;
}

/* A tag stands for itself alone, since rm would leave its snapshot's other tags. */
static int add_named(struct snapshot_set *set, struct layerfs_store *store,
		     const struct layerfs_listing *all, const char *name, struct layerfs_error *err)
{
	CLEANUP(freep) char *trimmed = name_trim(name);
	const struct layerfs_tag_info *tag = trimmed ? layerfs_listing_tag(all, trimmed) : NULL;
	struct layerfs_id id;
	int ret = name_resolve(store, name, &id, err);

	if (ret < 0)
		return ret;
	ret = array_push(&set->ids, id);
	if (ret == 0 && tag)
		ret = array_push(&set->tags, tag->name);
	else if (ret == 0 && layerfs_listing_snapshot(all, &id))
		ret = add_snapshot(set, layerfs_listing_snapshot(all, &id));
	return ret < 0 || !trimmed ? error_no_memory(err) : 0;
}

int layerfs_measure(struct layerfs_store *store, const struct layerfs_measure_options *options,
		    struct layerfs_measure_report *report, struct layerfs_error *err)
{
	CLEANUP(layerfs_listing_freep) struct layerfs_listing *all = NULL, *picked = NULL;
	CLEANUP(snapshot_set_free) struct snapshot_set set = { 0 };
	int ret = OPTIONS_CHECK(options, 0, err) ?: selector_check(options->selector, err);
	const struct layerfs_list_options listing = { .selector = options->selector };
	const bool has_names = options->snapshots && *options->snapshots;

	if (ret == 0 && has_names)
		ret = layerfs_list(store, NULL, &all, err);
	if (ret == 0 && (!has_names || !selector_is_empty(options->selector)))
		ret = layerfs_list(store, &listing, &picked, err);
	for (size_t i = 0; ret == 0 && has_names && options->snapshots[i]; i++)
		ret = add_named(&set, store, all, options->snapshots[i], err);
	for (size_t i = 0; ret == 0 && picked && i < picked->snapshot_count; i++)
		if (!picked->snapshots[i].left_out && add_snapshot(&set, &picked->snapshots[i]) < 0)
			ret = error_no_memory(err);
	if (ret < 0)
		return ret;
	id_list_sort(&set.ids);
	array_sort(set.tags.items, set.tags.count, sizeof(*set.tags.items), string_order);
	*report = (struct layerfs_measure_report){ .snapshots = set.ids.count };
	return store->is_absent ? 0 : gc_measure(store, &set, report, err);
}

struct total {
	const struct layerfs_store *store;
	enum store_area area;
	uint64_t bytes;
};

static int add_file(void *context, const char *name, struct layerfs_error *err)
{
	struct total *total = context;

	total->bytes += gc_bytes_of(total->store, total->area, name);
	return progress_advance(total->store->progress, 0, err);
}

int layerfs_store_size(struct layerfs_store *store, uint64_t *bytes, struct layerfs_error *err)
{
	struct total total = { .store = store };
	int ret = 0;

	for (; ret == 0 && total.area < AREA_COUNT; total.area++)
		ret = store_each(store, total.area, add_file, &total, err);
	if (ret == 0)
		*bytes = total.bytes;
	return ret;
}
