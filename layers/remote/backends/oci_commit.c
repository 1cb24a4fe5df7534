/* Names things in a registry, whose tags may be immutable. */
#include "layers/remote/backends/oci.h"

/* One try. -EEXIST if @tag has another manifest than @text. */
static int compare_tag(struct oci *oci, const char *tag, const char *text, struct backoff *backoff)
{
	CLEANUP(http_response_free) struct http_response theirs = { 0 };
	int ret = oci_get_manifest(&oci->remote, tag, &theirs, backoff, NULL);

	if (ret < 0)
		return ret;
	return theirs.body.count == strlen(text) &&
			       memcmp(theirs.body.items, text, strlen(text)) == 0
		       ? 0
		       : -EEXIST;
}

/* One try. A proxy or a maintenance page says 200 too, so only 201 is taken at its word. */
static int put_manifest(struct oci *oci, const char *tag, const char *text,
			struct http_response *response, struct backoff *backoff,
			struct layerfs_error *err)
{
	CLEANUP(freep) char *path = string_format("manifests/%s", tag);
	const struct http_body body = { text, .size = strlen(text) };
	const struct http_request request = {
		"PUT", path, { "Content-Type: " OCI_MANIFEST_TYPE }, .body = &body
	};
	int ret = oci_send(oci, &request, response, backoff, err) ?: http_check(response, err);

	if (ret == 0 && response->status != 201 && compare_tag(oci, tag, text, backoff) < 0)
		return error_set(err, REMOTE_AWAY, "the server answered %ld, but has not stored it",
				 response->status);
	return ret;
}

/* Registries agree on no answer for an immutable tag, so after a refusal the tag is looked at. */
int oci_put_tag(struct oci *oci, const char *tag, const char *text, const struct backoff *policy,
		struct layerfs_error *err)
{
	CLEANUP(http_response_free) struct http_response response = { 0 };
	int refusal = RETRY(try, policy, err, put_manifest(oci, tag, text, &response, try, err));
	int ret = refusal;

	if ((refusal == -EPROTO || refusal == -EACCES) &&
	    !strstr(http_error_code(&response).text, "BLOB_UNKNOWN"))
		ret = RETRY(try, policy, NULL, compare_tag(oci, tag, text, try));
	if (ret == -EEXIST)
		return error_context(err, ret, "the registry refuses to change tag '%s'", tag);
	return ret < 0 ? error_context(err, refusal, "tag '%s'", tag) : 0;
}

static int tag_artifact(struct oci *oci, const char *tag, const char *text,
			const struct layerfs_id *id, const struct backoff *policy,
			struct layerfs_error *err)
{
	CLEANUP(inventory_free) struct inventory theirs = { 0 };
	int ret = oci_put_tag(oci, tag, text, policy, err);

	if (ret != -EEXIST)
		return ret;
	ret = RETRY(try, policy, NULL,
		    oci->remote.ops->resolve(&oci->remote, tag, id, &theirs, try, NULL));
	if (ret == 0 && id_equal(&theirs.snapshot, id))
		return TAG_UNCHANGED;
	return error_context(err, -EEXIST,
			     "tag '%s' names %s%s and seems immutable, so push under another", tag,
			     ret == 0 ? ID_PREFIX : "something else",
			     ret == 0 ? id_hex(&theirs.snapshot).text : "");
}

/* The registry's garbage collector and tools that copy know only the blobs in the artifact. */
static int add_object(struct remote *remote, struct remote_object object, struct inventory *blobs,
		      const struct backoff *policy, struct layerfs_error *err)
{
	const struct part_list *list;
	int ret;

	if (!digest_is_of_parts(&object.digest))
		return array_push(&blobs->objects, object) < 0 ? error_no_memory(err) : 0;
	ret = RETRY(try, policy, err, parts_find(remote, &object, &list, try, err));
	if (ret < 0)
		return error_context(err, ret, "%s", object.path);
	return artifact_add_parts(blobs, &object, list) < 0 ? error_no_memory(err) : 0;
}

int oci_commit(struct remote *remote, const struct inventory *inventory, const char *tag,
	       const struct backoff *policy, struct layerfs_error *err)
{
	const struct layerfs_id *id = &inventory->snapshot;
	CLEANUP(inventory_free) struct inventory blobs = { 0 };
	CLEANUP(freep) char *text = NULL;
	int ret = 0;

	for (size_t i = 0; ret == 0 && i < inventory->objects.count; i++)
		ret = add_object(remote, inventory->objects.items[i], &blobs, policy, err);
	if (ret < 0)
		return ret;
	text = artifact_encode(&blobs);
	if (!text)
		return error_no_memory(err);
	if (strlen(text) > MAX_ARTIFACT_BYTES)
		return error_set(err, -E2BIG,
				 "the snapshot has too many layers for a registry; flatten it");
	ret = tag_artifact(oci_of(remote), tag_of_id(id).text, text, id, policy, err);
	return ret < 0 || !*tag ? ret : tag_artifact(oci_of(remote), tag, text, id, policy, err);
}
