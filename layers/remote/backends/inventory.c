#include "layers/remote/backends/inventory.h"

#include "layers/remote/http/url.h"
#include "verify/sha256.h"

#define LOWER_ALNUM "abcdefghijklmnopqrstuvwxyz0123456789"

struct tag_text tag_of_id(const struct layerfs_id *id)
{
	struct tag_text tag;

	snprintf(tag.text, sizeof(tag.text), ID_TAG_PREFIX "%s", id_hex(id).text);
	return tag;
}

struct remote_object remote_object(enum store_area area, const char *name)
{
	struct remote_object object = { 0 };

	snprintf(object.path, sizeof(object.path), "%s/%s", store_area_name(area), name);
	return object;
}

static int compare_paths(const void *a, const void *b)
{
	const struct remote_object *left = a, *right = b;

	return strcmp(left->path, right->path);
}

bool inventory_find(const struct inventory *inventory, enum store_area area,
		    const struct layerfs_id *id, struct remote_object *object)
{
	const struct remote_object *listed = NULL;

	*object = remote_object(area, id_hex(id).text);
	if (inventory->objects.count)
		listed = bsearch(object, inventory->objects.items, inventory->objects.count,
				 sizeof(*object), compare_paths);
	if (listed)
		*object = *listed;
	return listed || !inventory->exhaustive;
}

void inventory_sort(struct inventory *inventory)
{
	if (inventory->objects.count)
		qsort(inventory->objects.items, inventory->objects.count,
		      sizeof(struct remote_object), compare_paths);
}

void inventory_free(struct inventory *inventory)
{
	free(inventory->objects.items);
	*inventory = (struct inventory){ 0 };
}

/* "ALGORITHM:ENCODED", as the image specification has it. */
static bool has_digest_grammar(const char *text)
{
	size_t run;

	for (; (run = strspn(text, LOWER_ALNUM)) > 0 && text[run] && strchr("+._-", text[run]);)
		text += run + 1;
	if (run == 0 || text[run] != ':')
		return false;
	text += run + 1;
	return *text && !text[strspn(text, LOWER_ALNUM "ABCDEFGHIJKLMNOPQRSTUVWXYZ=_-")];
}

bool digest_parse(const char *text, struct digest *digest)
{
	struct layerfs_id hash;

	if (strlen(text) >= sizeof(digest->text) || !has_digest_grammar(text) ||
	    (string_starts(text, DIGEST_PREFIX) &&
	     !id_from_hex(&hash, text + strlen(DIGEST_PREFIX))))
		return false;
	snprintf(digest->text, sizeof(digest->text), "%s", text);
	return true;
}

bool digest_is_checkable(const struct digest *digest)
{
	return string_starts(digest->text, DIGEST_PREFIX);
}

struct digest digest_of_hash(const uint8_t hash[SHA256_BYTES])
{
	struct digest digest = { DIGEST_PREFIX };

	hex_encode(digest.text + strlen(DIGEST_PREFIX), hash, SHA256_BYTES);
	return digest;
}

struct digest digest_of(const void *bytes, size_t len)
{
	uint8_t hash[SHA256_BYTES];

	sha256(bytes, len, hash);
	return digest_of_hash(hash);
}
