#include "layers/remote/backends/inventory.h"

#include "layers/remote/http/http_text.h"
#include "layers/remote/http/url.h"
#include "verify/sha256.h"

#define LOWER_ALNUM "abcdefghijklmnopqrstuvwxyz0123456789"
#define PARTS_PREFIX "parts+"

int entry_list_add_tag(entry_list *entries, const char *tag, struct layerfs_error *err)
{
	struct remote_entry entry = { AREA_TAGS, .written_us = UNKNOWN_TIME };

	if (snprintf(entry.name, sizeof(entry.name), "%s", tag) >= (int)sizeof(entry.name))
		return 0;
	return array_push(entries, entry) < 0 ? error_no_memory(err) : 0;
}

struct tag_text tag_of_id(const struct layerfs_id *id)
{
	struct tag_text tag;

	snprintf(tag.text, sizeof(tag.text), ID_TAG_PREFIX "%s", id_hex(id).text);
	return tag;
}

struct key_name key_name(const struct public_key *key)
{
	struct key_name name = { 0 };

	hex_encode(name.text, key->bytes, sizeof(key->bytes) / 2);
	return name;
}

bool key_name_parse(const char *text, size_t len, struct key_name *name)
{
	struct public_key key = { 0 };

	if (len != sizeof(name->text) - 1 || !hex_decode(key.bytes, text, len / 2))
		return false;
	*name = key_name(&key);
	return true;
}

struct remote_object remote_object(enum store_area area, const char *name)
{
	struct remote_object object = { 0 };

	snprintf(object.path, sizeof(object.path), "%s/%s", store_area_name(area), name);
	return object;
}

int remote_object_check(const struct remote_object *object, const void *bytes, size_t len,
			struct layerfs_error *err)
{
	if (object->digest.text[0] && object->size != UNKNOWN_SIZE && len != object->size)
		return error_set(err, -EBADMSG, "%s is not as long as its descriptor says",
				 object->path);
	if (digest_is_checkable(&object->digest) &&
	    strcmp(digest_of(bytes, len).text, object->digest.text) != 0)
		return error_set(err, -EBADMSG, "%s does not match its digest", object->path);
	return 0;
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

bool digest_is_of_parts(const struct digest *digest)
{
	return string_starts(digest->text, PARTS_PREFIX);
}

struct digest digest_of_parts(const struct digest *of_list)
{
	struct digest digest = { PARTS_PREFIX };
	size_t len = strlen(of_list->text);

	if (len == 0 || strlen(PARTS_PREFIX) + len >= sizeof(digest.text))
		return (struct digest){ 0 };
	memcpy(digest.text + strlen(PARTS_PREFIX), of_list->text, len);
	return digest;
}

struct digest digest_of_list(const struct digest *of_parts)
{
	struct digest digest = { 0 };

	digest_parse(of_parts->text + strlen(PARTS_PREFIX), &digest);
	return digest;
}
