#include "layers/remote/backends/store_layout.h"

#include "layers/store/tag.h"

#define FORMAT_TEXT FORMAT_PREFIX "1\n"
#define MAX_SHORT_FILE_BYTES (64 * KIB)

_Static_assert(STORE_FORMAT == 1, "FORMAT_TEXT names the format");

static const struct remote_object format_file = { .path = FORMAT_FILE };

static int check_format(struct remote *remote, bool *present, struct backoff *backoff,
			struct layerfs_error *err)
{
	CLEANUP(array_freep) byte_list text = { 0 };
	size_t prefix = strlen(FORMAT_PREFIX);
	uint64_t format;
	int ret = remote_get_optional(remote, &format_file, MAX_SHORT_FILE_BYTES, &text, backoff,
				      err);

	*present = text.count > 0;
	if (ret < 0 || !*present)
		return ret;
	if (text.count <= prefix || memcmp(text.items, FORMAT_PREFIX, prefix) != 0 ||
	    !decimal_parse(text.items + prefix, text.count - prefix - 1, &format))
		return error_set(err, -EBADMSG, "its file 'format' is not that of a layerfs store");
	if (format != STORE_FORMAT)
		return error_set(err, -EPROTONOSUPPORT,
				 "the store has format %llu, and this layerfs knows format %d",
				 (unsigned long long)format, STORE_FORMAT);
	return 0;
}

int store_layout_resolve(struct remote *remote, const char *tag, const struct layerfs_id *pin,
			 struct inventory *inventory, struct backoff *backoff,
			 struct layerfs_error *err)
{
	const struct remote_object tag_file = remote_object(AREA_TAGS, tag);
	CLEANUP(array_freep) byte_list text = { 0 };
	bool is_store;
	int ret = check_format(remote, &is_store, backoff, err);

	if (ret < 0)
		return ret;
	if (is_digest_reference(tag))
		return error_set(err, -ENOENT,
				 "only a registry or an OCI layout knows a digest; give the ID");
	if (!*tag) {
		inventory->snapshot = *pin;
		return 0;
	}
	ret = remote->ops->get(remote, &tag_file, MAX_SHORT_FILE_BYTES, &text, backoff, err);
	if (ret == -ENOENT && !is_store)
		return error_context(err, ret, "there is no layerfs store");
	if (ret == -ENOENT)
		return error_set(err, ret, "there is no tag '%s'", tag);
	if (ret == 0)
		ret = tag_parse(text.items ?: "", text.count, &inventory->snapshot, err);
	return ret < 0 ? error_context(err, ret, "tag '%s'", tag) : 0;
}

int store_layout_ping(struct remote *remote, struct backoff *backoff, struct layerfs_error *err)
{
	bool present;
	int ret = check_format(remote, &present, backoff, err);

	return ret < 0 || present ? ret : error_set(err, -ENOENT, "there is no layerfs store");
}

static int put_text(struct remote *remote, struct remote_object object, const char *text,
		    const struct backoff *policy, struct layerfs_error *err)
{
	const struct upload upload = { &object, .body = { text, .size = strlen(text) } };

	return remote->ops->put(remote, &upload, policy, err);
}

int store_layout_begin_push(struct remote *remote, const struct manifest *manifest,
			    const struct backoff *policy, struct layerfs_error *err)
{
	bool present;
	int ret = RETRY(try, policy, err, check_format(remote, &present, try, err));

	(void)manifest;
	if (ret < 0 || present)
		return ret;
	return put_text(remote, format_file, FORMAT_TEXT, policy, err);
}

static struct remote_object signature_file(const struct layerfs_id *id, const struct key_name *key)
{
	char name[ID_HEX_DIGITS + 1 + sizeof(key->text)];

	snprintf(name, sizeof(name), "%s.%s", id_hex(id).text, key->text);
	return remote_object(AREA_SIGNATURES, name);
}

int store_layout_put_signature(struct remote *remote, const struct layerfs_id *id,
			       const struct key_name *key, const char *record,
			       const struct backoff *policy, struct layerfs_error *err)
{
	return put_text(remote, signature_file(id, key), record, policy, err);
}

int store_layout_get_signature(struct remote *remote, const struct layerfs_id *id,
			       const struct key_name *key, byte_list *record,
			       struct backoff *backoff, struct layerfs_error *err)
{
	const struct remote_object file = signature_file(id, key);

	return remote->ops->get(remote, &file, MAX_SHORT_FILE_BYTES, record, backoff, err);
}

int store_layout_put_tag(struct remote *remote, const char *tag, const struct layerfs_id *id,
			 const struct backoff *policy, struct layerfs_error *err)
{
	char text[sizeof(ID_PREFIX) + ID_HEX_DIGITS + 1];

	snprintf(text, sizeof(text), ID_PREFIX "%s\n", id_hex(id).text);
	return put_text(remote, remote_object(AREA_TAGS, tag), text, policy, err);
}

int store_layout_commit(struct remote *remote, const struct inventory *inventory, const char *tag,
			const struct backoff *policy, struct layerfs_error *err)
{
	const struct layerfs_id *id = &inventory->snapshot;
	int ret = store_layout_put_tag(remote, tag_of_id(id).text, id, policy, err);

	return ret < 0 || !*tag ? ret : store_layout_put_tag(remote, tag, id, policy, err);
}
