#include "layers/store/envelope.h"

#include "support/bytes.h"
#include "verify/cipher.h"
#include "verify/sha256.h"

#define MAGIC "lfscrypt"
#define VERSION 1
#define NAME_BYTES sizeof(struct layerfs_id)

enum {
	AT_VERSION = 8,
	AT_COUNT = 12,
	AT_ALIAS = 16,
	AT_NAMES = 48,
	CHECK_BYTES = 32,
	TRAILER_BYTES = CHECK_BYTES + SHA256_BYTES,
};

bool is_envelope(const void *bytes, size_t len)
{
	return len >= strlen(MAGIC) && memcmp(bytes, MAGIC, strlen(MAGIC)) == 0;
}

/* A layer's two names take less than its line in the manifest. */
size_t envelope_limit(void)
{
	return AT_NAMES + MAX_MANIFEST_BYTES + TRAILER_BYTES + sealed_size(MAX_MANIFEST_BYTES);
}

/* Else the remote could add a guess at a layer's ID, and see whether that is asked for. */
static int key_check(const struct seal *seal, const uint8_t *bytes, size_t len, uint8_t *check,
		     struct layerfs_error *err)
{
	uint8_t hash[SHA256_BYTES];

	sha256(bytes, len, hash);
	return secret_derive(&seal->key, "envelope", hash, sizeof(hash), check, err);
}

int envelope_encode(const struct seal *seal, const id_list *names, uint8_t **out, size_t *len,
		    struct layerfs_error *err)
{
	const size_t end = AT_NAMES + names->count * NAME_BYTES;
	CLEANUP(freep) uint8_t *bytes = malloc(end + TRAILER_BYTES);
	int ret;

	if (!bytes)
		return error_no_memory(err);
	memcpy(bytes, MAGIC, AT_VERSION);
	store_le(bytes + AT_VERSION, 4, VERSION);
	store_le(bytes + AT_COUNT, 4, names->count);
	memcpy(bytes + AT_ALIAS, &seal->alias, NAME_BYTES);
	for (size_t i = 0; i < names->count; i++)
		memcpy(bytes + AT_NAMES + i * NAME_BYTES, &names->items[i], NAME_BYTES);
	ret = key_check(seal, bytes, end, bytes + end, err);
	if (ret < 0)
		/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
		return ret;
	sha256(bytes, end + CHECK_BYTES, bytes + end + CHECK_BYTES);
	*out = TAKE_PTR(bytes);
	*len = end + TRAILER_BYTES;
	return 0;
}

/* Returns where the names end. */
static ssize_t check_clear_part(const uint8_t *bytes, size_t len, const struct layerfs_id *alias,
				struct layerfs_error *err)
{
	uint8_t sum[SHA256_BYTES];
	uint64_t end;

	if (!is_envelope(bytes, len) || len < AT_NAMES)
		return error_set(err, -EBADMSG, "its envelope is damaged");
	end = AT_NAMES + load_le(bytes + AT_COUNT, 4) * NAME_BYTES;
	if (end + TRAILER_BYTES > len)
		return error_set(err, -EBADMSG, "its envelope is cut short");
	sha256(bytes, end + CHECK_BYTES, sum);
	if (memcmp(sum, bytes + end + CHECK_BYTES, sizeof(sum)) != 0)
		return error_set(err, -EBADMSG, "its envelope is damaged");
	if (load_le(bytes + AT_VERSION, 4) != VERSION)
		return error_set(err, -EPROTONOSUPPORT, "its encryption needs a newer layerfs");
	if (memcmp(bytes + AT_ALIAS, alias, NAME_BYTES) != 0)
		return error_set(err, -EBADMSG, "its envelope is that of another snapshot");
	return (ssize_t)end;
}

ssize_t envelope_parse(const void *buf, size_t len, const struct seal *seal, id_list *names,
		       struct layerfs_error *err)
{
	const uint8_t *bytes = buf;
	const ssize_t end = check_clear_part(bytes, len, &seal->alias, err);
	uint8_t check[CHECK_BYTES];

	if (end < 0)
		return end;
	if (seal->is_set) {
		int ret = key_check(seal, bytes, (size_t)end, check, err);

		if (ret < 0)
			return ret;
		if (!secret_equal(check, bytes + end))
			return error_set(err, -ENOKEY,
					 "wrong key: it was encrypted with another secret");
	}
	for (size_t at = AT_NAMES; at < (size_t)end; at += NAME_BYTES) {
		struct layerfs_id name;

		memcpy(&name, bytes + at, NAME_BYTES);
		if (array_push(names, name) < 0)
			return error_no_memory(err);
	}
	id_list_sort(names);
	return end + TRAILER_BYTES;
}

int outline_parse(const char *text, size_t len, const struct layerfs_id *name,
		  struct manifest **out, struct layerfs_error *err)
{
	CLEANUP(manifest_freep) struct manifest *outline = NULL;
	CLEANUP(array_freep) id_list names = { 0 };
	ssize_t ret;

	if (!is_envelope(text, len))
		return manifest_parse(text ?: "", len, name, out, err);
	ret = envelope_parse(text, len, &(struct seal){ .alias = *name }, &names, err);
	if (ret < 0)
		return error_context(err, (int)ret, "snapshot %s", id_hex(name).text);
	outline = malloc(sizeof(*outline));
	if (!outline)
		return error_no_memory(err);
	*outline = (struct manifest){ *name,
				      .text_len = len,
				      .entries = malloc(sizeof(*outline->entries)),
				      .layer_count = names.count,
				      .layers = TAKE_PTR(names.items),
				      .is_outline = true };
	if (outline->entries)
		outline->entries[outline->entry_count++] =
			(struct manifest_entry){ strdup("encrypted"), .layers = outline->layers,
						 .layer_count = outline->layer_count };
	if (!outline->entries || !outline->entries->path)
		/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
		return error_no_memory(err);
	*out = TAKE_PTR(outline);
	return 0;
}

int outline_load(const struct layerfs_store *store, const struct layerfs_id *name,
		 struct manifest **manifest, struct layerfs_error *err)
{
	CLEANUP(freep) char *text = NULL;
	int ret = manifest_load(store, name, manifest, err);
	size_t len;

	if (ret == -EBADMSG &&
	    store_read(store, AREA_SNAPSHOTS, id_hex(name).text, envelope_limit(), &text, &len,
		       NULL) == 0 &&
	    is_envelope(text, len))
		return outline_parse(text, len, name, manifest, err);
	return ret;
}

int manifest_load_plain(const struct layerfs_store *store, const struct layerfs_id *id,
			struct manifest **manifest, struct layerfs_error *err)
{
	int ret = outline_load(store, id, manifest, err);

	if (ret < 0 || !(*manifest)->is_outline)
		return ret;
	manifest_free(TAKE_PTR(*manifest));
	return error_set(err, -ENOKEY,
			 "snapshot %s is encrypted; take its directory as a remote, as in "
			 "'layerfs verify ./DIR:TAG --secret FILE'",
			 id_hex(id).text);
}
