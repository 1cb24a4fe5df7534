#include "layers/remote/backends/remote.h"

#include <layerfs/remote.h>

#include "layers/remote/backends/unsealer.h"
#include "support/address.h"

#define COMPARED_BYTES (16 * KIB)
#define MAX_LINKS_AT_ONCE 3

int remote_open(const struct remote_settings *settings, struct remote **out,
		struct layerfs_error *err)
{
	static const struct remote_ops *const back_ends[] = {
		[REMOTE_DIRECTORY] = &directory_ops,
		[REMOTE_HTTP] = &http_store_ops,
		[REMOTE_OCI] = &oci_ops,
		[REMOTE_S3] = &s3_ops,
	};
	CLEANUP(remote_closep) struct remote *remote = NULL;
	const struct remote_ops *ops;
	enum remote_kind kind;
	int ret = location_check(settings->location, &kind, err);

	if (ret < 0)
		return ret;
	ops = kind == REMOTE_DIRECTORY && is_oci_layout(settings->location) ? &oci_layout_ops
									    : back_ends[kind];
	remote = calloc(1, ops->size);
	if (!remote)
		return error_no_memory(err);
	remote->ops = ops;
	remote->kind = kind;
	remote->plain_http = settings->plain_http;
	if (!text_replace(&remote->location, settings->location) ||
	    !text_replace(&remote->endpoint, settings->endpoint) ||
	    !text_replace(&remote->region, settings->region))
		/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
		return error_no_memory(err);
	ret = remote->ops->open(remote, err);
	if (ret < 0)
		return error_context(err, ret, "%s", settings->location);
	*out = TAKE_PTR(remote);
	return 0;
}

void remote_close(struct remote *remote)
{
	if (!remote)
		return;
	if (remote->ops->close)
		remote->ops->close(remote);
	for (struct part_list *list = remote->part_lists; list; free(TAKE_VALUE(list, list->next)))
		part_list_free(list);
	http_client_free(remote->http);
	free(remote->location);
	free(remote->endpoint);
	free(remote->region);
	free(remote);
}

int remote_read(struct remote *remote, const struct remote_object *object, struct range_read *read,
		struct backoff *backoff, struct layerfs_error *err)
{
	struct unsealer unsealer;
	int ret;

	if (!object->seal.is_set)
		return remote->ops->read(remote, object, read, backoff, err);
	unsealer_start(&unsealer, object, read);
	ret = remote->ops->read(remote, object, &unsealer.stored, backoff, err);
	return unsealer_finish(&unsealer, ret, err);
}

static int copy_to_buffer(void *buf, uint64_t offset, const uint8_t *bytes, size_t len,
			  struct layerfs_error *err)
{
	(void)err;
	memcpy((uint8_t *)buf + offset, bytes, len);
	return 0;
}

int remote_read_start(struct remote *remote, const struct remote_object *object, void *buf,
		      size_t len, uint64_t *size, struct backoff *backoff,
		      struct layerfs_error *err)
{
	const struct section range = { 0, len };
	struct range_read read = { &range, 1, *size, copy_to_buffer, .context = buf };
	int ret = remote_read(remote, object, &read, backoff, err);

	*size = read.file_size;
	return ret;
}

int remote_compare_start(struct remote *remote, const struct remote_object *object,
			 const struct http_body *body, struct backoff *backoff)
{
	uint8_t ours[COMPARED_BYTES], theirs[COMPARED_BYTES];
	size_t len = (size_t)MIN(body->size, COMPARED_BYTES);
	uint64_t size = body->size;

	if (len == 0 || http_body_read(body, ours, len, 0, NULL) < 0)
		return -EBADMSG;
	return remote_read_start(remote, object, theirs, len, &size, backoff, NULL)
		       ?: (memcmp(ours, theirs, len) == 0 ? 0 : -EBADMSG);
}

int remote_read_header(struct remote *remote, struct remote_object *object,
		       const struct layerfs_id *id, uint8_t header[LAYER_HEADER_BYTES],
		       struct backoff *backoff, struct layerfs_error *err)
{
	struct layer_header decoded = { 0 };
	uint64_t size = UNKNOWN_SIZE;
	int ret =
		remote_read_start(remote, object, header, LAYER_HEADER_BYTES, &size, backoff, err);

	if (ret == 0)
		ret = layer_header_decode(header, &decoded, err);
	if (ret < 0)
		return ret;
	if (!id_equal(&decoded.id, id))
		return error_set(err, -EBADMSG, "the file is that of another layer");
	object->size = decoded.file_size;
	if (size != UNKNOWN_SIZE && size != decoded.file_size)
		return error_set(err, -EBADMSG, "the file is not as long as its header says");
	return 0;
}

int remote_find_layer(struct remote *remote, struct remote_object *object,
		      const struct layerfs_id *id, struct backoff *backoff,
		      struct layerfs_error *err)
{
	uint8_t header[LAYER_HEADER_BYTES];
	int ret = remote_read_header(remote, object, id, header, backoff, err);

	if (ret < 0 || !remote->ops->check_parts)
		return ret;
	return remote->ops->check_parts(remote, object, backoff, err);
}

int remote_get_optional(struct remote *remote, const struct remote_object *object, size_t limit,
			byte_list *bytes, struct backoff *backoff, struct layerfs_error *err)
{
	int ret = remote->ops->get(remote, object, limit, bytes, backoff, err);

	/* S3, also behind a web server, says 403 for a missing key to those who may not list. */
	return (ret == -ENOENT || ret == -EACCES) && remote->kind != REMOTE_OCI ? 0 : ret;
}

/*
 * A refusal after a redirect is an expired link, or else S3's word for a missing key. So it is
 * waited out only for an object that must be there.
 */
static int ask_for_object(struct remote *remote, const struct remote_object *object,
			  struct http_request *request, struct http_response *response,
			  struct backoff *backoff, struct layerfs_error *err)
{
	for (int links = 0; links < MAX_LINKS_AT_ONCE; links++) {
		int ret = remote->ops->request(remote, object, request, response, backoff, err);

		if (ret < 0 || !http_link_expired(response))
			return ret;
	}
	if (remote->kind != REMOTE_OCI &&
	    !string_starts(object->path, store_area_name(AREA_LAYERS)))
		return 0;
	http_check(response, err);
	return REMOTE_AWAY;
}

int web_get(struct remote *remote, const struct remote_object *object, size_t limit,
	    byte_list *bytes, struct backoff *backoff, struct layerfs_error *err)
{
	CLEANUP(http_response_free) struct http_response response = { 0 };
	struct http_request request = { .limit = limit };
	int ret = ask_for_object(remote, object, &request, &response, backoff, err)
			  ?: http_check(&response, err);

	if (ret == 0)
		ret = remote_object_check(object, response.body.items, response.body.count, err);
	if (ret < 0)
		return ret;
	if (response.body.count == 0)
		return error_set(err, -EBADMSG, "the server answered %ld with an empty body",
				 response.status);
	*bytes = TAKE_VALUE(response.body, (byte_list){ 0 });
	return 0;
}

int web_read(struct remote *remote, const struct remote_object *object, struct range_read *read,
	     struct backoff *backoff, struct layerfs_error *err)
{
	CLEANUP(http_response_free) struct http_response response = { 0 };
	struct http_request request = { 0 };
	struct range_decoder decoder;
	int ret;

	range_decoder_start(&decoder, read, &request);
	ret = ask_for_object(remote, object, &request, &response, backoff, err);
	if (read->ranges_ignored)
		remote->ignores_ranges = true;
	ret = range_decoder_finish(&decoder, ret, &response, err);
	/* No refusal, even by a proxy or token server, says that the bytes are wrong or gone. */
	if (ret == -EPROTO && backoff->is_hard && read->count == 1 && response.status >= 300)
		return REMOTE_AWAY;
	return ret;
}

int body_digest(const struct http_body *body, struct digest *digest, struct layerfs_error *err)
{
	uint8_t hash[SHA256_BYTES];
	int ret = http_body_hash(body, EVP_sha256(), hash, err);

	if (ret == 0)
		*digest = digest_of_hash(hash);
	return ret;
}

/* True if @text is oci:DIR, as skopeo takes it, and DIR is such a layout. */
static bool parse_oci_layout(const char *text, struct remote_name *name)
{
	if (!string_starts(text, OCI_LAYOUT_PREFIX) || string_starts(text, "oci://"))
		return false;
	text += strlen(OCI_LAYOUT_PREFIX);
	return remote_name_parse(text, strlen(text), name, NULL) == 0 &&
	       name->kind == REMOTE_DIRECTORY && is_oci_layout(name->location);
}

int remote_parse(const char *text, const char *tag, struct remote_name *name,
		 struct layerfs_error *err)
{
	const bool is_url = string_starts(text + strcspn(text, ": \t/"), "://");
	struct address meant;

	if (!parse_oci_layout(text, name)) {
		if (!is_url && address_is_likely(text, &meant))
			return error_set(err, -EINVAL,
					 "that remote would be a local directory; did you mean %s? "
					 "For a directory, put ./ before its name",
					 meant.url);
		if (remote_name_parse(text, strlen(text), name, err) < 0)
			return -EINVAL;
	}
	name->tag_is_implied = tag && !name->tag[0] && !name->pinned;
	return name->tag_is_implied ? remote_name_set_tag(name, tag, err) : 0;
}

int layerfs_remote_check(const char *remote, const char *tag, struct layerfs_error *err)
{
	struct remote_name name;

	return remote_parse(remote, tag, &name, err);
}
