/* Single signatures on an encrypted remote, under names that hide their signers. */
#include "layers/records/signature.h"
#include "layers/remote/backends/sealed_body.h"
#include "layers/remote/backends/sealed_ops.h"
#include "layers/remote/backends/store_layout.h"

/* One signature alone is sealed like the record of all, and is text as that is. */
static int signature_object(struct remote *remote, const struct layerfs_id *id,
			    struct remote_object *stored, struct layerfs_error *err)
{
	const struct remote_object object = remote_object(AREA_SIGNATURES, id_hex(id).text);

	return sealed_to_stored(sealed_of(remote), &object, stored, err);
}

static int hide_key_name(const struct seal *seal, const struct key_name *key,
			 struct key_name *hidden, struct layerfs_error *err)
{
	struct public_key alias;
	int ret =
		secret_derive(&seal->key, "signer", key->text, strlen(key->text), alias.bytes, err);

	if (ret == 0)
		*hidden = key_name(&alias);
	return ret;
}

int sealed_put_signature(struct remote *remote, const struct layerfs_id *id,
			 const struct key_name *key, const char *record,
			 const struct backoff *policy, struct layerfs_error *err)
{
	const struct upload upload = { .body = { record, .size = strlen(record) } };
	struct remote *plain = sealed_of(remote)->plain;
	CLEANUP(array_freep) byte_list bytes = { 0 };
	CLEANUP(freep) char *text = NULL;
	struct remote_object stored;
	struct sealed_body body;
	struct key_name hidden;
	int ret = signature_object(remote, id, &stored, err)
			  ?: hide_key_name(&stored.seal, key, &hidden, err)
			  ?: sealed_body_init(&body, &stored, &upload, err)
			  ?: sealed_body_append(&body, &bytes, err);

	if (ret < 0)
		return ret;
	text = malloc(2 * bytes.count + 1);
	if (!text)
		return error_no_memory(err);
	hex_encode(text, (uint8_t *)bytes.items, bytes.count);
	/* A directory cannot merge what it cannot read, so there too each signer needs a name. */
	return (plain->ops->put_signature ?: store_layout_put_signature)(
		plain, &stored.seal.alias, &hidden, text, policy, err);
}

static int get_hidden_signature(struct remote *plain, const struct remote_object *stored,
				const struct key_name *hidden, byte_list *record,
				struct backoff *backoff, struct layerfs_error *err)
{
	CLEANUP(array_freep) byte_list text = { 0 };
	int ret =
		plain->ops->get_signature(plain, &stored->seal.alias, hidden, &text, backoff, err);
	size_t len = text.count / 2;

	if (ret < 0)
		return ret;
	if (array_reserve(record, len + 1) < 0)
		return error_no_memory(err);
	if (!hex_decode((uint8_t *)record->items, text.items, len))
		return error_set(err, -EBADMSG, "its ciphertext is damaged");
	ret = sealed_file_open(&stored->seal.key, stored->path, record->items, &len, err);
	record->count = ret == 0 ? len : 0;
	return ret;
}

int sealed_get_signature(struct remote *remote, const struct layerfs_id *id,
			 const struct key_name *key, byte_list *record, struct backoff *backoff,
			 struct layerfs_error *err)
{
	struct remote_object stored;
	struct key_name hidden;

	return signature_object(remote, id, &stored, err)
		       ?: hide_key_name(&stored.seal, key, &hidden, err)
		       ?: get_hidden_signature(sealed_of(remote)->plain, &stored, &hidden, record,
					       backoff, err);
}

/* Only a signature itself tells whose key its name hides: that is the second word of its line. */
int sealed_list_signatures(struct remote *remote, const struct layerfs_id *id, key_name_list *keys,
			   struct backoff *backoff, struct layerfs_error *err)
{
	const size_t digits = sizeof(struct key_name) - 1;
	struct remote *plain = sealed_of(remote)->plain;
	CLEANUP(array_freep) key_name_list hidden = { 0 };
	struct remote_object stored;
	int ret = signature_object(remote, id, &stored, err)
			  ?: plain->ops->list_signatures(plain, &stored.seal.alias, &hidden,
							 backoff, err);

	for (size_t i = 0; ret == 0 && i < MIN(hidden.count, MAX_SIGNATURES); i++) {
		CLEANUP(array_freep) byte_list line = { 0 };
		int got =
			get_hidden_signature(plain, &stored, &hidden.items[i], &line, backoff, err);
		const char *blank =
			line.count > digits ? memchr(line.items, ' ', line.count - digits) : NULL;
		struct key_name key;

		if (got == REMOTE_AWAY || backoff_gave_up(got))
			return got;
		if (blank && key_name_parse(blank + 1, digits, &key) && array_push(keys, key) < 0)
			ret = error_no_memory(err);
	}
	return ret;
}
