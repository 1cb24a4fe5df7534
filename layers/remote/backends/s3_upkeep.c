/* Lists and deletes the keys of a bucket. */
#include "layers/remote/backends/s3.h"
#include "layers/remote/backends/s3_listing.h"
#include "layers/remote/http/url.h"

#define MAX_PAGE_BYTES (8 * MIB)
#define MAX_PAGES 100000

/* Replaces *@next. @start is how the names that are wanted begin. */
static int list_page(struct remote *remote, enum store_area area, const char *start,
		     entry_list *entries, struct continuation *next, struct backoff *backoff,
		     struct layerfs_error *err)
{
	const char *path = location_split(remote->location).path;
	CLEANUP(http_response_free) struct http_response response = { 0 };
	CLEANUP(freep) char *root = string_format("%s%s", path, *path ? "/" : "");
	CLEANUP(freep) char *escaped_root = url_escape(root ?: "", "");
	CLEANUP(freep) char *token = url_escape(next->token, "");
	CLEANUP(freep)
	char *query = string_format("?%s%s%slist-type=2&prefix=%s%s%%2F%s",
				    *next->token ? "continuation-token=" : "", token ?: "",
				    *next->token ? "&" : "", escaped_root ?: "",
				    store_area_name(area), start);
	const struct http_request request = { .limit = MAX_PAGE_BYTES };
	const struct continuation asked = *next;
	int ret;

	if (!root || !escaped_root || !token || !query)
		return error_no_memory(err);
	ret = s3_send(remote, NULL, query, &request, &response, backoff, err)
		      ?: http_check(&response, err);
	if (ret == 0)
		ret = s3_listing_parse(response.body.items, response.body.count, root, area,
				       entries, next, err);
	if (ret == 0 && *next->token && strcmp(next->token, asked.token) == 0)
		return error_set(err, -EPROTO, "the list of keys repeats a page");
	return ret;
}

int s3_list(struct remote *remote, enum store_area area, const char *start, entry_list *entries,
	    const struct backoff *policy, struct layerfs_error *err)
{
	struct continuation next = { 0 };

	for (size_t pages = 0; pages < MAX_PAGES; pages++) {
		int ret = RETRY(try, policy, err,
				list_page(remote, area, start, entries, &next, try, err));

		if (ret < 0 || !*next.token)
			return ret == -EBADMSG ? -EPROTO : ret;
	}
	return error_set(err, -E2BIG, "the list of keys does not end");
}

int s3_remove(struct remote *remote, const struct remote_object *object, struct backoff *backoff,
	      struct layerfs_error *err)
{
	CLEANUP(http_response_free) struct http_response response = { 0 };
	int ret = s3_send(remote, object, "", &(struct http_request){ .method = "DELETE" },
			  &response, backoff, err)
			  ?: http_check(&response, err);

	if (ret == 0 && http_is_web_page(&response) && response.status != 204)
		return error_set(err, REMOTE_AWAY, "the server answered with a web page");
	return ret == -ENOENT ? 0 : ret;
}
