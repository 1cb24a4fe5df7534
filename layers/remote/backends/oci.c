/* The back end for an OCI registry: a snapshot is an artifact, and each of its files a blob. */
#include "layers/remote/backends/oci.h"

#include <jansson.h>

#include "layers/remote/backends/oci_index.h"
#include "layers/remote/http/url.h"

#define FOUND 1
#define MAX_SEARCHED_TAGS 100
#define MAX_TAG_PAGES 1000
#define MAX_LINK_BYTES 4096
#define MAX_TAG_LIST_BYTES (4 * MIB)

static int oci_open(struct remote *remote, struct layerfs_error *err)
{
	struct oci *oci = oci_of(remote);
	const char *host;

	pthread_mutex_init(&oci->lock, NULL);
	oci->name = location_split(remote->location);
	host = strcmp(oci->name.host, "docker.io") == 0 ? "registry-1.docker.io" : oci->name.host;
	oci->tls_root = string_format("https://%s/v2/", host);
	oci->plain_root = string_format("http://%s/v2/", host);
	oci->credentials = credential_cache_new(remote, oci_log_in);
	if (!oci->tls_root || !oci->plain_root || !oci->credentials)
		return error_no_memory(err);
	oci->scheme_known = remote->plain_http || !url_is_loopback(oci->tls_root);
	return http_client_new(NULL, &remote->http, err);
}

static void oci_close(struct remote *remote)
{
	struct oci *oci = oci_of(remote);

	for (size_t i = 0; i < OCI_LINKS; i++)
		free(oci->links[i].url);
	credential_cache_free(oci->credentials);
	free(oci->tls_root);
	free(oci->plain_root);
}

int oci_get_manifest(struct remote *remote, const char *reference, struct http_response *response,
		     struct backoff *backoff, struct layerfs_error *err)
{
	CLEANUP(freep) char *path = string_format("manifests/%s", reference);
	/* The last type is accepted so that an image is told from a missing tag. */
	const struct http_request request = {
		.url = path,
		.headers = { "Accept: " OCI_MANIFEST_TYPE ", " OCI_INDEX_TYPE ", " DOCKER_INDEX_TYPE
			     ", application/vnd.docker.distribution.manifest.v2+json" },
		.limit = MAX_ARTIFACT_BYTES,
	};
	int ret = oci_send(oci_of(remote), &request, response, backoff, err)
			  ?: http_check(response, err);

	if (ret == -ENOENT)
		return error_context(err, ret, "there is no %s '%s'",
				     is_digest_reference(reference) ? "manifest" : "tag",
				     reference);
	return ret;
}

static int read_artifact(struct oci *oci, const char *reference, const struct layerfs_id *pin,
			 struct inventory *inventory, struct backoff *backoff,
			 struct layerfs_error *err)
{
	const struct artifact_query query = { &oci->remote, oci_get_manifest, reference,
					      .pin = pin };

	return artifact_find(&query, inventory, backoff, err);
}

/* Reads the page at *@url, and replaces that with the address of the next, or with NULL. */
static int read_tag_page(struct oci *oci, bool strict, char **url, json_t **page,
			 struct backoff *backoff, struct layerfs_error *err)
{
	CLEANUP(http_response_free) struct http_response response = { 0 };
	CLEANUP(freep) char *own = TAKE_PTR(*url);
	const struct http_request request = { .url = own, .limit = MAX_TAG_LIST_BYTES };
	int ret = oci_send(oci, &request, &response, backoff, err);
	const char *links = response.fields[HTTP_LINK] ?: "";
	char next[MAX_LINK_BYTES];

	if (ret == 0 && (strict || http_check(&response, err) == REMOTE_AWAY))
		ret = http_check(&response, err);
	if (ret < 0)
		return ret;
	*page = json_loadb(response.body.items ?: "", response.body.count, 0, NULL);
	if (strict && !json_object_get(*page, "tags") && !json_object_get(*page, "name"))
		return error_set(err, -EPROTO, "the answer is no list of tags");
	if (!next_link_parse(links, strlen(links), next, sizeof(next)))
		return 0;
	*url = url_resolve(response.url, next);
	/* Only the path counts: behind a proxy, a registry may not know its own address. */
	if (*url && !url_same_origin(*url, oci_root(oci))) {
		CLEANUP(freep) char *elsewhere = *url;

		*url = url_resolve(oci_root(oci), strchr(strstr(elsewhere, "://") + 3, '/') ?: "/");
	}
	if (*url && !url_same_origin(*url, oci_root(oci)))
		free(TAKE_PTR(*url));
	return strict && !*url ? error_set(err, -EPROTO, "the next page has no valid address") : 0;
}

int oci_each_tag(struct oci *oci, bool strict,
		 int (*visit)(void *context, const char *tag, struct layerfs_error *err),
		 void *context, struct backoff *backoff, struct layerfs_error *err)
{
	CLEANUP(freep) char *url = strdup("tags/list");
	int ret = url ? 0 : error_no_memory(err);

	for (size_t pages = 0; ret == 0 && url && pages < MAX_TAG_PAGES; pages++) {
		json_auto_t *page = NULL;
		const json_t *tags;

		ret = read_tag_page(oci, strict, &url, &page, backoff, err);
		tags = json_object_get(page, "tags");
		for (size_t i = 0; ret == 0 && i < json_array_size(tags); i++)
			ret = visit(context, json_string_value(json_array_get(tags, i)) ?: "", err);
	}
	return ret == 0 && strict && url ? error_set(err, -E2BIG, "the list does not end") : ret;
}

struct search {
	struct oci *oci;
	struct snapshot_visitor visitor;
	struct inventory *inventory; /* of the snapshot that was visited last */
	struct backoff *backoff;
	const struct layerfs_id *pin; /* if set, the tag of its ID has been tried */
	size_t tags_tried;
};

static int try_tag(const struct search *search, const char *tag, struct layerfs_error *err)
{
	int ret = read_artifact(search->oci, tag, search->pin, search->inventory, search->backoff,
				err);

	if (ret < 0)
		return ret == REMOTE_AWAY || backoff_gave_up(ret) ? ret : -ENOENT;
	return search->visitor.visit(search->visitor.context, search->inventory, err);
}

static int try_listed_tag(void *context, const char *tag, struct layerfs_error *err)
{
	struct search *search = context;
	struct remote_name name = { .kind = REMOTE_OCI };
	int ret;

	/* The tag of an ID with a dot after it is a signature's. */
	if ((string_starts(tag, ID_TAG_PREFIX) && (search->pin || strchr(tag, '.'))) ||
	    remote_name_set_tag(&name, tag, NULL) < 0)
		return 0;
	if (search->tags_tried++ == MAX_SEARCHED_TAGS)
		return -ENOENT;
	ret = try_tag(search, tag, err);
	return ret == -ENOENT ? 0 : ret ?: FOUND;
}

static int search_tags(struct search *search, struct layerfs_error *err)
{
	int ret = oci_each_tag(search->oci, false, try_listed_tag, search, search->backoff, err);

	if (ret == 0 || ret == -ENOENT)
		return error_set(err, -ENOENT, "there is no such snapshot");
	return MIN(ret, 0);
}

static int oci_search(struct remote *remote, const id_list *likely, struct snapshot_visitor visitor,
		      struct backoff *backoff, struct layerfs_error *err)
{
	CLEANUP(inventory_free) struct inventory inventory = { 0 };
	struct search search = { oci_of(remote), visitor, &inventory, .backoff = backoff };
	int ret = -ENOENT;

	for (size_t i = 0; ret == -ENOENT && i < likely->count; i++)
		ret = try_tag(&search, tag_of_id(&likely->items[i]).text, err);
	return ret == -ENOENT && !visitor.likely_only ? search_tags(&search, err) : ret;
}

static int has_id(void *id, const struct inventory *inventory, struct layerfs_error *err)
{
	(void)err;
	return id_equal(&inventory->snapshot, id) ? 0 : -ENOENT;
}

static int oci_resolve(struct remote *remote, const char *tag, const struct layerfs_id *pin,
		       struct inventory *inventory, struct backoff *backoff,
		       struct layerfs_error *err)
{
	struct oci *oci = oci_of(remote);
	struct search search = {
		oci, { has_id, .context = (void *)pin }, inventory, backoff, .pin = pin
	};
	int ret =
		read_artifact(oci, *tag ? tag : tag_of_id(pin).text, pin, inventory, backoff, err);

	/* Another tool may have copied the artifact under its own tag alone. */
	if (ret == -ENOENT && !*tag && !oci->pushing)
		return search_tags(&search, err);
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
		       struct backoff *backoff, struct layerfs_error *err)
{
	struct oci *oci = oci_of(remote);
	CLEANUP(freep) char *link = find_link(oci, &object->digest);
	CLEANUP(freep) char *path = string_format("blobs/%s", object->digest.text);
	struct http_request addressed = *request;
	int ret;

	if (link) {
		addressed.url = link;
		ret = oci_send(oci, &addressed, response, backoff, err);
		if (ret < 0 || response->status >= 300)
			set_link(oci, &object->digest, NULL);
		if (ret < 0 || response->status < 300)
			return ret;
	}
	addressed.url = path;
	ret = oci_send(oci, &addressed, response, backoff, err);
	if (ret == 0 && response->redirected && response->status == 206)
		set_link(oci, &object->digest, response->url);
	return ret;
}

static int oci_begin_push(struct remote *remote, const struct manifest *manifest,
			  const struct backoff *policy, struct layerfs_error *err)
{
	struct remote_object config = { .path = "config" };
	const struct upload upload = { &config, .body = { ARTIFACT_CONFIG,
							  .size = strlen(ARTIFACT_CONFIG) } };
	int ret;

	(void)manifest;
	oci_of(remote)->pushing = true;
	ret = oci_choose_part_size(oci_of(remote), err)
		      ?: oci_put_blob(remote, &upload, policy, err);
	return MIN(ret, 0);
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
	.read = parts_read,
	.read_blob = web_read,
	.check_parts = parts_check,
	.request = oci_request,
	.list = oci_list,
	.remove = oci_remove,
	.begin_push = oci_begin_push,
	.put = oci_put,
	.mount_blob = oci_mount,
	.commit = oci_commit,
	.put_signature = oci_put_signature,
	.get_signature = oci_get_signature,
	.list_signatures = oci_list_signatures,
};
