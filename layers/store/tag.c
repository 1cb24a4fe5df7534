#include "layers/store/tag.h"

#include <ctype.h>
#include <strings.h>

#include "support/guess.h"

#define HEX_DIGITS "0123456789abcdefABCDEF"
#define TAG_CHARACTERS HEX_DIGITS "ghijklmnopqrstuvwxyzGHIJKLMNOPQRSTUVWXYZ._-"
#define BLANKS " \t\r\n"
#define TAG_FILE_BYTES (sizeof(ID_PREFIX) - 1 + ID_HEX_DIGITS + 1)

int layerfs_tag_check(const char *name, struct layerfs_error *err)
{
	size_t len = strlen(name);

	if (len == 0)
		return error_set(err, -EINVAL, "a tag cannot be empty");
	if (len > MAX_TAG_BYTES)
		return error_set(err, -EINVAL,
				 "tag '%.32s...' is longer than the limit of %zu bytes", name,
				 MAX_TAG_BYTES);
	if (strspn(name, TAG_CHARACTERS) != len)
		return error_set(err, -EINVAL,
				 "tag '%s' may hold only letters, digits, '.', '_' and '-'", name);
	if (name[0] == '.' || name[0] == '-')
		return error_set(err, -EINVAL, "tag '%s' cannot start with '%c'", name, name[0]);
	if (len == ID_HEX_DIGITS && strspn(name, HEX_DIGITS) == len)
		return error_set(err, -EINVAL, "tag '%s' cannot be 64 hex digits, like an ID",
				 name);
	return 0;
}

int tag_parse(const char *text, size_t len, struct layerfs_id *id, struct layerfs_error *err)
{
	if (len != TAG_FILE_BYTES || memcmp(text, ID_PREFIX, strlen(ID_PREFIX)) != 0 ||
	    !hex_decode(id->bytes, text + strlen(ID_PREFIX), sizeof(id->bytes)) ||
	    text[len - 1] != '\n')
		return error_set(err, -EBADMSG, "it is damaged: its file does not hold an ID");
	return 0;
}

int tag_read(const struct layerfs_store *store, const char *name, struct layerfs_id *id,
	     struct layerfs_error *err)
{
	CLEANUP(freep) char *text = NULL;
	size_t len = 0;
	int ret = -ENOENT;

	if (layerfs_tag_check(name, NULL) == 0)
		ret = store_read(store, AREA_TAGS, name, TAG_FILE_BYTES, &text, &len, err);
	if (ret == -ENOENT)
		return error_set(err, -ENOENT, "no tag '%s' in store %s", name, store->path);
	if (ret == 0 || ret == -EFBIG)
		ret = tag_parse(text, len, id, err);
	return ret < 0 ? error_context(err, ret, "tag '%s'", name) : 0;
}

struct listing {
	const struct layerfs_store *store;
	tag_list *tags;
};

static int add_tag(void *context, const char *name, struct layerfs_error *err)
{
	struct listing *listing = context;
	struct tag tag = { 0 };
	int ret = tag_read(listing->store, name, &tag.id, err);

	if (ret == -ENOENT)
		return 0;
	if (ret == -EBADMSG || ret == -EIO)
		tag = (struct tag){ .damaged = true };
	else if (ret < 0)
		return ret;
	tag.name = array_reserve(listing->tags, 1) < 0 ? NULL : strdup(name);
	if (!tag.name)
		return error_no_memory(err);
	listing->tags->items[listing->tags->count++] = tag;
	return 0;
}

static int compare_names(const void *a, const void *b)
{
	return strcmp(((const struct tag *)a)->name, ((const struct tag *)b)->name);
}

int tag_list_read(const struct layerfs_store *store, tag_list *tags, struct layerfs_error *err)
{
	struct listing listing = { store, tags };
	int ret = store_each(store, AREA_TAGS, add_tag, &listing, err);
	size_t kept = 0;

	if (ret < 0) {
		tag_list_free(tags);
		return ret;
	}
	if (tags->count > 0)
		qsort(tags->items, tags->count, sizeof(*tags->items), compare_names);
	/* A tag that moves during the listing can show twice. */
	for (size_t i = 0; i < tags->count; i++) {
		if (kept > 0 && compare_names(&tags->items[kept - 1], &tags->items[i]) == 0)
			free(tags->items[i].name);
		else
			tags->items[kept++] = tags->items[i];
	}
	tags->count = kept;
	return 0;
}

void tag_list_free(tag_list *tags)
{
	for (size_t i = 0; i < tags->count; i++)
		free(tags->items[i].name);
	free(tags->items);
	*tags = (tag_list){ 0 };
}

/* -ENOENT, with a guess at the tag that was meant. */
static int not_found(const struct layerfs_store *store, const char *kind, const char *name,
		     struct layerfs_error *err)
{
	CLEANUP(tag_list_free) tag_list tags = { 0 };
	struct guess guess = { .typed = name };

	if (err)
		tag_list_read(store, &tags, NULL);
	for (size_t i = 0; i < tags.count; i++)
		guess_consider(&guess, tags.items[i].name);
	if (guess.best)
		return error_set(err, -ENOENT, "no %s '%s' in store %s; did you mean '%s'?", kind,
				 name, store->path, guess.best);
	return error_set(err, -ENOENT, "no %s '%s' in store %s; 'layerfs ls' lists what there is",
			 kind, name, store->path);
}

int layerfs_tag_get(struct layerfs_store *store, const char *tag, struct layerfs_id *id,
		    struct layerfs_error *err)
{
	int ret = layerfs_tag_check(tag, err) ?: tag_read(store, tag, id, err);

	return ret == -ENOENT ? not_found(store, "tag", tag, err) : ret;
}

static int resolve_prefix(const struct layerfs_store *store, const char *prefix,
			  struct layerfs_id *id, struct layerfs_error *err)
{
	CLEANUP(array_freep) id_list ids = { 0 };
	size_t matches = 0;
	int ret;

	if (id_from_hex(id, prefix))
		return store_has(store, AREA_SNAPSHOTS, id) ? 0 : -ENOENT;
	ret = store_list(store, AREA_SNAPSHOTS, &ids, err);
	if (ret < 0)
		return ret;
	for (size_t i = 0; i < ids.count; i++) {
		if (strncmp(id_hex(&ids.items[i]).text, prefix, strlen(prefix)) == 0) {
			*id = ids.items[i];
			matches++;
		}
	}
	if (matches > 1)
		return error_set(err, -ENOTUNIQ,
				 "'%s' is ambiguous: %zu snapshots' IDs begin so; give more digits",
				 prefix, matches);
	return matches ? 0 : -ENOENT;
}

char *name_trim(const char *name)
{
	size_t len = strlen(name += strspn(name, BLANKS));

	while (len > 0 && strchr(BLANKS "/", name[len - 1]))
		len--;
	return strndup(name, len);
}

int name_resolve(const struct layerfs_store *store, const char *name, struct layerfs_id *id,
		 struct layerfs_error *err)
{
	CLEANUP(freep) char *trimmed = name_trim(name);
	char *digits = trimmed;
	int ret;

	if (!trimmed)
		return error_no_memory(err);
	ret = tag_read(store, trimmed, id, err);
	if (ret != -ENOENT)
		return ret;

	if (strncasecmp(digits, ID_PREFIX, strlen(ID_PREFIX)) == 0)
		digits += strlen(ID_PREFIX);
	if (*digits && digits[strspn(digits, HEX_DIGITS)] == '\0') {
		for (char *digit = digits; *digit; digit++)
			*digit = (char)tolower(*digit);
		ret = resolve_prefix(store, digits, id, err);
	}
	return ret == -ENOENT ? not_found(store, "snapshot", name, err) : ret;
}

int names_resolve(const struct layerfs_store *store, const char *const *names, id_list *ids,
		  struct layerfs_error *err)
{
	int ret = 0;

	for (; ret == 0 && names && *names; names++)
		ret = array_reserve(ids, 1) < 0
			      ? error_no_memory(err)
			      : name_resolve(store, *names, &ids->items[ids->count++], err);
	if (ret == 0)
		id_list_sort(ids);
	return ret;
}
