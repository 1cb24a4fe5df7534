/* Finds the signatures that lie beside a snapshot's record in a bucket. */
#include "layers/remote/backends/s3.h"
#include "layers/remote/http/url.h"

#define MAX_LISTING_BYTES (4 * MIB)
#define KEY_END "</Key>"

/* One page has 1,000 keys, more than a snapshot has signatures. */
int s3_list_signatures(struct remote *remote, const struct layerfs_id *id, key_name_list *keys,
		       struct backoff *backoff, struct layerfs_error *err)
{
	const struct location_parts parts = location_split(remote->location);
	CLEANUP(http_response_free) struct http_response response = { 0 };
	CLEANUP(freep) char *prefix = url_escape(parts.path, "");
	CLEANUP(freep)
	char *query = string_format("?list-type=2&prefix=%s%s%s%%2F%s.", prefix ?: "",
				    *parts.path ? "%2F" : "", store_area_name(AREA_SIGNATURES),
				    id_hex(id).text);
	const struct http_request request = { .limit = MAX_LISTING_BYTES };
	const size_t digits = sizeof(struct key_name) - 1;
	const byte_list *text = &response.body;
	int ret;

	if (!prefix || !query)
		return error_no_memory(err);
	ret = s3_send(remote, NULL, query, &request, &response, backoff, err)
		      ?: http_check(&response, err);
	for (size_t at = digits; ret == 0 && at + strlen(KEY_END) <= text->count; at++) {
		struct key_name key;

		if (memcmp(text->items + at, KEY_END, strlen(KEY_END)) == 0 &&
		    key_name_parse(text->items + at - digits, digits, &key) &&
		    array_push(keys, key) < 0)
			ret = error_no_memory(err);
	}
	return ret;
}
