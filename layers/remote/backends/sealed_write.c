/* Seals what is pushed to an encrypted remote. */
#include "layers/remote/backends/sealed_body.h"
#include "layers/remote/backends/sealed_ops.h"
#include "layers/store/envelope.h"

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
		if (ret == 0 && sealed_is_public(sealed_of(remote), &layer) &&
		    array_push(names, layer) < 0)
			ret = error_no_memory(err);
		names->items[i] = seal.alias;
	}
	id_list_sort(names);
	return ret;
}

int sealed_begin_push(struct remote *remote, const struct manifest *manifest,
		      const struct backoff *policy, struct layerfs_error *err)
{
	struct remote *plain = sealed_of(remote)->plain;
	CLEANUP(array_freep) id_list names = { 0 };
	struct seal seal;
	int ret = seal_of_id(&sealed_of(remote)->secret, &manifest->id, &seal, err)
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

	object_owner(upload->object, &id);
	ret = manifest_parse(upload->body.bytes, upload->body.size, &id, &manifest, err)
		      ?: name_layers(remote, manifest, &names, err)
		      ?: envelope_encode(&stored->seal, &names, &clear, &envelope->count, err);
	if (ret < 0)
		return ret;
	envelope->items = (char *)clear;
	envelope->capacity = envelope->count;
	return sealed_body_append(body, envelope, err);
}

int sealed_put(struct remote *remote, const struct upload *upload, const struct backoff *policy,
	       struct layerfs_error *err)
{
	struct remote *plain = sealed_of(remote)->plain;
	CLEANUP(array_freep) byte_list envelope = { 0 };
	struct remote_object stored;
	struct sealed_body body;
	struct upload sealed = { &stored, .force = upload->force };
	int ret = sealed_to_stored(sealed_of(remote), upload->object, &stored, err);

	if (ret == 0 && !stored.seal.is_set)
		return plain->ops->put(plain, upload, policy, err);
	if (ret == 0)
		ret = sealed_body_init(&body, &stored, upload, err);
	if (ret == 0 && object_is_in(&stored, AREA_SNAPSHOTS))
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
	sealed_describe_as(upload->object, &stored);
	return ret;
}

bool sealed_mount_blob(struct remote *remote, const char *from, const struct digest *digest,
		       const struct backoff *policy)
{
	struct remote *plain = sealed_of(remote)->plain;

	return plain->ops->mount_blob(plain, from, digest, policy);
}

int sealed_commit(struct remote *remote, const struct inventory *inventory, const char *tag,
		  const struct backoff *policy, struct layerfs_error *err)
{
	struct remote *plain = sealed_of(remote)->plain;
	CLEANUP(inventory_free) struct inventory stored = { 0 };
	struct seal seal;
	int ret = seal_of_id(&sealed_of(remote)->secret, &inventory->snapshot, &seal, err);

	stored.snapshot = seal.alias;
	for (size_t i = 0; ret == 0 && i < inventory->objects.count; i++) {
		struct remote_object object;

		if (!inventory->objects.items[i].path[0])
			continue;
		ret = sealed_to_stored(sealed_of(remote), &inventory->objects.items[i], &object,
				       err);
		if (ret == 0 && array_push(&stored.objects, object) < 0)
			ret = error_no_memory(err);
	}
	/* The order of the IDs would tell something of them. */
	inventory_sort(&stored);
	return ret < 0 ? ret : plain->ops->commit(plain, &stored, tag, policy, err);
}
