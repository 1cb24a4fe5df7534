#include "layers/remote/backends/sealed.h"

#include <layerfs/verify.h>

#include "layers/records/signature.h"
#include "layers/remote/backends/sealed_body.h"
#include "layers/remote/backends/store_layout.h"
#include "layers/store/envelope.h"

struct sealed {
	struct remote remote;
	struct remote_ops ops; /* without those that the plain remote lacks */
	struct remote *plain;
	struct secret secret;

	pthread_mutex_t lock; /* for all below */
	id_list public;
	bool is_public_fixed;
	struct manifest *resolved; /* the last, which is asked for next */
};

static struct sealed *sealed_of(struct remote *remote)
{
	return CONTAINER_OF(remote, struct sealed, remote);
}

static void sealed_close(struct remote *remote)
{
	struct sealed *sealed = sealed_of(remote);

	remote->http = NULL; /* borrowed */
	secret_wipe(&sealed->secret);
	free(sealed->public.items);
	manifest_free(sealed->resolved);
}

struct remote *remote_plain(struct remote *remote)
{
	return remote->ops->close == sealed_close ? sealed_of(remote)->plain : remote;
}

static bool is_public(struct sealed *sealed, const struct layerfs_id *layer)
{
	LOCK_SCOPE(&sealed->lock);

	return id_list_find(&sealed->public, layer);
}

int sealed_remote_set_public(struct remote *remote, const id_list *layers,
			     struct layerfs_error *err)
{
	struct sealed *sealed = sealed_of(remote);
	LOCK_SCOPE(&sealed->lock);

	sealed->is_public_fixed = true;
	sealed->public.count = 0;
	for (size_t i = 0; i < layers->count; i++)
		if (array_push(&sealed->public, layers->items[i]) < 0)
			return error_no_memory(err);
	return 0;
}

int remote_seal_of(struct remote *remote, const struct layerfs_id *id, struct seal *seal,
		   struct layerfs_error *err)
{
	*seal = (struct seal){ .alias = *id };
	if (!remote_is_sealed(remote) || is_public(sealed_of(remote), id))
		return 0;
	return seal_of_id(&sealed_of(remote)->secret, id, seal, err);
}

static bool is_in(const struct remote_object *object, enum store_area area)
{
	const char *name = store_area_name(area);

	return string_starts(object->path, name) && object->path[strlen(name)] == '/';
}

static bool find_owner(const struct remote_object *object, struct layerfs_id *owner)
{
	const char *slash = strchr(object->path, '/');

	return slash && store_name_owner(slash + 1, owner);
}

static void set_owner(struct remote_object *object, const struct layerfs_id *owner)
{
	memcpy(strchr(object->path, '/') + 1, id_hex(owner).text, ID_HEX_DIGITS);
}

/* Even the working set of a public layer is sealed: it has pages of the layers above. */
static int to_stored(struct sealed *sealed, const struct remote_object *object,
		     struct remote_object *stored, struct layerfs_error *err)
{
	struct layerfs_id owner;
	int ret;

	*stored = *object;
	if (!find_owner(object, &owner))
		return error_set(err, -EINVAL, "'%s' cannot be encrypted", object->path);
	if (is_in(object, AREA_LAYERS) && is_public(sealed, &owner))
		return 0;
	ret = seal_of_id(&sealed->secret, &owner, &stored->seal, err);
	if (ret < 0)
		return ret;
	set_owner(stored, &stored->seal.alias);
	if (!is_in(object, AREA_SNAPSHOTS) && object->size != UNKNOWN_SIZE)
		stored->size = sealed_size(object->size);
	return 0;
}

/* Sets the digest of @object, and a size that to_stored() turns back into that of @stored. */
static void describe_as(struct remote_object *object, const struct remote_object *stored)
{
	object->digest = stored->digest;
	object->size = stored->seal.is_set && !is_in(stored, AREA_SNAPSHOTS)
			       ? sealed_capacity(stored->size)
			       : stored->size;
}

/* Fills the empty @names with those that the envelope lists. */
static int open_envelope(const struct remote_object *stored, byte_list *bytes, id_list *names,
			 struct manifest **manifest, struct layerfs_error *err)
{
	CLEANUP(manifest_freep) struct manifest *plain = NULL;
	struct layerfs_id id;
	ssize_t start;
	size_t len;
	int ret;

	if (!is_envelope(bytes->items, bytes->count) &&
	    manifest_parse(bytes->items ?: "", bytes->count, &stored->seal.alias, &plain, NULL) ==
		    0)
		return error_set(err, -ENOKEY,
				 "it is not encrypted, so it takes no key (--secret)");
	start = envelope_parse(bytes->items, bytes->count, &stored->seal, names, err);
	if (start < 0)
		return (int)start;
	len = bytes->count - (size_t)start;
	ret = sealed_file_open(&stored->seal.key, stored->path, bytes->items + start, &len, err);
	if (ret < 0)
		return ret;
	layerfs_id_of_bytes(bytes->items + start, len, &id);
	return manifest_parse(bytes->items + start, len, &id, manifest, err);
}

static int get_manifest(struct sealed *sealed, const struct remote_object *stored, id_list *names,
			struct manifest **manifest, struct backoff *backoff,
			struct layerfs_error *err)
{
	CLEANUP(array_freep) byte_list bytes = { 0 };

	return sealed->plain->ops->get(sealed->plain, stored, envelope_limit(), &bytes, backoff,
				       err)
		       ?: open_envelope(stored, &bytes, names, manifest, err);
}

/* Takes *@manifest. */
static int remember(struct sealed *sealed, struct manifest **manifest, const id_list *names,
		    struct layerfs_error *err)
{
	LOCK_SCOPE(&sealed->lock);

	manifest_free(sealed->resolved);
	sealed->resolved = TAKE_PTR(*manifest);
	if (sealed->is_public_fixed)
		return 0;
	sealed->public.count = 0;
	for (size_t i = 0; i < sealed->resolved->layer_count; i++)
		if (id_list_find(names, &sealed->resolved->layers[i]) &&
		    array_push(&sealed->public, sealed->resolved->layers[i]) < 0)
			return error_no_memory(err);
	id_list_sort(&sealed->public);
	return 0;
}

/* Adds what @stored lists of the layer or snapshot @owner. */
static int list_owned(struct sealed *sealed, const struct inventory *stored,
		      const struct layerfs_id *owner, struct inventory *inventory,
		      struct layerfs_error *err)
{
	struct seal seal;
	int ret = seal_of_id(&sealed->secret, owner, &seal, err);

	for (enum store_area area = 0; ret == 0 && area < AREA_TAGS; area++) {
		const bool is_sealed = area != AREA_LAYERS || !is_public(sealed, owner);
		struct remote_object object = remote_object(area, id_hex(owner).text), listed;

		if (!inventory_find(stored, area, is_sealed ? &seal.alias : owner, &listed))
			continue;
		listed.seal.is_set = is_sealed;
		describe_as(&object, &listed);
		if (array_push(&inventory->objects, object) < 0)
			ret = error_no_memory(err);
	}
	return ret;
}

/* Only the manifest tells which IDs the aliases stand for, so it is fetched now. */
static int reveal(struct sealed *sealed, const struct inventory *stored, bool is_named,
		  struct inventory *inventory, struct backoff *backoff, struct layerfs_error *err)
{
	CLEANUP(manifest_freep) struct manifest *manifest = NULL;
	CLEANUP(array_freep) id_list names = { 0 };
	CLEANUP(array_freep) id_list owners = { 0 };
	struct remote_object envelope;
	int ret;

	inventory_find(stored, AREA_SNAPSHOTS, &stored->snapshot, &envelope);
	ret = seal_of_alias(&sealed->secret, &stored->snapshot, &envelope.seal, err)
		      ?: get_manifest(sealed, &envelope, &names, &manifest, backoff, err);
	if (ret == -EFBIG || (ret == -ENOENT && is_named))
		ret = -EBADMSG;
	if (ret != 0)
		return error_context(err, ret, "the snapshot");

	inventory_free(inventory);
	*inventory = (struct inventory){ manifest->id, .exhaustive = stored->exhaustive };
	ret = manifest_layers(manifest, &owners, err) ?: remember(sealed, &manifest, &names, err);
	if (ret < 0 || !stored->exhaustive)
		return ret;
	ret = list_owned(sealed, stored, &inventory->snapshot, inventory, err);
	for (size_t i = 0; ret == 0 && i < owners.count; i++)
		ret = list_owned(sealed, stored, &owners.items[i], inventory, err);
	inventory_sort(inventory);
	return ret;
}

static int sealed_resolve(struct remote *remote, const char *tag, const struct layerfs_id *pin,
			  struct inventory *inventory, struct backoff *backoff,
			  struct layerfs_error *err)
{
	struct sealed *sealed = sealed_of(remote);
	CLEANUP(inventory_free) struct inventory stored = { 0 };
	struct seal seal = { 0 };
	int ret = pin ? seal_of_id(&sealed->secret, pin, &seal, err) : 0;

	if (ret == 0)
		ret = sealed->plain->ops->resolve(sealed->plain, tag, &seal.alias, &stored, backoff,
						  err);
	if (ret == 0)
		ret = reveal(sealed, &stored, *tag || stored.exhaustive, inventory, backoff, err);
	if (ret == -ENOENT && !*tag)
		return error_set(err, ret, "there is no such snapshot under this secret");
	return ret;
}

static int sealed_resolve_sole(struct remote *remote, struct inventory *inventory,
			       struct backoff *backoff, struct layerfs_error *err)
{
	struct sealed *sealed = sealed_of(remote);
	CLEANUP(inventory_free) struct inventory stored = { 0 };

	return sealed->plain->ops->resolve_sole(sealed->plain, &stored, backoff, err)
		       ?: reveal(sealed, &stored, true, inventory, backoff, err);
}

static void sealed_forget(struct remote *remote)
{
	struct remote *plain = remote_plain(remote);

	plain->ops->forget(plain);
}

static int sealed_ping(struct remote *remote, struct backoff *backoff, struct layerfs_error *err)
{
	struct remote *plain = remote_plain(remote);

	return plain->ops->ping(plain, backoff, err);
}

static int copy_text(const struct manifest *manifest, byte_list *bytes, struct layerfs_error *err)
{
	if (array_reserve(bytes, manifest->text_len) < 0)
		return error_no_memory(err);
	memcpy(bytes->items, manifest->text, manifest->text_len);
	bytes->count = manifest->text_len;
	return 0;
}

/* Returns 1 if @object is the manifest that was resolved last. */
static int get_resolved(struct sealed *sealed, const struct remote_object *object, byte_list *bytes,
			struct layerfs_error *err)
{
	LOCK_SCOPE(&sealed->lock);
	struct layerfs_id id;

	if (!sealed->resolved || !find_owner(object, &id) || !id_equal(&id, &sealed->resolved->id))
		return 0;
	return copy_text(sealed->resolved, bytes, err) ?: 1;
}

static int sealed_get(struct remote *remote, const struct remote_object *object, size_t limit,
		      byte_list *out, struct backoff *backoff, struct layerfs_error *err)
{
	struct sealed *sealed = sealed_of(remote);
	CLEANUP(manifest_freep) struct manifest *manifest = NULL;
	CLEANUP(array_freep) byte_list bytes = { 0 };
	CLEANUP(array_freep) id_list names = { 0 };
	struct remote_object stored;
	int ret = to_stored(sealed, object, &stored, err);

	if (ret == 0 && is_in(object, AREA_SNAPSHOTS)) {
		ret = get_resolved(sealed, object, out, err)
			      ?: get_manifest(sealed, &stored, &names, &manifest, backoff, err)
			      ?: copy_text(manifest, out, err);
		return MIN(ret, 0);
	}
	if (ret == 0)
		ret = sealed->plain->ops->get(sealed->plain, &stored, sealed_size(limit), &bytes,
					      backoff, err);
	if (ret == 0 && stored.seal.is_set)
		ret = sealed_file_open(&stored.seal.key, stored.path, bytes.items, &bytes.count,
				       err);
	if (ret == 0)
		*out = TAKE_VALUE(bytes, (byte_list){ 0 });
	return ret;
}

static int sealed_read(struct remote *remote, const struct remote_object *object,
		       struct range_read *read, struct backoff *backoff, struct layerfs_error *err)
{
	struct remote_object stored;

	return to_stored(sealed_of(remote), object, &stored, err)
		       ?: remote_read(remote_plain(remote), &stored, read, backoff, err);
}

static int sealed_check_parts(struct remote *remote, const struct remote_object *object,
			      struct backoff *backoff, struct layerfs_error *err)
{
	struct remote *plain = remote_plain(remote);
	struct remote_object stored;

	return to_stored(sealed_of(remote), object, &stored, err)
		       ?: plain->ops->check_parts(plain, &stored, backoff, err);
}

/*
 * Fills the empty @names with those of the manifest's layers on the remote, sorted. A public one
 * has its alias there too, since that owns its working set.
 */
static int name_layers(struct remote *remote, const struct manifest *manifest, id_list *names,
		       struct layerfs_error *err)
{
	int ret = manifest_layers(manifest, names, err);

	for (size_t i = 0, count = names->count; ret == 0 && i < count; i++) {
		const struct layerfs_id layer = names->items[i];
		struct seal seal = { 0 };

		ret = seal_of_id(&sealed_of(remote)->secret, &layer, &seal, err);
		if (ret == 0 && is_public(sealed_of(remote), &layer) &&
		    array_push(names, layer) < 0)
			ret = error_no_memory(err);
		names->items[i] = seal.alias;
	}
	id_list_sort(names);
	return ret;
}

static int sealed_begin_push(struct remote *remote, const struct manifest *manifest,
			     const struct backoff *policy, struct layerfs_error *err)
{
	struct remote *plain = remote_plain(remote);
	CLEANUP(array_freep) id_list names = { 0 };
	struct seal seal;
	int ret = remote_seal_of(remote, &manifest->id, &seal, err)
			  ?: name_layers(remote, manifest, &names, err);
	const struct manifest stored = { seal.alias, .layer_count = names.count,
					 .layers = names.items };

	return ret < 0 ? ret : plain->ops->begin_push(plain, &stored, policy, err);
}

static int make_envelope(struct remote *remote, const struct upload *upload,
			 const struct remote_object *stored, const struct sealed_body *body,
			 byte_list *envelope, struct layerfs_error *err)
{
	CLEANUP(manifest_freep) struct manifest *manifest = NULL;
	CLEANUP(array_freep) id_list names = { 0 };
	struct layerfs_id id;
	uint8_t *clear = NULL;
	int ret;

	find_owner(upload->object, &id);
	ret = manifest_parse(upload->body.bytes, upload->body.size, &id, &manifest, err)
		      ?: name_layers(remote, manifest, &names, err)
		      ?: envelope_encode(&stored->seal, &names, &clear, &envelope->count, err);
	if (ret < 0)
		return ret;
	envelope->items = (char *)clear;
	envelope->capacity = envelope->count;
	return sealed_body_append(body, envelope, err);
}

static int sealed_put(struct remote *remote, const struct upload *upload,
		      const struct backoff *policy, struct layerfs_error *err)
{
	struct remote *plain = remote_plain(remote);
	CLEANUP(array_freep) byte_list envelope = { 0 };
	struct remote_object stored;
	struct sealed_body body;
	struct upload sealed = { &stored, .force = upload->force };
	int ret = to_stored(sealed_of(remote), upload->object, &stored, err);

	if (ret == 0 && !stored.seal.is_set)
		return plain->ops->put(plain, upload, policy, err);
	if (ret == 0)
		ret = sealed_body_init(&body, &stored, upload, err);
	if (ret == 0 && is_in(&stored, AREA_SNAPSHOTS))
		ret = make_envelope(remote, upload, &stored, &body, &envelope, err);
	if (ret < 0)
		return ret;
	sealed.body = envelope.items ? (struct http_body){ envelope.items, .size = envelope.count }
				     : body.body;
	sealed.sidecar = upload->sidecar ? &body.sidecar : NULL;
	ret = plain->ops->put(plain, &sealed, policy, err);
	if (ret < 0)
		return ret;
	sealed_body_sent(&body);
	describe_as(upload->object, &stored);
	return ret;
}

static bool sealed_mount_blob(struct remote *remote, const char *from, const struct digest *digest,
			      const struct backoff *policy)
{
	struct remote *plain = remote_plain(remote);

	return plain->ops->mount_blob(plain, from, digest, policy);
}

static int sealed_commit(struct remote *remote, const struct inventory *inventory, const char *tag,
			 const struct backoff *policy, struct layerfs_error *err)
{
	struct remote *plain = remote_plain(remote);
	CLEANUP(inventory_free) struct inventory stored = { 0 };
	struct seal seal;
	int ret = remote_seal_of(remote, &inventory->snapshot, &seal, err);

	stored.snapshot = seal.alias;
	for (size_t i = 0; ret == 0 && i < inventory->objects.count; i++) {
		struct remote_object object;

		if (!inventory->objects.items[i].path[0])
			continue;
		ret = to_stored(sealed_of(remote), &inventory->objects.items[i], &object, err);
		if (ret == 0 && array_push(&stored.objects, object) < 0)
			ret = error_no_memory(err);
	}
	/* The order of the IDs would tell something of them. */
	inventory_sort(&stored);
	return ret < 0 ? ret : plain->ops->commit(plain, &stored, tag, policy, err);
}

/* One signature alone is sealed like the record of all, and is text as that is. */
static int signature_object(struct remote *remote, const struct layerfs_id *id,
			    struct remote_object *stored, struct layerfs_error *err)
{
	const struct remote_object object = remote_object(AREA_SIGNATURES, id_hex(id).text);

	return to_stored(sealed_of(remote), &object, stored, err);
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

static int sealed_put_signature(struct remote *remote, const struct layerfs_id *id,
				const struct key_name *key, const char *record,
				const struct backoff *policy, struct layerfs_error *err)
{
	const struct upload upload = { .body = { record, .size = strlen(record) } };
	struct remote *plain = remote_plain(remote);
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

static int sealed_get_signature(struct remote *remote, const struct layerfs_id *id,
				const struct key_name *key, byte_list *record,
				struct backoff *backoff, struct layerfs_error *err)
{
	struct remote_object stored;
	struct key_name hidden;

	return signature_object(remote, id, &stored, err)
		       ?: hide_key_name(&stored.seal, key, &hidden, err)
		       ?: get_hidden_signature(remote_plain(remote), &stored, &hidden, record,
					       backoff, err);
}

/* Only a signature itself tells whose key its name hides: that is the second word of its line. */
static int sealed_list_signatures(struct remote *remote, const struct layerfs_id *id,
				  key_name_list *keys, struct backoff *backoff,
				  struct layerfs_error *err)
{
	const size_t digits = sizeof(struct key_name) - 1;
	struct remote *plain = remote_plain(remote);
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

static struct remote_ops ops_around(const struct remote_ops *plain)
{
	return (struct remote_ops){
		.close = sealed_close,
		.resolve = sealed_resolve,
		.resolve_sole = plain->resolve_sole ? sealed_resolve_sole : NULL,
		.forget = plain->forget ? sealed_forget : NULL,
		.ping = sealed_ping,
		.get = sealed_get,
		.read = sealed_read,
		.check_parts = plain->check_parts ? sealed_check_parts : NULL,
		.begin_push = plain->put ? sealed_begin_push : NULL,
		.put = plain->put ? sealed_put : NULL,
		.mount_blob = plain->mount_blob ? sealed_mount_blob : NULL,
		.commit = plain->put ? sealed_commit : NULL,
		.put_signature = plain->put ? sealed_put_signature : NULL,
		.get_signature = plain->get_signature ? sealed_get_signature : NULL,
		.list_signatures = plain->list_signatures ? sealed_list_signatures : NULL,
	};
}

int sealed_remote_open(struct remote *plain, const struct secret *secret, struct remote **out,
		       struct layerfs_error *err)
{
	struct sealed *sealed = malloc(sizeof(*sealed));
	char *location = strdup(plain->location);

	if (!sealed || !location) {
		free(sealed);
		free(location);
		return error_no_memory(err);
	}
	*sealed = (struct sealed){
		.remote = { &sealed->ops, plain->kind, location, .http = plain->http },
		.ops = ops_around(plain->ops),
		.plain = plain,
		.secret = *secret,
		.lock = PTHREAD_MUTEX_INITIALIZER,
	};
	*out = &sealed->remote;
	return 0;
}
