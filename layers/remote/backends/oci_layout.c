/* The back end for an OCI image layout: the directory that `skopeo copy ... oci:DIR` writes. */
#include "layers/remote/backends/oci_index.h"
#include "layers/remote/backends/parts.h"

#define INDEX_FILE "index.json"
#define MARKER_FILE "oci-layout"

bool is_oci_layout(const char *location)
{
	CLEANUP(freep) char *marker = string_format("%s/" MARKER_FILE, location);

	return location_directory(location) != location || (marker && access(marker, F_OK) == 0);
}

/* With the prefix in its name, a mount knows what it is even while the directory is away. */
static int oci_layout_open(struct remote *remote, struct layerfs_error *err)
{
	CLEANUP(freep) char *absolute = directory_absolute(location_directory(remote->location));

	if (!absolute)
		return error_errno(err, "cannot tell the working directory");
	free(remote->location);
	remote->location = string_format(OCI_LAYOUT_PREFIX "/%s", absolute + strspn(absolute, "/"));
	remote->kind = REMOTE_OCI;
	return remote->location ? 0 : error_no_memory(err);
}

static struct remote_object blob_file(const struct digest *digest)
{
	struct remote_object file = { 0 };

	snprintf(file.path, sizeof(file.path), "blobs/%s", digest->text);
	file.path[strcspn(file.path, ":")] = digest->text[0] ? '/' : '\0';
	return file;
}

static int get_manifest(struct remote *remote, const char *reference,
			struct http_response *response, struct backoff *backoff,
			struct layerfs_error *err)
{
	struct remote_object file = { .path = INDEX_FILE };
	struct digest digest;

	if (digest_parse(reference, &digest))
		file = blob_file(&digest);
	return directory_ops.get(remote, &file, MAX_ARTIFACT_BYTES, &response->body, backoff, err);
}

static int oci_layout_resolve(struct remote *remote, const char *tag, const struct layerfs_id *pin,
			      struct inventory *inventory, struct backoff *backoff,
			      struct layerfs_error *err)
{
	bool is_tag = *tag && !is_digest_reference(tag);
	const struct artifact_query query = { remote, get_manifest,
					      is_digest_reference(tag) ? tag : INDEX_FILE,
					      is_tag ? tag : NULL, pin };
	int ret = artifact_find(&query, inventory, backoff, err);

	if (!*tag && (ret == -ENOTUNIQ || (ret == 0 && !id_equal(&inventory->snapshot, pin))))
		return error_set(err, -ENOENT, "there is no such snapshot");
	return ret;
}

static int oci_layout_resolve_sole(struct remote *remote, struct inventory *inventory,
				   struct backoff *backoff, struct layerfs_error *err)
{
	const struct artifact_query query = { remote, get_manifest, .reference = INDEX_FILE };

	return artifact_find(&query, inventory, backoff, err);
}

static int oci_layout_search(struct remote *remote, const id_list *likely,
			     struct snapshot_visitor visitor, struct backoff *backoff,
			     struct layerfs_error *err)
{
	CLEANUP(inventory_free) struct inventory inventory = { 0 };
	int ret = error_set(err, -ENOENT, "there is no such snapshot");

	for (size_t i = 0; ret == -ENOENT && i < likely->count; i++)
		ret = oci_layout_resolve(remote, "", &likely->items[i], &inventory, backoff, err)
			      ?: visitor.visit(visitor.context, &inventory, err);
	return ret;
}

static int oci_layout_ping(struct remote *remote, struct backoff *backoff,
			   struct layerfs_error *err)
{
	CLEANUP(http_response_free) struct http_response response = { 0 };

	return get_manifest(remote, INDEX_FILE, &response, backoff, err);
}

static int oci_layout_list(struct remote *remote, enum store_area area, const char *start,
			   entry_list *entries, const struct backoff *policy,
			   struct layerfs_error *err)
{
	CLEANUP(http_response_free) struct http_response index = { 0 };
	struct backoff backoff = backoff_start(policy);

	(void)start;
	if (area != AREA_TAGS)
		return 0;
	return get_manifest(remote, INDEX_FILE, &index, &backoff, err)
		       ?: index_list_names(index.body.items, index.body.count, entries, err);
}

static int oci_layout_get(struct remote *remote, const struct remote_object *object, size_t limit,
			  byte_list *out, struct backoff *backoff, struct layerfs_error *err)
{
	const struct remote_object file = blob_file(&object->digest);
	CLEANUP(array_freep) byte_list bytes = { 0 };
	int ret = directory_ops.get(remote, &file, limit, &bytes, backoff, err);

	if (ret == 0)
		ret = remote_object_check(object, bytes.items, bytes.count, err);
	if (ret == 0)
		*out = TAKE_VALUE(bytes, (byte_list){ 0 });
	return ret;
}

static int read_blob(struct remote *remote, const struct remote_object *object,
		     struct range_read *read, struct backoff *backoff, struct layerfs_error *err)
{
	const struct remote_object file = blob_file(&object->digest);

	return directory_ops.read(remote, &file, read, backoff, err);
}

const struct remote_ops oci_layout_ops = {
	.size = sizeof(struct remote),
	.open = oci_layout_open,
	.resolve = oci_layout_resolve,
	.resolve_sole = oci_layout_resolve_sole,
	.search = oci_layout_search,
	.ping = oci_layout_ping,
	.get = oci_layout_get,
	.read = parts_read,
	.read_blob = read_blob,
	.check_parts = parts_check,
	.list = oci_layout_list,
};
