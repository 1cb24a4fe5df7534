/* The back end for an OCI registry: a snapshot is an artifact, and each of its files a blob. */
#include "layers/remote/backends/oci.h"

#include <jansson.h>

#include "layers/remote/backends/artifact.h"
#include "layers/remote/http/url.h"

/* A registry finds nothing by ID, so every snapshot gets a tag that spells it. */
#define ID_TAG_PREFIX "terrapin-sha256-"
#define MAX_SEARCHED_TAGS 100
#define MAX_TAG_PAGES 1000
#define MAX_LINK_BYTES 4096
#define MAX_TAG_LIST_BYTES (4 * MIB)

struct id_tag {
	char text[sizeof(ID_TAG_PREFIX) + ID_HEX_DIGITS];
};

static struct id_tag id_tag(const struct layerfs_id *id)
{
	struct id_tag tag;

	snprintf(tag.text, sizeof(tag.text), ID_TAG_PREFIX "%s", id_hex(id).text);
	return tag;
}

static int oci_open(struct remote *remote, struct layerfs_error *err)
{
	struct oci *oci = oci_of(remote);
	const char *host;

	pthread_mutex_init(&oci->lock, NULL);
	oci->parts = location_split(remote->location);
	host = strcmp(oci->parts.host, "docker.io") == 0 ? "registry-1.docker.io" : oci->parts.host;
	oci->tls_root = string_format("https://%s/v2/", host);
	oci->plain_root = string_format("http://%s/v2/", host);
	if (!oci->tls_root || !oci->plain_root)
		return error_no_memory(err);
	oci->scheme_known = remote->plain_http || !url_is_loopback(oci->tls_root);
	return http_client_new(NULL, &remote->http, err);
}

static void oci_close(struct remote *remote)
{
	struct oci *oci = oci_of(remote);

	for (size_t i = 0; i < OCI_LINKS; i++)
		free(oci->links[i].url);
	free(oci->authorization);
	free(oci->tls_root);
	free(oci->plain_root);
}

static int read_artifact(struct oci *oci, const char *tag, struct inventory *inventory,
			 struct patience *patience, struct layerfs_error *err)
{
	CLEANUP(http_response_free) struct http_response response = { 0 };
	CLEANUP(freep) char *path = string_format("manifests/%s", tag);
	/* The other types are accepted so that an image is told from a missing tag. */
	const struct http_request request = {
		.url = path,
		.headers = { "Accept: " OCI_MANIFEST_TYPE
			     ", application/vnd.oci.image.index.v1+json, "
			     "application/vnd.docker.distribution.manifest.v2+json" },
		.limit = MAX_ARTIFACT_BYTES,
	};
	int ret = oci_send(oci, &request, &response, patience, err);

	if (ret == 0)
		ret = http_check(&response, err);
	if (ret == -ENOENT)
		return error_context(err, ret, "there is no tag '%s'", tag);
	if (ret < 0)
		return ret;
	inventory_free(inventory);
	return artifact_parse(response.body.items, response.body.count,
			      response.fields[HTTP_CONTENT_TYPE], inventory, err);
}

/* Reads the page at *@url, and replaces that with the address of the next, or with NULL. */
static int read_tag_page(struct oci *oci, char **url, json_t **page, struct patience *patience,
			 struct layerfs_error *err)
{
	CLEANUP(http_response_free) struct http_response response = { 0 };
	CLEANUP(freep) char *own = TAKE_PTR(*url);
	const struct http_request request = { .url = own, .limit = MAX_TAG_LIST_BYTES };
	int ret = oci_send(oci, &request, &response, patience, err);
	const char *links = response.fields[HTTP_LINK] ?: "";
	char next[MAX_LINK_BYTES];

	if (ret == 0 && http_check(&response, err) == REMOTE_AWAY)
		ret = REMOTE_AWAY;
	if (ret < 0)
		return ret;
	*page = json_loadb(response.body.items ?: "", response.body.count, 0, NULL);
	if (next_link_parse(links, strlen(links), next, sizeof(next)))
		*url = url_resolve(response.url, next);
	/* Only the path counts: behind a proxy, a registry may not know its own address. */
	if (*url && !url_same_origin(*url, oci_root(oci))) {
		CLEANUP(freep) char *elsewhere = *url;

		*url = url_resolve(oci_root(oci), strchr(strstr(elsewhere, "://") + 3, '/') ?: "/");
	}
	if (*url && !url_same_origin(*url, oci_root(oci)))
		free(TAKE_PTR(*url));
	return 0;
}

struct search {
	struct snapshot_visitor visitor;
	struct inventory *inventory; /* of the snapshot that was visited last */
	bool skips_id_tags;
	size_t tags_tried;
};

static int try_tag(struct oci *oci, const char *tag, struct search *search,
		   struct patience *patience, struct layerfs_error *err)
{
	int ret = read_artifact(oci, tag, search->inventory, patience, err);

	if (ret < 0)
		return ret == REMOTE_AWAY || patience_has_ended(ret) ? ret : -ENOENT;
	return search->visitor.visit(search->visitor.context, search->inventory, err);
}

static int try_tags(struct oci *oci, const json_t *tags, struct search *search,
		    struct patience *patience, struct layerfs_error *err)
{
	for (size_t i = 0; i < json_array_size(tags) && search->tags_tried < MAX_SEARCHED_TAGS;
	     i++) {
		const char *tag = json_string_value(json_array_get(tags, i)) ?: "";
		struct remote_name name = { .kind = REMOTE_OCI };
		int ret;

		if ((search->skips_id_tags && string_starts(tag, ID_TAG_PREFIX)) ||
		    remote_name_set_tag(&name, tag, NULL) < 0)
			continue;
		search->tags_tried++;
		ret = try_tag(oci, tag, search, patience, err);
		if (ret != -ENOENT)
			return ret;
	}
	return -ENOENT;
}

static int search_tags(struct oci *oci, struct search *search, struct patience *patience,
		       struct layerfs_error *err)
{
	CLEANUP(freep) char *url = strdup("tags/list");

	if (!url)
		return error_no_memory(err);
	for (size_t i = 0; url && i < MAX_TAG_PAGES && search->tags_tried < MAX_SEARCHED_TAGS;
	     i++) {
		json_auto_t *page = NULL;
		int ret = read_tag_page(oci, &url, &page, patience, err)
				  ?: try_tags(oci, json_object_get(page, "tags"), search, patience,
					      err);

		if (ret != -ENOENT)
			return ret;
	}
	return error_set(err, -ENOENT, "there is no such snapshot");
}

static int oci_search(struct remote *remote, const id_list *likely, struct snapshot_visitor visitor,
		      struct patience *patience, struct layerfs_error *err)
{
	CLEANUP(inventory_free) struct inventory inventory = { 0 };
	struct search search = { visitor, .inventory = &inventory };
	int ret = -ENOENT;

	for (size_t i = 0; ret == -ENOENT && i < likely->count; i++)
		ret = try_tag(oci_of(remote), id_tag(&likely->items[i]).text, &search, patience,
			      err);
	return ret == -ENOENT ? search_tags(oci_of(remote), &search, patience, err) : ret;
}

static int has_id(void *id, const struct inventory *inventory, struct layerfs_error *err)
{
	(void)err;
	return id_equal(&inventory->snapshot, id) ? 0 : -ENOENT;
}

static int oci_resolve(struct remote *remote, const char *tag, const struct layerfs_id *pin,
		       struct inventory *inventory, struct patience *patience,
		       struct layerfs_error *err)
{
	struct oci *oci = oci_of(remote);
	struct search search = { { has_id, (void *)pin }, inventory, .skips_id_tags = true };
	int ret = read_artifact(oci, *tag ? tag : id_tag(pin).text, inventory, patience, err);

	/* Another tool may have copied the artifact under its own tag alone. */
	if (ret == -ENOENT && !*tag && !oci->pushing)
		return search_tags(oci, &search, patience, err);
	return ret;
}

static char *find_link(struct oci *oci, const struct digest *digest)
{
	LOCK_SCOPE(&oci->lock);

	for (size_t i = 0; i < OCI_LINKS; i++)
		if (oci->links[i].url && strcmp(oci->links[i].digest.text, digest->text) == 0)
			return strdup(oci->links[i].url);
	return NULL;
}

/* A @url of NULL forgets the link. */
static void set_link(struct oci *oci, const struct digest *digest, const char *url)
{
	LOCK_SCOPE(&oci->lock);
	struct oci_link *link = NULL;

	for (size_t i = 0; i < OCI_LINKS; i++)
		if (strcmp(oci->links[i].digest.text, digest->text) == 0)
			link = &oci->links[i];
	if (!link)
		link = &oci->links[oci->next_link++ % OCI_LINKS];
	free(link->url);
	*link = (struct oci_link){ *digest, url ? strdup(url) : NULL };
}

/* A link may lead to a page that has taken the blob's place. */
static void oci_forget(struct remote *remote)
{
	struct oci *oci = oci_of(remote);
	LOCK_SCOPE(&oci->lock);

	for (size_t i = 0; i < OCI_LINKS; i++)
		free(TAKE_PTR(oci->links[i].url));
}

static int oci_request(struct remote *remote, const struct remote_object *object,
		       struct http_request *request, struct http_response *response,
		       struct patience *patience, struct layerfs_error *err)
{
	struct oci *oci = oci_of(remote);
	CLEANUP(freep) char *link = find_link(oci, &object->digest);
	CLEANUP(freep) char *path = string_format("blobs/%s", object->digest.text);
	struct http_request addressed = *request;
	int ret;

	if (link) {
		addressed.url = link;
		ret = oci_send(oci, &addressed, response, patience, err);
		if (ret < 0 || response->status >= 300)
			set_link(oci, &object->digest, NULL);
		if (ret < 0 || response->status < 300)
			return ret;
	}
	addressed.url = path;
	ret = oci_send(oci, &addressed, response, patience, err);
	if (ret == 0 && response->redirected && response->status == 206)
		set_link(oci, &object->digest, response->url);
	return ret;
}

static int oci_begin_push(struct remote *remote, const struct manifest *manifest,
			  struct patience *patience, struct layerfs_error *err)
{
	struct remote_object config = { .path = "config" };
	const struct upload upload = { &config, .body = { ARTIFACT_CONFIG,
							  .size = strlen(ARTIFACT_CONFIG) } };
	int ret;

	(void)manifest;
	oci_of(remote)->pushing = true;
	ret = oci_put(remote, &upload, patience, err);
	return MIN(ret, 0);
}

static int put_artifact(struct oci *oci, const char *text, const char *tag,
			struct patience *patience, struct layerfs_error *err)
{
	CLEANUP(http_response_free) struct http_response response = { 0 };
	CLEANUP(freep) char *path = string_format("manifests/%s", tag);
	const struct http_body body = { text, .size = strlen(text) };
	const struct http_request request = {
		"PUT", path, { "Content-Type: " OCI_MANIFEST_TYPE }, .body = &body
	};
	int ret;

	do {
		ret = oci_send(oci, &request, &response, patience, err);
		if (ret == 0)
			ret = http_check(&response, err);
	} while (patience_retry(patience, &ret, err));
	return ret < 0 ? error_context(err, ret, "tag '%s'", tag) : 0;
}

static int oci_commit(struct remote *remote, const struct inventory *inventory, const char *tag,
		      struct patience *patience, struct layerfs_error *err)
{
	CLEANUP(freep) char *text = artifact_encode(inventory);
	int ret;

	if (!text)
		return error_no_memory(err);
	if (strlen(text) > MAX_ARTIFACT_BYTES)
		return error_set(err, -E2BIG,
				 "the snapshot has too many layers for a registry; flatten it");
	ret = put_artifact(oci_of(remote), text, id_tag(&inventory->snapshot).text, patience, err);
	return ret < 0 || !*tag ? ret : put_artifact(oci_of(remote), text, tag, patience, err);
}

const struct remote_ops oci_ops = {
	.size = sizeof(struct oci),
	.open = oci_open,
	.close = oci_close,
	.resolve = oci_resolve,
	.search = oci_search,
	.forget = oci_forget,
	.ping = oci_ping,
	.get = web_get,
	.read = web_read,
	.request = oci_request,
	.begin_push = oci_begin_push,
	.put = oci_put,
	.borrow = oci_borrow,
	.commit = oci_commit,
};
