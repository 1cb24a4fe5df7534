/* Finds snapshots on an encrypted remote, and opens their files. */
#include <layerfs/verify.h>

#include "layers/remote/backends/sealed_ops.h"
#include "layers/store/envelope.h"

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
		const bool is_sealed = area != AREA_LAYERS || !sealed_is_public(sealed, owner);
		struct remote_object object = remote_object(area, id_hex(owner).text), listed;

		if (!inventory_find(stored, area, is_sealed ? &seal.alias : owner, &listed))
			continue;
		listed.seal.is_set = is_sealed;
		sealed_describe_as(&object, &listed);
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

int sealed_resolve(struct remote *remote, const char *tag, const struct layerfs_id *pin,
		   struct inventory *inventory, struct backoff *backoff, struct layerfs_error *err)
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

int sealed_resolve_sole(struct remote *remote, struct inventory *inventory, struct backoff *backoff,
			struct layerfs_error *err)
{
	struct sealed *sealed = sealed_of(remote);
	CLEANUP(inventory_free) struct inventory stored = { 0 };

	return sealed->plain->ops->resolve_sole(sealed->plain, &stored, backoff, err)
		       ?: reveal(sealed, &stored, true, inventory, backoff, err);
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

	if (!sealed->resolved || !object_owner(object, &id) ||
	    !id_equal(&id, &sealed->resolved->id))
		return 0;
	return copy_text(sealed->resolved, bytes, err) ?: 1;
}

int sealed_get(struct remote *remote, const struct remote_object *object, size_t limit,
	       byte_list *out, struct backoff *backoff, struct layerfs_error *err)
{
	struct sealed *sealed = sealed_of(remote);
	CLEANUP(manifest_freep) struct manifest *manifest = NULL;
	CLEANUP(array_freep) byte_list bytes = { 0 };
	CLEANUP(array_freep) id_list names = { 0 };
	struct remote_object stored;
	int ret = sealed_to_stored(sealed, object, &stored, err);

	if (ret == 0 && object_is_in(object, AREA_SNAPSHOTS)) {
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

int sealed_read(struct remote *remote, const struct remote_object *object, struct range_read *read,
		struct backoff *backoff, struct layerfs_error *err)
{
	struct remote_object stored;

	return sealed_to_stored(sealed_of(remote), object, &stored, err)
		       ?: remote_read(sealed_of(remote)->plain, &stored, read, backoff, err);
}

int sealed_check_parts(struct remote *remote, const struct remote_object *object,
		       struct backoff *backoff, struct layerfs_error *err)
{
	struct remote *plain = sealed_of(remote)->plain;
	struct remote_object stored;

	return sealed_to_stored(sealed_of(remote), object, &stored, err)
		       ?: plain->ops->check_parts(plain, &stored, backoff, err);
}
