/* Names things in a registry, whose tags may be immutable. */
#include "layers/remote/backends/oci.h"

static int put_manifest(struct oci *oci, const char *tag, const char *text, struct error_code *code,
			const struct backoff *policy, struct layerfs_error *err)
{
	CLEANUP(http_response_free) struct http_response response = { 0 };
	CLEANUP(freep) char *path = string_format("manifests/%s", tag);
	struct backoff backoff = backoff_start(policy);
	const struct http_body body = { text, .size = strlen(text) };
	const struct http_request request = {
		"PUT", path, { "Content-Type: " OCI_MANIFEST_TYPE }, .body = &body
	};
	int ret;

	do {
		ret = oci_send(oci, &request, &response, &backoff, err);
		if (ret == 0)
			ret = http_check(&response, err);
	} while (backoff_retry(&backoff, &ret, err));
	*code = error_code_parse(response.body.items, response.body.count);
	return ret;
}

/* Registries agree on no answer for an immutable tag, so after a refusal the tag is looked at. */
int oci_put_tag(struct oci *oci, const char *tag, const char *text, const struct backoff *policy,
		struct layerfs_error *err)
{
	CLEANUP(http_response_free) struct http_response theirs = { 0 };
	struct error_code code;
	int refusal = put_manifest(oci, tag, text, &code, policy, err), ret;
	struct backoff backoff = backoff_start(policy);

	if (refusal == 0)
		return 0;
	if ((refusal != -EPROTO && refusal != -EACCES) || strstr(code.text, "BLOB_UNKNOWN"))
		return error_context(err, refusal, "tag '%s'", tag);
	do
		ret = oci_get_manifest(&oci->remote, tag, &theirs, &backoff, NULL);
	while (backoff_retry(&backoff, &ret, NULL));
	if (ret < 0)
		return error_context(err, refusal, "tag '%s'", tag);
	if (theirs.body.count == strlen(text) && memcmp(theirs.body.items, text, strlen(text)) == 0)
		return 0;
	return error_context(err, -EEXIST, "the registry refuses to change tag '%s'", tag);
}

static int tag_artifact(struct oci *oci, const char *tag, const char *text,
			const struct layerfs_id *id, const struct backoff *policy,
			struct layerfs_error *err)
{
	CLEANUP(inventory_free) struct inventory theirs = { 0 };
	int ret = oci_put_tag(oci, tag, text, policy, err);
	struct backoff backoff = backoff_start(policy);

	if (ret != -EEXIST)
		return ret;
	do
		ret = oci->remote.ops->resolve(&oci->remote, tag, id, &theirs, &backoff, NULL);
	while (backoff_retry(&backoff, &ret, NULL));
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
	struct backoff backoff = backoff_start(policy);
	const struct part_list *list;
	int ret;

	if (!digest_is_of_parts(&object.digest))
		return array_push(&blobs->objects, object) < 0 ? error_no_memory(err) : 0;
	do
		ret = parts_find(oci_blob_reader(remote), &object, &list, &backoff, err);
	while (backoff_retry(&backoff, &ret, err));
	if (ret < 0)
		return error_context(err, ret, "%s", object.path);
	return artifact_add_parts(blobs, &object, list) < 0 ? error_no_memory(err) : 0;
}

int oci_commit(struct remote *remote, const struct inventory *inventory, const char *tag,
	       struct backoff *backoff, struct layerfs_error *err)
{
	const struct layerfs_id *id = &inventory->snapshot;
	CLEANUP(inventory_free) struct inventory blobs = { 0 };
	CLEANUP(freep) char *text = NULL;
	int ret = 0;

	for (size_t i = 0; ret == 0 && i < inventory->objects.count; i++)
		ret = add_object(remote, inventory->objects.items[i], &blobs, backoff, err);
	if (ret < 0)
		return ret;
	text = artifact_encode(&blobs);
	if (!text)
		return error_no_memory(err);
	if (strlen(text) > MAX_ARTIFACT_BYTES)
		return error_set(err, -E2BIG,
				 "the snapshot has too many layers for a registry; flatten it");
	ret = tag_artifact(oci_of(remote), tag_of_id(id).text, text, id, backoff, err);
	return ret < 0 || !*tag ? ret : tag_artifact(oci_of(remote), tag, text, id, backoff, err);
}
