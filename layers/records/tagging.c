#include "layers/records/tagging.h"

#include "layers/read/snapshot.h"
#include "layers/store/lease.h"
#include "layers/store/tag.h"
#include "support/options.h"

/* A tag that is this close to its snapshot's making needs no record just for its time. */
#define SAME_MOMENT_US 250000

static const struct layerfs_tag_options no_options;

static bool is_conditional(const struct layerfs_tag_options *options)
{
	return options->if_tag || options->flags & LAYERFS_TAG_IF_NONE;
}

static bool tag_names(const struct layerfs_store *store, const char *tag,
		      const struct layerfs_id *id)
{
	struct layerfs_id now;

	return id && tag_read(store, tag, &now, NULL) == 0 && id_equal(&now, id);
}

static int check_condition(const struct layerfs_store *store, const char *tag,
			   const struct layerfs_tag_options *options, struct layerfs_error *err)
{
	struct layerfs_id now;
	int ret;

	if (!is_conditional(options))
		return 0;
	ret = tag_read(store, tag, &now, err);
	if (ret == -ENOENT && options->if_tag)
		return error_set(err, -ESTALE,
				 "tag '%s' does not exist, and was expected to name " ID_PREFIX
				 "%s",
				 tag, id_hex(options->if_tag).text);
	if (ret < 0)
		return ret == -ENOENT ? 0 : ret;
	if (options->if_tag && id_equal(&now, options->if_tag))
		return 0;
	return error_set(err, -ESTALE, "tag '%s' names " ID_PREFIX "%s, and was expected %s%s", tag,
			 id_hex(&now).text, options->if_tag ? "to name " ID_PREFIX : "not to exist",
			 options->if_tag ? id_hex(options->if_tag).text : "");
}

int layerfs_tag_options_check(const struct layerfs_tag_options *options, struct layerfs_error *err)
{
	CLEANUP(labels_free) label_set labels = { 0 };
	int ret = OPTIONS_CHECK(options, LAYERFS_TAG_IF_NONE, err);

	if (ret == 0 && options->if_tag && options->flags & LAYERFS_TAG_IF_NONE)
		return error_set(err, -EINVAL, "a tag cannot both name an ID and not exist");
	return ret ?: labels_read(&labels, options->labels, err);
}

int tagging_check(const struct layerfs_store *store, const char *tag,
		  const struct layerfs_tag_options *options, struct layerfs_error *err)
{
	int ret = layerfs_tag_options_check(options, err);

	options = options ?: &no_options;
	if (ret == 0 && !tag && (is_conditional(options) || (options->labels && *options->labels)))
		return error_set(err, -EINVAL, "labels and conditions need a tag");
	if (ret < 0 || !tag)
		return ret;
	return layerfs_tag_check(tag, err) ?: check_condition(store, tag, options, err);
}

/* The first to make a snapshot says where it comes from. Sets *@created_us to what holds. */
static int stage_lineage(struct layerfs_store *store, struct staging *staging,
			 const struct tagging *tagging, uint64_t *created_us,
			 struct layerfs_error *err)
{
	CLEANUP(provenance_free) struct provenance own = { 0 };
	const bool was_there = store_has(store, AREA_SNAPSHOTS, tagging->id);
	const bool is_damaged = provenance_load(store, tagging->id, NULL, &own, NULL) == -EBADMSG;
	struct provenance record = { 0 };

	*created_us = own.lineage.created_us;
	if (!tagging->made || !tagging->made->lineage.created_us || (was_there && !is_damaged))
		return 0;
	record.lineage = tagging->made->lineage;
	record.lineage.has_parent &= !id_equal(&record.lineage.parent, tagging->id);
	*created_us = record.lineage.created_us;
	return provenance_stage(staging, tagging->id, &record, err);
}

static int stage_labels(struct layerfs_store *store, struct staging *staging,
			const struct tagging *tagging, uint64_t created_us,
			struct layerfs_error *err)
{
	CLEANUP(provenance_free) struct provenance record = { 0 }, left = { 0 };
	const char *tag = tagging->tag;
	const bool stays = tag_names(store, tag, tagging->id);
	int ret = 0;

	if (stays || tag_names(store, tag, tagging->original))
		ret = provenance_of(store, stays ? tagging->id : tagging->original, tag, &record,
				    err);
	record.lineage = (struct lineage){ 0 };
	snprintf(record.tag, sizeof(record.tag), "%s", tag);
	if (tagging->made)
		record.tagged_us = MAX(record.tagged_us, tagging->made->tagged_us);
	else if (!stays)
		record.tagged_us = provenance_now_us();
	if (ret == 0 && tagging->made)
		ret = labels_put_all(&record.labels, &tagging->made->labels, err);
	if (ret == 0 && tagging->options)
		ret = labels_read(&record.labels, tagging->options->labels, err);
	if (ret < 0)
		return ret;
	if (record.labels.count == 0 && record.tagged_us - created_us < SAME_MOMENT_US &&
	    provenance_load(store, tagging->id, tag, &left, NULL) == -ENOENT)
		return 0;
	return provenance_stage(staging, tagging->id, &record, err);
}

int tagging_publish(struct layerfs_store *store, struct staging *staging,
		    const struct tagging *tagging, struct layerfs_error *err)
{
	const struct layerfs_tag_options *options = tagging->options ?: &no_options;
	const bool labels = options->labels || (tagging->made && tagging->made->labels.count);
	CLEANUP(lease_end_turnp) int turn = -1;
	uint64_t created_us;
	int ret = stage_lineage(store, staging, tagging, &created_us, err);

	if (ret < 0 || !tagging->tag)
		return ret ?: staging_publish(staging, err);
	ret = staging_put_tag(staging, tagging->tag, tagging->id, err);
	if (ret < 0)
		return ret;
	turn = lease_lock_tag(store, tagging->tag, labels || is_conditional(options), err);
	ret = turn < 0 ? turn : check_condition(store, tagging->tag, options, err);
	if (ret == 0)
		ret = stage_labels(store, staging, tagging, created_us, err);
	return ret ?: staging_publish(staging, err);
}

int layerfs_tag_set_with(struct layerfs_snapshot *snapshot, const char *tag,
			 const struct layerfs_tag_options *options, struct layerfs_error *err)
{
	struct layerfs_store *store = snapshot_store(snapshot);
	const struct tagging tagging = { layerfs_snapshot_id(snapshot), tag, .options = options };
	CLEANUP(staging_freep) struct staging *staging = NULL;
	int ret = tagging_check(store, tag, options, err) ?: staging_begin(store, &staging, err);

	/* The writer of this manifest may have died before it made the name durable. */
	if (ret == 0)
		ret = store_sync(store, AREA_SNAPSHOTS, err);
	return ret ?: tagging_publish(store, staging, &tagging, err);
}

int layerfs_tag_set(struct layerfs_snapshot *snapshot, const char *tag, struct layerfs_error *err)
{
	return layerfs_tag_set_with(snapshot, tag, NULL, err);
}

/* With its lock held. The labels go last, so that an interrupted removal can find the tag again. */
static int unlink_tag(struct layerfs_store *store, const char *tag, struct layerfs_error *err)
{
	struct layerfs_id id;
	const bool is_sound = tag_read(store, tag, &id, NULL) == 0;
	/* gc must not act on a removal that a crash could still undo. */
	CLEANUP(lease_end_turnp) int turn = lease_exclude_gc(store, err);
	int ret;

	if (turn < 0)
		return turn;
	if (unlinkat(store->area_fds[AREA_TAGS], tag, 0) < 0)
		return errno == ENOENT ? error_set(err, -ENOENT, "no tag '%s' in store %s", tag,
						   store->path)
				       : error_errno(err, "cannot remove tag '%s' from store %s",
						     tag, store->path);
	ret = store_sync(store, AREA_TAGS, err);
	/* What this fails to remove, gc will. */
	if (ret == 0 && is_sound)
		unlinkat(store->area_fds[AREA_PROVENANCE], provenance_name(&id, tag).text, 0);
	return ret;
}

int layerfs_tag_remove(struct layerfs_store *store, const char *tag, struct layerfs_error *err)
{
	CLEANUP(lease_end_turnp)
	int turn = layerfs_tag_check(tag, err) ?: lease_lock_tag(store, tag, true, err);

	return turn < 0 ? turn : unlink_tag(store, tag, err);
}

/* Returns 1 if it has removed the tag, which may have moved since it was listed. */
static int remove_if_selected(struct layerfs_store *store, const char *tag,
			      const struct layerfs_selector *selector, uint64_t now_us,
			      struct layerfs_error *err)
{
	CLEANUP(lease_end_turnp) int turn = lease_lock_tag(store, tag, true, err);
	CLEANUP(provenance_free) struct provenance record = { 0 };
	struct layerfs_id id;
	int ret;

	if (turn < 0 || tag_read(store, tag, &id, NULL) < 0)
		return MIN(turn, 0);
	ret = provenance_of(store, &id, tag, &record, err);
	if (ret < 0 || !selector_matches(selector, now_us, &record))
		return ret;
	return unlink_tag(store, tag, err) ?: 1;
}

int layerfs_tag_remove_selected(struct layerfs_store *store,
				const struct layerfs_selector *selector,
				void (*removed)(void *context, const char *tag), void *context,
				struct layerfs_error *err)
{
	CLEANUP(tag_list_free) tag_list tags = { 0 };
	const uint64_t now_us = provenance_now_us();
	int ret = selector_check(selector, err);

	if (ret == 0 && selector_is_empty(selector))
		return error_set(err, -EINVAL, "a selector for removing needs a label or an age");
	if (ret == 0)
		ret = tag_list_read(store, &tags, err);
	for (size_t i = 0; ret == 0 && i < tags.count; i++) {
		ret = remove_if_selected(store, tags.items[i].name, selector, now_us, err);
		if (ret > 0 && removed)
			removed(context, tags.items[i].name);
		if (ret >= 0)
			ret = progress_advance(store->progress, 0, err);
	}
	return ret;
}

enum record_use tagging_record_use(const struct layerfs_store *store, const char *name)
{
	CLEANUP(provenance_free) struct provenance record = { 0 };
	struct layerfs_id owner, now;
	int ret;

	if (!store_name_owner(name, &owner) ||
	    provenance_load_named(store, name, &record, NULL) < 0)
		return RECORD_OF_SNAPSHOT;
	ret = tag_read(store, record.tag, &now, NULL);
	return ret == -ENOENT || (ret == 0 && !id_equal(&now, &owner)) ? RECORD_LEFT_BEHIND
								       : RECORD_OF_TAG;
}
