#include "layers/remote/backends/s3_listing.h"

#include <time.h>

#include "layers/remote/http/http_text.h"
#include "support/text.h"

#define MAX_KEY_BYTES 1024
#define US_PER_S ((uint64_t)1000000)

static const char *find(const char *from, const char *end, const char *word)
{
	return from < end ? memmem(from, (size_t)(end - from), word, strlen(word)) : NULL;
}

/* Rounded up, since servers drop the fraction. What cannot be read is never old. */
static uint64_t parse_time(const char *text, size_t len)
{
	struct tm tm = { 0 };
	char value[64];

	if (!xml_element(text, len, "LastModified", value, sizeof(value)) ||
	    !strptime(value, "%Y-%m-%dT%H:%M:%S", &tm) || timegm(&tm) < 0)
		return UNKNOWN_TIME;
	return ((uint64_t)timegm(&tm) + 1) * US_PER_S;
}

static int parse_entry(const char *text, size_t len, const char *prefix, enum store_area area,
		       entry_list *entries, struct layerfs_error *err)
{
	const struct remote_object folder = remote_object(area, "");
	struct remote_entry entry = { .area = area, .written_us = parse_time(text, len) };
	char key[MAX_KEY_BYTES + 1], size[24];
	const char *name = key + strlen(prefix);

	if (!xml_element(text, len, "Key", key, sizeof(key)) ||
	    !xml_element(text, len, "Size", size, sizeof(size)) ||
	    !decimal_parse(size, strlen(size), &entry.size))
		return error_set(err, -EBADMSG, "the list of keys has a malformed entry");
	if (!string_starts(key, prefix) || !string_starts(name, folder.path))
		return error_set(err, -EBADMSG, "the list has a key that was not asked for");
	name += strlen(folder.path);
	if (strchr(name, '/') || strlen(name) >= sizeof(entry.name))
		return 0;
	memcpy(entry.name, name, strlen(name));
	return array_push(entries, entry) < 0 ? error_no_memory(err) : 0;
}

int s3_listing_parse(const char *text, size_t len, const char *prefix, enum store_area area,
		     entry_list *entries, struct continuation *next, struct layerfs_error *err)
{
	const char *end = len ? find(text, text + len, "</ListBucketResult>") : NULL;
	char truncated[8];

	if (!end || !xml_element(text, len, "IsTruncated", truncated, sizeof(truncated)))
		return error_set(err, -EBADMSG, "the answer is no whole list of keys");
	next->token[0] = '\0';
	if (strcmp(truncated, "false") != 0 &&
	    (!xml_element(text, len, "NextContinuationToken", next->token, sizeof(next->token)) ||
	     !next->token[0]))
		return error_set(err, -EBADMSG, "the list of keys does not say where it goes on");
	for (const char *at = text; (at = find(at, end, "<Contents>"));) {
		const char *close = find(at, end, "</Contents>") ?: end;
		int ret = parse_entry(at, (size_t)(close - at), prefix, area, entries, err);

		if (ret < 0)
			return ret;
		at = close;
	}
	return 0;
}
