#include "layers/remote/provenance.h"

#include "layers/store/tag.h"

/* A snapshot that is pushed by its ID has the labels of its tag, if it has just one. */
static int load_for_push(const struct layerfs_store *store, const struct layerfs_id *id,
			 const char *tag, struct provenance *record, struct layerfs_error *err)
{
	CLEANUP(tag_list_free) tag_list tags = { 0 };
	int ret = *tag ? 0 : tag_list_read(store, &tags, err);
	size_t count = *tag != '\0';

	for (size_t i = 0; i < tags.count; i++) {
		if (id_equal(&tags.items[i].id, id)) {
			tag = tags.items[i].name;
			count++;
		}
	}
	return ret ?: provenance_of(store, id, count == 1 ? tag : NULL, record, err);
}

static int put(struct remote *remote, struct remote_object *object, const char *text,
	       const struct backoff *policy, struct layerfs_error *err)
{
	const struct upload upload = { object, .body = { text, .size = strlen(text) } };
	int ret = remote->ops->put(remote, &upload, policy, err);

	return ret < 0 ? error_context(err, ret, "%s", object->path) : 0;
}

int provenance_send(struct remote *remote, const struct layerfs_store *store,
		    const struct layerfs_id *id, const char *tag, const char *remote_tag,
		    struct remote_object *object, const struct backoff *policy,
		    struct layerfs_error *err)
{
	CLEANUP(provenance_free) struct provenance record = { 0 };
	struct remote_object of_tag =
		remote_object(AREA_PROVENANCE, provenance_name(id, remote_tag).text);
	const bool has_own_record = *remote_tag && remote->kind != REMOTE_OCI;
	CLEANUP(freep) char *text = NULL;
	int ret = load_for_push(store, id, tag, &record, err);

	if (ret < 0 || (!record.lineage.created_us && !record.tagged_us && !record.labels.count))
		return ret;
	/* Else each further tag would make another artifact. */
	snprintf(record.tag, sizeof(record.tag), "%s", has_own_record ? remote_tag : "");
	text = provenance_format(&record);
	if (!text)
		return error_no_memory(err);
	*object = remote_object(AREA_PROVENANCE, id_hex(id).text);
	ret = has_own_record ? put(remote, &of_tag, text, policy, err) : 0;
	return ret ?: put(remote, object, text, policy, err);
}

/* Returns 1 if it is there. */
static int get(struct remote *remote, const struct remote_object *object, struct provenance *record,
	       const struct backoff *policy, struct layerfs_error *err)
{
	CLEANUP(array_freep) byte_list text = { 0 };
	int ret = RETRY(try, policy, err,
			remote_get_optional(remote, object, MAX_PROVENANCE_BYTES, &text, try, err));

	if (ret == 0 && text.count > 0)
		ret = provenance_parse(text.items, text.count, record, err) ?: 1;
	return ret < 0 ? error_context(err, ret == -EFBIG ? -EBADMSG : ret, "%s", object->path)
		       : ret;
}

int provenance_fetch(struct remote *remote, const struct inventory *inventory, const char *tag,
		     struct provenance *record, const struct backoff *policy,
		     struct layerfs_error *err)
{
	const struct remote_object of_tag =
		remote_object(AREA_PROVENANCE, provenance_name(&inventory->snapshot, tag).text);
	const bool has_own_record = *tag && !inventory->exhaustive;
	CLEANUP(provenance_free) struct provenance own = { 0 };
	struct remote_object object;
	bool is_found;
	int ret = has_own_record ? get(remote, &of_tag, record, policy, err) : 0;

	/* A tag's record in a store that is served as it lies has no lineage. */
	if (ret < 0 || record->lineage.created_us ||
	    !inventory_find(inventory, AREA_PROVENANCE, &inventory->snapshot, &object))
		return MIN(ret, 0);
	is_found = ret > 0;
	ret = get(remote, &object, has_own_record ? &own : record, policy, err);
	if (has_own_record)
		record->lineage = own.lineage;
	if (!is_found && !record->tagged_us)
		record->tagged_us = record->lineage.created_us;
	return MIN(ret, 0);
}
