/* Lists and removes the tags of a registry. */
#include "layers/remote/backends/oci.h"

static int add_tag(void *entries, const char *tag, struct layerfs_error *err)
{
	return entry_list_add_tag(entries, tag, err);
}

int oci_list(struct remote *remote, enum store_area area, const char *start, entry_list *entries,
	     const struct backoff *policy, struct layerfs_error *err)
{
	const size_t before = entries->count;

	(void)start;
	if (area != AREA_TAGS)
		return 0;
	return RETRY(try, policy, err,
		     (entries->count = before,
		      oci_each_tag(oci_of(remote), true, add_tag, entries, try, err)));
}

/* -EOPNOTSUPP if the registry deletes nothing by a reference of this kind. */
static int delete_reference(struct oci *oci, const char *reference, struct backoff *backoff,
			    struct layerfs_error *err)
{
	CLEANUP(http_response_free) struct http_response response = { 0 };
	CLEANUP(freep) char *path = string_format("manifests/%s", reference);
	const struct http_request request = { "DELETE", .url = path };
	int ret = oci_send(oci, &request, &response, backoff, err) ?: http_check(&response, err);

	if (ret == 0 && http_is_web_page(&response) && response.status == 200)
		return error_set(err, REMOTE_AWAY, "the server answered with a web page");
	if (ret == -EPROTO &&
	    (response.status == 400 || response.status == 405 || response.status == 501))
		return error_context(
			err, -EOPNOTSUPP,
			"the registry does not delete; allow it there (for "
			"docker-registry, storage.delete.enabled), or use its own tools");
	return ret;
}

/*
 * Deleting a manifest takes all its tags, so this one first moves to a manifest of its own. The
 * first request deletes nothing: it shows, before the tag is touched, whether the last one can
 * work.
 */
static int remove_by_placeholder(struct oci *oci, const char *tag, struct backoff *backoff,
				 struct layerfs_error *err)
{
	CLEANUP(http_response_free) struct http_response before = { 0 };
	CLEANUP(freep) char *placeholder = placeholder_manifest_encode(tag);
	CLEANUP(freep) char *original = NULL;
	struct digest digest;
	int ret;

	if (!placeholder)
		return error_no_memory(err);
	digest = digest_of(placeholder, strlen(placeholder));
	ret = delete_reference(oci, digest.text, backoff, err);
	if (ret == 0 || ret == -ENOENT)
		ret = oci_get_manifest(&oci->remote, tag, &before, backoff, err);
	if (ret < 0)
		return ret == -ENOENT ? 0 : ret;
	original = strndup(before.body.items ?: "", before.body.count);
	ret = original ? oci_put_tag(oci, tag, placeholder, backoff, err) : error_no_memory(err);
	if (ret < 0)
		/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
		return ret;
	ret = RETRY(try, backoff, err, delete_reference(oci, digest.text, try, err));
	if (ret == -EACCES || ret == -EOPNOTSUPP || ret == -EPROTO)
		oci_put_tag(oci, tag, original, backoff, NULL);
	return ret == -ENOENT ? 0 : ret;
}

int oci_remove(struct remote *remote, const struct remote_object *object, struct backoff *backoff,
	       struct layerfs_error *err)
{
	const char *tag = strchr(object->path, '/') + 1;
	int ret = delete_reference(oci_of(remote), tag, backoff, err);

	/* Some look a tag up among the digests, and so do not find it. */
	return ret == -EOPNOTSUPP || ret == -ENOENT
		       ? remove_by_placeholder(oci_of(remote), tag, backoff, err)
		       : ret;
}
