/* Puts an object into a registry, or mounts it there: as one blob or, if it is large, in parts. */
#include "layers/remote/backends/oci.h"

#define PART_SIZE_VARIABLE "LAYERFS_PART_SIZE"
/* GHCR takes 10 GB in a blob, but also only what arrives in ten minutes: this needs 15 Mbit/s. */
#define DEFAULT_PART_BYTES GIB
#define MIN_PART_BYTES (4 * KIB)
/* A registry that refuses this much has another reason. */
#define MIN_GUESSED_PART_BYTES (256 * KIB)
#define MAX_PARTS 8192

int oci_choose_part_size(struct oci *oci, struct layerfs_error *err)
{
	const char *text = environment(PART_SIZE_VARIABLE);
	uint64_t bytes = DEFAULT_PART_BYTES;

	if (text && (!size_parse(text, &bytes) || bytes < MIN_PART_BYTES))
		return error_set(err, -EINVAL,
				 PART_SIZE_VARIABLE " must be a size of 4K or more, such as 100M");
	oci->part_bytes = bytes;
	return 0;
}

static int put_list(struct remote *remote, const struct upload *layer, const struct part_list *list,
		    const struct backoff *policy, struct layerfs_error *err)
{
	CLEANUP(freep) char *text = part_list_encode(list);
	struct remote_object object = { 0 };
	struct upload upload = { &object, .force = layer->force };
	int ret;

	if (!text)
		return error_no_memory(err);
	upload.body = (struct http_body){ text, .size = strlen(text) };
	ret = oci_put_blob(remote, &upload, policy, err);
	layer->object->digest = digest_of_parts(&object.digest);
	layer->object->size = layer->body.size;
	return ret;
}

/* One after another, so that each has the whole line and ends within the registry's time. */
static int put_in_parts(struct remote *remote, const struct upload *layer, uint64_t part_bytes,
			const struct backoff *policy, struct layerfs_error *err)
{
	CLEANUP(part_list_free) struct part_list list = { 0 };
	int result = ALREADY_THERE;

	if (div_round_up(layer->body.size, part_bytes) > MAX_PARTS)
		return error_set(err, -E2BIG,
				 "it would take more than %d parts of %s; raise " PART_SIZE_VARIABLE
				 " or the registry's limit",
				 MAX_PARTS, size_text(part_bytes).text);
	while (list.layer_bytes < layer->body.size) {
		struct remote_object object = { 0 };
		struct upload part = { &object, layer->body, layer->sidecar, layer->force };
		int ret;

		part.body.offset += list.layer_bytes;
		part.body.size = MIN(part_bytes, layer->body.size - list.layer_bytes);
		ret = oci_put_blob(remote, &part, policy, err);
		if (ret < 0)
			return error_context(err, ret, "part %zu", list.parts.count + 1);
		if (part_list_add(&list, &object.digest, object.size) < 0)
			return error_no_memory(err);
		result = MIN(result, ret);
	}
	return MIN(put_list(remote, layer, &list, policy, err), 0) ?: result;
}

/* A power of two, so that hosts that meet the same limit cut a layer alike. */
static uint64_t power_of_two_below(uint64_t bytes)
{
	return (uint64_t)1 << (63 - __builtin_clzll(bytes - 1));
}

int oci_put(struct remote *remote, const struct upload *upload, const struct backoff *policy,
	    struct layerfs_error *err)
{
	struct oci *oci = oci_of(remote);

	if (!upload->sidecar)
		return oci_put_blob(remote, upload, policy, err);
	for (;;) {
		uint64_t blob_bytes = oci->part_bytes;
		int ret = upload->body.size <= blob_bytes
				  ? oci_put_blob(remote, upload, policy, err)
				  : put_in_parts(remote, upload, blob_bytes, policy, err);

		blob_bytes = MIN(blob_bytes, upload->body.size);
		if (ret != BLOB_TOO_LARGE || blob_bytes <= MIN_GUESSED_PART_BYTES)
			return ret;
		oci->part_bytes = power_of_two_below(blob_bytes);
	}
}

bool oci_mount(struct remote *remote, const char *from, const struct digest *digest,
	       const struct backoff *policy)
{
	const struct remote_object layer = { .digest = *digest };
	const struct digest first = digest_is_of_parts(digest) ? digest_of_list(digest) : *digest;
	bool is_mounted = oci_mount_blob(remote, from, &first, policy);
	struct backoff backoff = backoff_start(policy);
	const struct part_list *list;

	if (!is_mounted || !digest_is_of_parts(digest))
		return is_mounted;
	is_mounted = parts_find(remote, &layer, &list, &backoff, NULL) == 0;
	for (size_t i = 0; is_mounted && i < list->parts.count; i++)
		is_mounted = oci_mount_blob(remote, from, &list->parts.items[i].digest, policy);
	return is_mounted;
}
