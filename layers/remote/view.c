/*
 * layerfs_remote_open(): a remote in the shape of a store. Its records are copied into a temporary
 * one, where a hole of the right length stands for each layer. Reads of those go to the remote.
 */
#include <fcntl.h>

#include "layers/records/image_record.h"
#include "layers/records/signature.h"
#include "layers/remote/backends/sealed.h"
#include "layers/remote/provenance.h"
#include "layers/remote/remote_blob.h"
#include "layers/remote/survey.h"
#include "layers/remote/working_sets.h"
#include "layers/store/envelope.h"
#include "support/io.h"
#include "support/options.h"
#include "support/parallel.h"

/* One snapshot, and the remote through which its files are plain. */
struct found {
	struct remote *remote;
	struct inventory inventory;
};

struct view {
	struct survey survey;
	struct layerfs_store *store;
	char *directory;
	struct found named; /* the snapshot that the remote's name picks, if it does */
	id_list untagged;
	struct blob_opener opener;
	struct window_cache *cache;
};

static void found_free(struct found *found)
{
	inventory_free(&found->inventory);
	if (found->remote && remote_is_sealed(found->remote))
		remote_close(found->remote);
}

static void view_free(void *context)
{
	struct view *view = context;

	if (view->directory)
		remove_tree(AT_FDCWD, view->directory);
	free(view->directory);
	free(view->untagged.items);
	found_free(&view->named);
	window_cache_free(view->cache);
	survey_end(&view->survey);
	free(view);
}

/* Returns 1 if it is new. Without @bytes it is a hole. Nothing is synced, since nothing lasts. */
static int keep(struct view *view, enum store_area area, const char *name, const void *bytes,
		uint64_t size, struct layerfs_error *err)
{
	CLEANUP(closep)
	int fd = openat(view->store->area_fds[area], name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
			0600);

	if (fd < 0 && errno == EEXIST)
		return 0;
	if (fd < 0 || (bytes ? write_all(fd, bytes, size) : ftruncate(fd, (off_t)size)) < 0)
		return error_errno(err, "cannot write to %s", view->directory);
	return 1;
}

static int keep_provenance(struct view *view, const struct layerfs_id *id,
			   const struct provenance *record, struct layerfs_error *err)
{
	CLEANUP(freep) char *text = provenance_format(record);

	if (!text)
		return error_no_memory(err);
	return keep(view, AREA_PROVENANCE,
		    provenance_name(id, *record->tag ? record->tag : NULL).text, text, strlen(text),
		    err);
}

/* Without a @tag, the labels of the last push are kept as those that a tag has left behind. */
static int copy_provenance(struct view *view, const struct found *found, const char *tag,
			   struct layerfs_error *err)
{
	const struct layerfs_id *id = &found->inventory.snapshot;
	CLEANUP(provenance_free) struct provenance record = { 0 };
	int ret = provenance_fetch(found->remote, &found->inventory, tag, &record,
				   &view->survey.policy, err);

	if (ret == -EBADMSG || ret == -ENOENT)
		return keep(view, AREA_PROVENANCE, id_hex(id).text, "?", 1, err);
	if (ret == 0 && record.lineage.created_us)
		ret = keep_provenance(view, id, &(struct provenance){ .lineage = record.lineage },
				      err);
	if (ret < 0 || (!record.tagged_us && record.labels.count == 0))
		return ret;
	record.lineage = (struct lineage){ 0 };
	snprintf(record.tag, sizeof(record.tag), "%s", *tag ? tag : tag_of_id(id).text);
	return keep_provenance(view, id, &record, err);
}

/* One that is missing gets none, and shows as not whole. */
static int add_hole(struct view *view, struct remote *remote, struct remote_object object,
		    const struct layerfs_id *id, struct layerfs_error *err)
{
	const struct backoff *policy = &view->survey.policy;
	uint8_t header[LAYER_HEADER_BYTES];
	int ret = 0;

	if (store_has(view->store, AREA_LAYERS, id))
		return 0;
	if (!object.digest.text[0] || digest_is_of_parts(&object.digest))
		ret = RETRY(try, policy, err,
			    remote_read_header(remote, &object, id, header, try, err));
	if (ret < 0)
		return backoff_gave_up(ret) ? ret : 0;
	return keep(view, AREA_LAYERS, id_hex(id).text, NULL, object.size, err);
}

/* Returns 1 if it is new. A @text that is wrong, or empty, shows as damaged. */
static int keep_manifest(struct view *view, const struct found *found, const byte_list *text,
			 struct layerfs_error *err)
{
	const struct layerfs_id *id = &found->inventory.snapshot;
	CLEANUP(manifest_freep) struct manifest *manifest = NULL;
	int ret = keep(view, AREA_SNAPSHOTS, id_hex(id).text, text->items, text->count, err);

	if (ret <= 0 || outline_parse(text->items ?: "", text->count, id, &manifest, NULL) < 0)
		return ret;
	for (size_t i = 0; ret >= 0 && i < manifest->layer_count; i++) {
		struct remote_object object;

		if (inventory_find(&found->inventory, AREA_LAYERS, &manifest->layers[i], &object))
			ret = add_hole(view, found->remote, object, &manifest->layers[i], err);
	}
	return ret < 0 ? ret : 1;
}

static int keep_tag(struct view *view, const char *tag, const struct layerfs_id *id,
		    struct layerfs_error *err)
{
	char text[sizeof(ID_PREFIX) + ID_HEX_DIGITS + 1];

	snprintf(text, sizeof(text), ID_PREFIX "%s\n", id_hex(id).text);
	return keep(view, AREA_TAGS, tag, text, strlen(text), err);
}

/* With its manifest or envelope in @text, and under a user's @tag or "". */
static int copy_snapshot(struct view *view, const struct found *found, const byte_list *text,
			 const char *tag, struct layerfs_error *err)
{
	int ret = keep_manifest(view, found, text, err);

	if (ret >= 0 && *tag)
		ret = keep_tag(view, tag, &found->inventory.snapshot, err);
	if (ret > 0 && !is_envelope(text->items, text->count))
		ret = copy_provenance(view, found, tag, err);
	return MIN(ret, 0);
}

/* Replaces @text, which stays empty if the remote has nothing that could be a manifest. */
static int get_manifest(struct view *view, const struct found *found, byte_list *text,
			struct layerfs_error *err)
{
	int ret;

	free(TAKE_VALUE(*text, (byte_list){ 0 }).items);
	ret = survey_get_manifest(&view->survey, found->remote, &found->inventory, text, err);
	return ret == -ENOENT || ret == -EBADMSG ? 0 : ret;
}

static int copy_tag(void *context, const struct sighted_tag *tag, struct layerfs_error *err)
{
	struct view *view = context;
	const struct found plain = { view->survey.remote, tag->inventory };
	const struct tag_text of_id = tag_of_id(&tag->inventory.snapshot);
	const char *name = tag->kind == TAG_OF_USER ? tag->name : "";
	CLEANUP(found_free) struct found opened = { 0 };
	CLEANUP(array_freep) byte_list text = { 0 };
	int ret = tag->state == -EBADMSG ? keep(view, AREA_TAGS, tag->name, NULL, 0, err) : 0;

	if (tag->state < 0 ||
	    (!*name && store_has(view->store, AREA_SNAPSHOTS, &plain.inventory.snapshot)))
		return MIN(ret, 0);
	ret = get_manifest(view, &plain, &text, err);
	if (ret < 0 || !view->survey.has_secret || !is_envelope(text.items, text.count))
		return ret ?: copy_snapshot(view, &plain, &text, name, err);
	ret = survey_unseal(&view->survey, *name ? name : of_id.text, NULL, &opened.remote,
			    &opened.inventory, err);
	if (ret == -EBADMSG)
		text.count = 0;
	if (ret == -ENOKEY || ret == -ENOENT || ret == -EBADMSG)
		return copy_snapshot(view, &plain, &text, name, err);
	return ret ?: get_manifest(view, &opened, &text, err)
			?: copy_snapshot(view, &opened, &text, name, err);
}

static int copy_untagged(void *context, size_t index, struct layerfs_error *err)
{
	struct view *view = context;
	const struct sighted_tag tag = { .kind = TAG_OF_ID,
					 .inventory.snapshot = view->untagged.items[index] };

	return copy_tag(view, &tag, err);
}

/* Users' tags come first: what they bring along, the tags of IDs need not be asked for. */
static int copy_tags(struct view *view, const entry_list *tags, struct layerfs_error *err)
{
	CLEANUP(array_freep) entry_list some = { 0 };
	int ret = 0;

	for (enum tag_kind kind = TAG_OF_USER; ret == 0 && kind <= TAG_OF_ID; kind++) {
		some.count = 0;
		for (size_t i = 0; i < tags->count; i++) {
			struct layerfs_id id;

			if (tag_kind(tags->items[i].name, &id) == kind &&
			    (kind == TAG_OF_USER || !store_has(view->store, AREA_SNAPSHOTS, &id)) &&
			    array_push(&some, tags->items[i]) < 0)
				return error_no_memory(err);
		}
		ret = survey_tags(&view->survey, &some, copy_tag, view, err);
	}
	return ret;
}

static int copy_sole(struct view *view, struct layerfs_error *err)
{
	struct remote *remote = view->survey.remote;
	struct sighted_tag sole = { .kind = TAG_OF_ID };
	int ret = RETRY(try, &view->survey.policy, err,
			remote->ops->resolve_sole(remote, &sole.inventory, try, err))
			  ?: copy_tag(view, &sole, err);

	inventory_free(&sole.inventory);
	return ret == -EMEDIUMTYPE || ret == -ENOTUNIQ ? 0 : ret;
}

static int copy_all(struct view *view, struct layerfs_error *err)
{
	static const enum store_area areas[] = { AREA_SNAPSHOTS, AREA_TMP, AREA_LAYERS };
	CLEANUP(array_freep) entry_list tags = { 0 }, entries = { 0 };
	int ret = survey_list(&view->survey, AREA_TAGS, &tags, err);

	for (size_t i = 0; ret == 0 && i < ARRAY_SIZE(areas); i++)
		ret = survey_list(&view->survey, areas[i], &entries, err);
	for (size_t i = 0; ret >= 0 && i < entries.count; i++) {
		const struct remote_entry *entry = &entries.items[i];

		if (entry->area == AREA_LAYERS &&
		    id_from_hex(&(struct layerfs_id){ 0 }, entry->name))
			ret = keep(view, AREA_LAYERS, entry->name, NULL, entry->size, err);
	}
	if (ret >= 0 && tags.count == 0 && view->survey.remote->ops->resolve_sole)
		return copy_sole(view, err);
	if (ret >= 0)
		ret = copy_tags(view, &tags, err)
			      ?: unremoved_snapshots(&entries, &view->untagged, err);
	return ret
		       ?: parallel_for(view->untagged.count, PARALLEL_REQUESTS, copy_untagged, view,
				       err);
}

/* One that is listed but cannot be had is kept as a damaged one. */
static int copy_record(struct view *view, enum store_area area, size_t limit,
		       struct layerfs_error *err)
{
	const struct layerfs_id *id = &view->named.inventory.snapshot;
	CLEANUP(array_freep) byte_list bytes = { 0 };
	struct remote_object object;
	int ret;

	if (!inventory_find(&view->named.inventory, area, id, &object))
		return 0;
	ret = RETRY(try, &view->survey.policy, err,
		    remote_get_optional(view->named.remote, &object, limit, &bytes, try, err));
	if (ret == -ENOENT || ret == -EBADMSG || ret == -EFBIG)
		ret = keep(view, area, id_hex(id).text, "damaged\n", strlen("damaged\n"), err);
	else if (ret == 0 && bytes.count > 0)
		ret = keep(view, area, id_hex(id).text, bytes.items, bytes.count, err);
	return MIN(ret, 0);
}

static int copy_working_sets(struct view *view, const struct manifest *manifest,
			     struct layerfs_error *err)
{
	const struct working_set_source source = { view->named.remote, &view->named.inventory,
						   &view->survey.policy };
	CLEANUP(staging_freep) struct staging *staging = NULL;
	CLEANUP(array_freep) id_list layers = { 0 };
	int ret = manifest_layers(manifest, &layers, err)
			  ?: staging_begin(view->store, &staging, err);

	if (ret == 0)
		ret = working_sets_fetch(&source, view->store, manifest, &layers, staging, err);
	return ret ?: staging_publish(staging, err);
}

static int find_named(struct view *view, byte_list *text, struct layerfs_error *err)
{
	struct survey *survey = &view->survey;
	const struct remote_name *name = &survey->name;
	const struct layerfs_id *pin = name->pinned ? &name->pin : NULL;
	struct found *named = &view->named;
	int ret;

	named->remote = survey->remote;
	ret = survey->has_secret ? survey_unseal(survey, name->tag, pin, &named->remote,
						 &named->inventory, err)
				 : survey_resolve(survey, name->tag, pin, &named->inventory, err);
	if (ret == 0 && !name->tag[0] && !named->inventory.exhaustive)
		ret = survey_get_manifest(survey, named->remote, &named->inventory, text, err);
	else if (ret == 0)
		ret = get_manifest(view, named, text, err);
	if (ret < 0)
		return ret == TAG_LEAVING || ret == -ENOLINK ? -ENOENT : ret;
	if (is_envelope(text->items, text->count))
		return error_key_is_missing(err);
	if (pin && !id_equal(&named->inventory.snapshot, pin))
		return error_set(err, -EBADMSG,
				 "it offers " ID_PREFIX "%s, not the pinned " ID_PREFIX "%s",
				 id_hex(&named->inventory.snapshot).text, id_hex(pin).text);
	return 0;
}

static int copy_named(struct view *view, struct layerfs_error *err)
{
	const char *tag = view->survey.name.tag;
	CLEANUP(manifest_freep) struct manifest *manifest = NULL;
	CLEANUP(array_freep) byte_list text = { 0 };
	int ret = find_named(view, &text, err);

	if (is_digest_reference(tag) || tag_kind(tag, &(struct layerfs_id){ 0 }) != TAG_OF_USER)
		tag = "";
	if (ret == 0 && !(view->cache = window_cache_new(view->named.remote, &view->survey.policy)))
		ret = error_no_memory(err);
	if (ret == 0)
		ret = copy_snapshot(view, &view->named, &text, tag, err)
			      ?: copy_record(view, AREA_SIGNATURES, MAX_SIGNATURE_RECORD_BYTES,
					     err);
	if (ret == 0)
		ret = copy_record(view, AREA_IMAGES, MAX_IMAGE_RECORD_BYTES, err);
	if (ret < 0 ||
	    manifest_load(view->store, &view->named.inventory.snapshot, &manifest, NULL) < 0)
		return ret;
	return copy_working_sets(view, manifest, err);
}

static int open_layer(struct blob_opener *opener, struct layerfs_store *store,
		      const struct layerfs_id *id, const struct read_mode *mode,
		      struct blob_check *check, struct layerfs_error *err)
{
	struct view *view = CONTAINER_OF(opener, struct view, opener);
	struct remote_object object;
	struct blob *blob = NULL;

	(void)store;
	(void)mode;
	if (!view->cache)
		return error_set(err, -EREMOTE,
				 "only a snapshot that the remote's name picks is read");
	if (!inventory_find(&view->named.inventory, AREA_LAYERS, id, &object))
		return error_set(err, -EBADMSG, "the artifact lacks it");
	return remote_blob_open(view->cache, &object, id, &blob, err)
		       ?: check->run(check, blob, err);
}

/* On success the store owns @view. */
static int make_store(struct view *view, struct layerfs_error *err)
{
	CLEANUP(freep)
	char *path = string_format("%s/layerfs-XXXXXX", environment("TMPDIR") ?: "/tmp");
	CLEANUP(freep) char *location = strdup(view->survey.name.location);
	int ret;

	if (!path || !location)
		/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
		return error_no_memory(err);
	if (!mkdtemp(path))
		return error_errno(err, "cannot create %s; set TMPDIR", path);
	view->directory = TAKE_PTR(path);
	ret = layerfs_store_open_with(view->directory, &view->survey.listeners, &view->store, err);
	if (ret != 0)
		return ret;
	free(view->store->path);
	view->store->path = TAKE_PTR(location);
	view->opener.try_copies = open_layer;
	view->store->opener = &view->opener;
	view->store->fetcher = view;
	view->store->stop_fetcher = view_free;
	view->store->is_new = false;
	view->store->is_view = true;
	return 0;
}

static int fill(struct view *view, bool alone, struct layerfs_error *err)
{
	const struct survey *survey = &view->survey;
	int ret;

	if (!survey->name.tag[0] && !survey->name.pinned)
		return survey_ping(&view->survey, err) ?: copy_all(view, err);
	ret = copy_named(view, err);
	if (ret < 0 || alone || !survey->remote->ops->list)
		return ret;
	ret = copy_all(view, err);
	if (ret == -EACCES)
		store_warn(view->store, "other snapshots are left out: %s", err->message);
	return ret == -EACCES ? 0 : ret;
}

int layerfs_remote_open(const char *remote, const struct layerfs_remote_options *options,
			struct layerfs_store **out, struct layerfs_id *named,
			struct layerfs_error *err)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = NULL;
	int ret = OPTIONS_CHECK(options, LAYERFS_TRANSFER_PLAIN_HTTP | LAYERFS_REMOTE_ALONE, err);
	struct layerfs_error own;
	struct view *view;

	if (ret < 0)
		return ret;
	view = calloc(1, sizeof(*view));
	if (!view)
		return error_no_memory(err);
	ret = survey_begin(&view->survey, remote, options, err);
	if (ret == 0 && !named != (!view->survey.name.tag[0] && !view->survey.name.pinned))
		ret = error_set(err, -EINVAL, "%s: %s", view->survey.name.location,
				named ? "name a snapshot there, with :TAG or @ID"
				      : "name the whole remote, without :TAG or @ID");
	if (ret == 0)
		ret = make_store(view, err);
	if (ret != 0) {
		view_free(view);
		return ret;
	}
	store = view->store;
	ret = fill(view, options->flags & LAYERFS_REMOTE_ALONE, err ?: &own);
	if (ret < 0)
		return error_context(err, ret, "%s", store->path);
	if (named)
		*named = view->named.inventory.snapshot;
	*out = TAKE_PTR(store);
	return 0;
}
