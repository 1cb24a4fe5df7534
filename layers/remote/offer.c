#include "layers/remote/offer.h"

#include "layers/records/image_record.h"
#include "layers/remote/signatures.h"
#include "support/parallel.h"

struct inquiry {
	struct offer *offer;
	struct network *network;
	const struct remote_name *name;
	const struct trust *trust;
	struct patience patience;
	struct layerfs_id id;
	bool remote_has_spoken; /* about the tag, so that no mirror may overrule it */
	int withheld; /* how a remote that has named the snapshot failed to give its manifest */
};

void offer_free(struct offer *offer)
{
	for (size_t i = 0; i < MAX_SOURCES; i++)
		inventory_free(&offer->inventories[i]);
	manifest_free(offer->manifest);
	free(offer->layers.items);
	free(offer->signers.items);
	free(offer->images.items);
}

static int open_places(struct inquiry *inquiry, const struct transfer_options *options,
		       struct layerfs_error *err)
{
	struct sources *places = &inquiry->offer->places;
	int ret = 0;

	if (options->mirror_count > MAX_MIRRORS)
		return error_set(err, -E2BIG, "a pull takes at most %d mirrors", MAX_MIRRORS);
	for (size_t i = 0; ret == 0 && i <= options->mirror_count; i++) {
		const struct remote_name *name = i ? &options->mirrors[i - 1] : inquiry->name;
		const struct remote_settings settings = { name->location,
							  .plain_http = options->plain_http };

		ret = network_remote(inquiry->network, &settings,
				     &places->items[places->count++].remote, err);
	}
	return ret;
}

/* That a name is unknown is an answer. That what it names cannot be had is an outage. */
static int ask_places(struct inquiry *inquiry, source_question *ask, struct layerfs_error *err)
{
	int ret;

	inquiry->patience = patience_fresh(&inquiry->network->terms);
	do {
		/* Else the bytes of wrong answers would count as progress. */
		uint64_t since_ns = inquiry->patience.since_ns;

		ret = sources_ask(inquiry->network, &inquiry->offer->places,
				  (struct preference){ 0 }, ask, inquiry, err);
		if (inquiry->withheld)
			inquiry->patience.since_ns = since_ns;
	} while (patience_retry(&inquiry->patience, &ret, err));
	return ret == -ETIMEDOUT && inquiry->withheld == -EBADMSG ? -EBADMSG : ret;
}

static int list_place(struct inquiry *inquiry, size_t place, const char *tag,
		      struct layerfs_error *err)
{
	struct offer *offer = inquiry->offer;
	struct remote *remote = offer->places.items[place].remote;
	struct inventory *inventory = &offer->inventories[place];
	int ret;

	if (offer->listed[place])
		return 0;
	ret = remote->ops->resolve(remote, tag, &inquiry->id, inventory, &inquiry->patience, err);
	if (ret == -ENOENT && *tag && inquiry->name->tag_is_implied && remote->ops->resolve_sole)
		ret = remote->ops->resolve_sole(remote, inventory, &inquiry->patience, err);
	if (ret == 0 && (!*tag || inquiry->name->pinned) &&
	    !id_equal(&inventory->snapshot, &inquiry->id))
		ret = error_set(err, -EBADMSG,
				"it offers " ID_PREFIX "%s, not the pinned " ID_PREFIX "%s",
				id_hex(&inventory->snapshot).text, id_hex(&inquiry->id).text);
	if (ret < 0) {
		inventory_free(inventory);
		return ret;
	}
	inquiry->id = inventory->snapshot;
	offer->listed[place] = true;
	return 0;
}

static int ask_for_tag(const struct source *source, void *context, struct layerfs_error *err)
{
	struct inquiry *inquiry = context;
	size_t place = (size_t)(source - inquiry->offer->places.items);
	int ret = inquiry->remote_has_spoken ? -ENOENT
					     : list_place(inquiry, place, inquiry->name->tag, err);

	if (place == 0 && ret != REMOTE_AWAY && ret != -ENOLINK)
		inquiry->remote_has_spoken = true;
	return ret;
}

static int get_manifest(struct inquiry *inquiry, struct layerfs_error *err)
{
	struct offer *offer = inquiry->offer;
	struct remote *remote = offer->places.items[offer->place].remote;
	CLEANUP(array_freep) byte_list text = { 0 };
	struct remote_object object;
	int ret;

	if (offer->manifest)
		return 0;
	inventory_find(&offer->inventories[offer->place], AREA_SNAPSHOTS, &inquiry->id, &object);
	ret = remote->ops->get(remote, &object, MAX_MANIFEST_BYTES, &text, &inquiry->patience, err);
	if (ret < 0)
		return error_context(err, ret, "snapshot %s", id_hex(&inquiry->id).text);
	ret = manifest_parse(text.items ?: "", text.count, &inquiry->id, &offer->manifest, err);
	return ret < 0 ? ret : manifest_layers(offer->manifest, &offer->layers, err);
}

/* Leaves @bytes empty if the snapshot has no such record. */
static int get_record(const struct inquiry *inquiry, enum store_area area, size_t limit,
		      byte_list *bytes, struct layerfs_error *err)
{
	struct remote *remote = inquiry->offer->places.items[inquiry->offer->place].remote;
	struct patience patience = patience_fresh(&inquiry->patience);
	struct remote_object object;
	int ret;

	if (!inventory_find(&inquiry->offer->inventories[inquiry->offer->place], area, &inquiry->id,
			    &object))
		return 0;
	do
		ret = remote_get_optional(remote, &object, limit, bytes, &patience, err);
	while (patience_retry(&patience, &ret, err));
	return ret < 0 ? error_context(err, ret == -EFBIG ? -EBADMSG : ret, "%s", object.path) : 0;
}

static int get_signatures(const struct inquiry *inquiry, struct layerfs_error *err)
{
	CLEANUP(array_freep) byte_list bytes = { 0 };
	signer_list *signers = &inquiry->offer->signers;
	int ret = get_record(inquiry, AREA_SIGNATURES, MAX_SIGNATURE_RECORD_BYTES, &bytes, err);

	if (ret == 0 && bytes.count)
		ret = signers_parse(signers, bytes.items, bytes.count, &inquiry->id, err);
	if (ret > 0)
		network_log(inquiry->network, "left out %d damaged or forged signature%s", ret,
			    ret == 1 ? "" : "s");
	if (ret < 0 || !inquiry->trust ||
	    snapshot_check_trust(inquiry->network->store, &inquiry->id, inquiry->trust, NULL) == 0)
		return MIN(ret, 0);
	if (signers_check(signers, inquiry->trust, &inquiry->id, NULL) == 0)
		return 0;
	return signatures_collect(inquiry->offer->places.items[inquiry->offer->place].remote,
				  &inquiry->id, inquiry->trust, signers, &inquiry->network->terms,
				  err)
		       ?: signers_check(signers, inquiry->trust, &inquiry->id, err);
}

static size_t most_image_bytes(const struct manifest *manifest)
{
	uint64_t bytes = KIB;

	for (size_t i = 0; i < manifest->entry_count; i++)
		bytes += (1 + terrapin_leaf_count(manifest->entries[i].length)) * SHA256_BYTES;
	return (size_t)MIN(bytes, MAX_IMAGE_RECORD_BYTES);
}

static int get_images(const struct inquiry *inquiry, struct layerfs_error *err)
{
	struct offer *offer = inquiry->offer;
	CLEANUP(image_record_destroy) struct image_record record = { 0 };
	CLEANUP(array_freep) byte_list bytes = { 0 };
	int ret = get_record(inquiry, AREA_IMAGES, most_image_bytes(offer->manifest), &bytes, err);

	if (ret == 0 && bytes.count)
		ret = image_record_parse(&record, bytes.items, bytes.count, offer->manifest, err);
	if (ret < 0)
		return ret;
	free(offer->images.items);
	offer->images = TAKE_VALUE(bytes, (byte_list){ 0 });
	return 0;
}

static int get_signatures_or_images(void *inquiry, size_t index, struct layerfs_error *err)
{
	return index == 0 ? get_signatures(inquiry, err) : get_images(inquiry, err);
}

static bool is_named_at(const struct inquiry *inquiry, size_t place)
{
	return inquiry->offer->inventories[place].exhaustive ||
	       (place == 0 && inquiry->name->tag[0]);
}

static int ask_for_snapshot(const struct source *source, void *context, struct layerfs_error *err)
{
	struct inquiry *inquiry = context;
	struct offer *offer = inquiry->offer;
	int ret;

	offer->place = (size_t)(source - offer->places.items);
	ret = list_place(inquiry, offer->place, "", err);
	if (ret < 0)
		return ret;
	ret = get_manifest(inquiry, err);
	if (ret == -EBADMSG || (ret == -ENOENT && is_named_at(inquiry, offer->place))) {
		inquiry->withheld = ret;
		if (source->remote->ops->forget)
			source->remote->ops->forget(source->remote);
		return REMOTE_AWAY;
	}
	if (ret == 0)
		ret = parallel_for(2, 2, get_signatures_or_images, inquiry, err);
	return ret;
}

/* A registry knows layers by digest alone. One that does not answer now gets another's digests. */
static void list_registries(struct inquiry *inquiry)
{
	for (size_t place = 0; place < inquiry->offer->places.count; place++) {
		struct remote *remote = inquiry->offer->places.items[place].remote;
		struct layerfs_error err;

		inquiry->patience = patience_fresh(&inquiry->patience);
		if (remote->kind == REMOTE_OCI && !remote->failed_at_ns &&
		    list_place(inquiry, place, "", &err) < 0)
			network_log(inquiry->network, "%s: %s", remote->location, err.message);
	}
}

int offer_fetch(struct offer *offer, struct network *network, const struct remote_name *name,
		const struct transfer_options *options, struct layerfs_error *err)
{
	struct inquiry inquiry = { offer, network, name, options->trust, .id = name->pin };
	int ret = open_places(&inquiry, options, err);

	if (ret == 0 && name->tag[0])
		ret = ask_places(&inquiry, ask_for_tag, err);
	if (ret < 0)
		return ret;
	ret = ask_places(&inquiry, ask_for_snapshot, err);
	if (ret == -ENOENT && name->pinned)
		return error_context(err, -EBADMSG, "nothing matches the pin");
	if (ret == 0)
		list_registries(&inquiry);
	return ret;
}

void offer_collect_signatures(struct offer *offer, struct network *network)
{
	struct remote *remote = offer->places.items[offer->place].remote;
	struct layerfs_error err;

	/* Elsewhere the record has them all; an artifact under an immutable tag cannot grow. */
	if (remote->kind == REMOTE_OCI &&
	    signatures_collect(remote, &offer->manifest->id, NULL, &offer->signers, &network->terms,
			       &err) < 0)
		network_log(network, "%s: some may be left out: %s", remote->location, err.message);
}

static struct digest digest_at(const struct offer *offer, size_t place,
			       const struct layerfs_id *layer)
{
	struct remote_object object;

	inventory_find(&offer->inventories[place], AREA_LAYERS, layer, &object);
	for (size_t i = 0; !offer->listed[place] && !object.digest.text[0] && i < MAX_SOURCES; i++)
		inventory_find(&offer->inventories[i], AREA_LAYERS, layer, &object);
	return object.digest;
}

int offer_sources(const struct offer *offer, const struct layerfs_id *layer,
		  struct sources *sources, struct layerfs_error *err)
{
	sources->count = 0;
	for (size_t i = 1; i <= offer->places.count; i++) {
		size_t place = i % offer->places.count;
		struct source source = offer->places.items[place];

		source.snapshot = offer->manifest->id;
		if (source.remote->kind == REMOTE_OCI)
			source.digest = digest_at(offer, place, layer);
		if (source.remote->kind != REMOTE_OCI || source.digest.text[0])
			sources->items[sources->count++] = source;
	}
	if (sources->count == 0)
		return error_set(err, -EBADMSG, "the artifact lacks layer %s", id_hex(layer).text);
	return 0;
}
