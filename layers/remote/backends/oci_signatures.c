/* A signature of its own is a small manifest, tagged with the snapshot's ID and the key. */
#include "layers/remote/backends/oci.h"

static struct tag_text tag_beside(const struct layerfs_id *id, const char *suffix)
{
	struct tag_text tag = tag_of_id(id);
	size_t len = strlen(tag.text);

	snprintf(tag.text + len, sizeof(tag.text) - len, ".%s", suffix);
	return tag;
}

static int put_beside(struct remote *remote, const struct layerfs_id *id, const char *suffix,
		      const char *record, const struct backoff *policy, struct layerfs_error *err)
{
	CLEANUP(freep) char *text = signature_manifest_encode(id, record);

	if (!text)
		return error_no_memory(err);
	return oci_put_tag(oci_of(remote), tag_beside(id, suffix).text, text, policy, err);
}

int oci_put_signature(struct remote *remote, const struct layerfs_id *id,
		      const struct key_name *key, const char *record, const struct backoff *policy,
		      struct layerfs_error *err)
{
	return put_beside(remote, id, key->text, record, policy, err)
		       ?: put_beside(remote, id, SIGNED_MARKER, NULL, policy, err);
}

int oci_get_signature(struct remote *remote, const struct layerfs_id *id,
		      const struct key_name *key, byte_list *record, struct backoff *backoff,
		      struct layerfs_error *err)
{
	CLEANUP(http_response_free) struct http_response response = { 0 };
	int ret = oci_get_manifest(remote, tag_beside(id, key->text).text, &response, backoff, err);

	if (ret < 0)
		return ret;
	record->items = signature_manifest_parse(response.body.items, response.body.count);
	record->count = record->capacity = record->items ? strlen(record->items) : 0;
	return 0;
}

struct key_search {
	struct tag_text prefix;
	key_name_list *keys;
};

static int note_key(void *context, const char *tag, struct layerfs_error *err)
{
	struct key_search *search = context;
	const char *prefix = search->prefix.text;
	struct key_name key;

	if (!string_starts(tag, prefix) ||
	    !key_name_parse(tag + strlen(prefix), strlen(tag) - strlen(prefix), &key))
		return 0;
	return array_push(search->keys, key) < 0 ? error_no_memory(err) : 0;
}

int oci_list_signatures(struct remote *remote, const struct layerfs_id *id, key_name_list *keys,
			struct backoff *backoff, struct layerfs_error *err)
{
	CLEANUP(http_response_free) struct http_response marker = { 0 };
	struct key_search search = { tag_beside(id, ""), keys };

	return oci_get_manifest(remote, tag_beside(id, SIGNED_MARKER).text, &marker, backoff, err)
		       ?: oci_each_tag(oci_of(remote), false, note_key, &search, backoff, err);
}
