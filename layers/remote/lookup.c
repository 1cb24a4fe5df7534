#include "layers/remote/lookup.h"

#include "layers/records/image_record.h"
#include "layers/remote/backends/sealed.h"
#include "layers/remote/signatures.h"
#include "layers/remote/wrong_key.h"
#include "layers/store/envelope.h"
#include "support/parallel.h"

#define SIGNATURE_DOUBTS 3
#define FIRST_DOUBT_NS (100 * NS_PER_MS)

_Static_assert(LAYERFS_MAX_MIRRORS < MAX_SOURCES, "the remote is a source too");

struct lookup {
	struct remote_snapshot *found;
	struct network *network;
	const struct remote_name *name;
	const struct trust *trust;
	struct backoff backoff;
	struct layerfs_id id;
	bool remote_has_spoken; /* about the tag, so that no mirror may overrule it */
	atomic_int withheld;	/* how a remote has failed to give what it must have */
};

void remote_snapshot_free(struct remote_snapshot *found)
{
	for (size_t i = 0; i < MAX_SOURCES; i++)
		inventory_free(&found->inventories[i]);
	manifest_free(found->manifest);
	free(found->layers.items);
	free(found->signers.items);
	free(found->images.items);
}

static int open_remotes(struct lookup *lookup, const struct layerfs_pull_options *options,
			struct layerfs_error *err)
{
	struct sources *remotes = &lookup->found->remotes;
	const char *const *mirror = options->mirrors;
	struct remote_name name = *lookup->name;
	CLEANUP(secret_wipe) struct secret secret = { 0 };

	if (options->secret && secret_load(options->secret, &secret, err) < 0)
		return -ENOKEY;
	for (;;) {
		const struct remote_settings settings = {
			name.location, .plain_http = options->flags & LAYERFS_TRANSFER_PLAIN_HTTP
		};
		struct remote **remote = &remotes->items[remotes->count++].remote;
		int ret = network_remote(lookup->network, &settings, remote, err);

		if (ret == 0 && options->secret)
			ret = network_seal(lookup->network, &secret, remote, err);
		if (ret < 0 || !mirror || !*mirror)
			return ret;
		if (remotes->count > LAYERFS_MAX_MIRRORS)
			return error_set(err, -E2BIG, "a pull takes at most %d mirrors",
					 LAYERFS_MAX_MIRRORS);
		if (remote_parse(*mirror++, NULL, &name, err) < 0)
			return -EINVAL;
	}
}

/* That a name is unknown is an answer. That what it names cannot be had is an outage. */
static int ask_remotes(struct lookup *lookup, source_question *ask, struct layerfs_error *err)
{
	int ret;

	lookup->backoff = backoff_start(&lookup->network->policy);
	do {
		/* Else the bytes of wrong answers would count as progress. */
		uint64_t since_ns = lookup->backoff.since_ns;

		ret = sources_ask(lookup->network, &lookup->found->remotes,
				  (struct preference){ 0 }, ask, lookup, err);
		if (lookup->withheld)
			lookup->backoff.since_ns = since_ns;
	} while (backoff_retry(&lookup->backoff, &ret, err));
	return ret == -ETIMEDOUT && lookup->withheld == -EBADMSG ? -EBADMSG : ret;
}

/* Makes an outage of @ret if it is a wrong answer, or denies an object that @must_exist. */
static int wait_if_wrong(struct lookup *lookup, struct remote *remote, int ret, bool must_exist)
{
	bool is_refusal = remote->http && (ret == -EACCES || ret == -EPROTO || ret == -ELOOP);

	if (ret != -EBADMSG && !(must_exist && (ret == -ENOENT || is_refusal)))
		return ret;
	lookup->withheld = ret;
	if (remote->ops->forget)
		remote->ops->forget(remote);
	return REMOTE_AWAY;
}

/* Without the key, an encrypted snapshot shows only its alias. */
static int refuse_other_id(struct lookup *lookup, struct remote *remote,
			   const struct inventory *inventory, struct layerfs_error *err)
{
	CLEANUP(array_freep) byte_list text = { 0 };
	struct remote_object object;

	inventory_find(inventory, AREA_SNAPSHOTS, &inventory->snapshot, &object);
	if (remote->ops->get(remote, &object, envelope_limit(), &text, &lookup->backoff, NULL) ==
		    0 &&
	    is_envelope(text.items, text.count))
		return error_key_is_missing(err);
	return error_set(err, -EBADMSG, "it offers " ID_PREFIX "%s, not the pinned " ID_PREFIX "%s",
			 id_hex(&inventory->snapshot).text, id_hex(&lookup->id).text);
}

static int list_remote(struct lookup *lookup, size_t index, const char *tag,
		       struct layerfs_error *err)
{
	struct remote_snapshot *found = lookup->found;
	struct remote *remote = found->remotes.items[index].remote;
	struct inventory *inventory = &found->inventories[index];
	int ret;

	if (found->listed[index])
		return 0;
	ret = remote->ops->resolve(remote, tag, &lookup->id, inventory, &lookup->backoff, err);
	if (ret == -ENOENT && *tag && lookup->name->tag_is_implied && remote->ops->resolve_sole)
		ret = remote->ops->resolve_sole(remote, inventory, &lookup->backoff, err);
	if (remote->http)
		ret = wait_if_wrong(lookup, remote, ret, false);
	if (ret == 0 && (!*tag || lookup->name->pinned) &&
	    !id_equal(&inventory->snapshot, &lookup->id))
		ret = refuse_other_id(lookup, remote, inventory, err);
	if (ret < 0) {
		inventory_free(inventory);
		return ret;
	}
	lookup->id = inventory->snapshot;
	found->listed[index] = true;
	return 0;
}

static int ask_for_tag(const struct source *source, void *context, struct layerfs_error *err)
{
	struct lookup *lookup = context;
	size_t index = (size_t)(source - lookup->found->remotes.items);
	int ret = lookup->remote_has_spoken ? -ENOENT
					    : list_remote(lookup, index, lookup->name->tag, err);

	if (index == 0 && ret != REMOTE_AWAY && ret != -ENOLINK)
		lookup->remote_has_spoken = true;
	return ret;
}

static int get_manifest(struct lookup *lookup, struct layerfs_error *err)
{
	struct remote_snapshot *found = lookup->found;
	struct remote *remote = found->remotes.items[found->chosen].remote;
	CLEANUP(array_freep) byte_list text = { 0 };
	struct remote_object object;
	int ret;

	if (found->manifest)
		return 0;
	inventory_find(&found->inventories[found->chosen], AREA_SNAPSHOTS, &lookup->id, &object);
	ret = remote->ops->get(remote, &object, MAX_MANIFEST_BYTES, &text, &lookup->backoff, err);
	if (ret < 0)
		return error_context(err, ret, "snapshot %s", id_hex(&lookup->id).text);
	if (is_envelope(text.items, text.count))
		return error_key_is_missing(err);
	ret = manifest_parse(text.items ?: "", text.count, &lookup->id, &found->manifest, err);
	return ret < 0 ? ret : manifest_layers(found->manifest, &found->layers, err);
}

/* Leaves @bytes empty if the snapshot has no such record. */
static int get_record(struct lookup *lookup, enum store_area area, size_t limit, byte_list *bytes,
		      struct layerfs_error *err)
{
	struct remote *remote = lookup->found->remotes.items[lookup->found->chosen].remote;
	const struct inventory *inventory = &lookup->found->inventories[lookup->found->chosen];
	struct remote_object object;
	int ret;

	if (!inventory_find(inventory, area, &lookup->id, &object))
		return 0;
	ret = RETRY(try, &lookup->backoff, err,
		    remote_get_optional(remote, &object, limit, bytes, try, err));
	if (ret < 0)
		error_prepend(err, "%s", object.path);
	if (ret == -EFBIG)
		ret = -EBADMSG;
	return remote->http ? wait_if_wrong(lookup, remote, ret, true) : ret;
}

/* Sets *@bad to the number of lines that are no signature. */
static int ask_for_signatures(struct lookup *lookup, int *bad, struct layerfs_error *err)
{
	CLEANUP(array_freep) byte_list bytes = { 0 };
	signer_list *signers = &lookup->found->signers;
	int ret = get_record(lookup, AREA_SIGNATURES, MAX_SIGNATURE_RECORD_BYTES, &bytes, err);

	if (ret == 0 && bytes.count)
		ret = signers_parse(signers, bytes.items, bytes.count, &lookup->id, err);
	*bad = MAX(ret, 0);
	if (ret < 0 || !lookup->trust ||
	    snapshot_check_trust(lookup->network->store, &lookup->id, lookup->trust, NULL) == 0)
		return MIN(ret, 0);
	if (signers_check(signers, lookup->trust, &lookup->id, NULL) == 0)
		return 0;
	return signatures_collect(lookup->found->remotes.items[lookup->found->chosen].remote,
				  &lookup->id, lookup->trust, signers, &lookup->network->policy,
				  err)
		       ?: signers_check(signers, lookup->trust, &lookup->id, err);
}

/* Only a registry says that there is a record. Elsewhere a bad answer may be a passing one. */
static int get_signatures(struct lookup *lookup, struct layerfs_error *err)
{
	const struct remote *remote = lookup->found->remotes.items[lookup->found->chosen].remote;
	const unsigned doubts = remote->http && remote->kind != REMOTE_OCI ? SIGNATURE_DOUBTS : 0;
	int bad, ret = ask_for_signatures(lookup, &bad, err);

	for (unsigned i = 0; i < doubts && (ret == -EBADMSG || (ret == 0 && bad)); i++) {
		pause_ns(FIRST_DOUBT_NS << i);
		ret = ask_for_signatures(lookup, &bad, err);
	}
	if (bad)
		network_log(lookup->network, "left out %d damaged or forged signature%s", bad,
			    bad == 1 ? "" : "s");
	return ret;
}

static size_t most_image_bytes(const struct manifest *manifest)
{
	uint64_t bytes = KIB;

	for (size_t i = 0; i < manifest->entry_count; i++)
		bytes += (1 + terrapin_leaf_count(manifest->entries[i].length)) * SHA256_BYTES;
	return (size_t)MIN(bytes, MAX_IMAGE_RECORD_BYTES);
}

static int get_images(struct lookup *lookup, struct layerfs_error *err)
{
	struct remote_snapshot *found = lookup->found;
	struct remote *remote = found->remotes.items[found->chosen].remote;
	CLEANUP(image_record_destroy) struct image_record record = { 0 };
	CLEANUP(array_freep) byte_list bytes = { 0 };
	int ret = get_record(lookup, AREA_IMAGES, most_image_bytes(found->manifest), &bytes, err);

	if (ret == 0 && bytes.count)
		ret = image_record_parse(&record, bytes.items, bytes.count, found->manifest, err);
	if (ret < 0)
		return remote->http ? wait_if_wrong(lookup, remote, ret, false) : ret;
	free(found->images.items);
	found->images = TAKE_VALUE(bytes, (byte_list){ 0 });
	return 0;
}

static int get_signatures_or_images(void *lookup, size_t index, struct layerfs_error *err)
{
	return index == 0 ? get_signatures(lookup, err) : get_images(lookup, err);
}

static bool is_named_at(const struct lookup *lookup, size_t index)
{
	return lookup->found->inventories[index].exhaustive || (index == 0 && lookup->name->tag[0]);
}

static int ask_for_snapshot(const struct source *source, void *context, struct layerfs_error *err)
{
	struct lookup *lookup = context;
	struct remote_snapshot *found = lookup->found;
	int ret;

	found->chosen = (size_t)(source - found->remotes.items);
	ret = list_remote(lookup, found->chosen, "", err);
	if (ret < 0)
		return ret;
	return wait_if_wrong(lookup, source->remote, get_manifest(lookup, err),
			     is_named_at(lookup, found->chosen))
		       ?: parallel_for(2, 2, get_signatures_or_images, lookup, err);
}

/* A registry knows layers by digest alone. One that does not answer now gets another's digests. */
static void list_registries(struct lookup *lookup)
{
	for (size_t index = 0; index < lookup->found->remotes.count; index++) {
		struct remote *remote = lookup->found->remotes.items[index].remote;
		struct layerfs_error err;

		lookup->backoff = backoff_start(&lookup->backoff);
		if (remote->kind == REMOTE_OCI && !remote->failed_at_ns &&
		    list_remote(lookup, index, "", &err) < 0)
			network_log(lookup->network, "%s: %s", remote->location, err.message);
	}
}

int remote_snapshot_look_up(struct remote_snapshot *found, struct network *network,
			    const struct remote_name *name,
			    const struct layerfs_pull_options *options, struct layerfs_error *err)
{
	CLEANUP(trust_clear) struct trust trust = { 0 };
	struct lookup lookup = { found, network, name, options->trust ? &trust : NULL,
				 .id = name->pin };
	int ret = 0;

	for (const char *const *path = options->trust; ret == 0 && path && *path; path++)
		ret = trust_load(&trust, *path, err);
	if (ret == 0)
		ret = open_remotes(&lookup, options, err);
	if (ret == 0 && name->tag[0])
		ret = ask_remotes(&lookup, ask_for_tag, err);
	if (ret < 0)
		return ret;
	ret = ask_remotes(&lookup, ask_for_snapshot, err);
	if (ret == -ENOENT && !name->tag[0])
		ret = blame_key(found->remotes.items[0].remote, &name->pin, &network->policy, err);
	if (ret == -ENOENT && name->pinned)
		return error_context(err, ret, "nothing matches the pin");
	if (ret == 0)
		list_registries(&lookup);
	return ret;
}

void remote_snapshot_collect_signatures(struct remote_snapshot *found, struct network *network)
{
	struct remote *remote = found->remotes.items[found->chosen].remote;
	struct layerfs_error err;

	/* Elsewhere the record has them all; an artifact under an immutable tag cannot grow. */
	if (remote->kind == REMOTE_OCI &&
	    signatures_collect(remote, &found->manifest->id, NULL, &found->signers,
			       &network->policy, &err) < 0)
		network_log(network, "%s: some may be left out: %s", remote->location, err.message);
}

static struct digest digest_at(const struct remote_snapshot *found, size_t index,
			       const struct layerfs_id *layer)
{
	struct remote_object object;

	inventory_find(&found->inventories[index], AREA_LAYERS, layer, &object);
	for (size_t i = 0; !found->listed[index] && !object.digest.text[0] && i < MAX_SOURCES; i++)
		inventory_find(&found->inventories[i], AREA_LAYERS, layer, &object);
	return object.digest;
}

int remote_snapshot_sources(const struct remote_snapshot *found, const struct layerfs_id *layer,
			    struct sources *sources, struct layerfs_error *err)
{
	struct remote *chosen = found->remotes.items[found->chosen].remote;
	struct seal of_layer, of_snapshot;
	int ret = remote_seal_of(chosen, layer, &of_layer, err)
			  ?: remote_seal_of(chosen, &found->manifest->id, &of_snapshot, err);

	if (ret < 0)
		return ret;
	sources->count = 0;
	for (size_t i = 1; i <= found->remotes.count; i++) {
		size_t index = i % found->remotes.count;
		struct source source = { remote_plain(found->remotes.items[index].remote),
					 .snapshot = of_snapshot.alias, .seal = of_layer };

		if (source.remote->kind == REMOTE_OCI)
			source.digest = digest_at(found, index, layer);
		if (source.remote->kind != REMOTE_OCI || source.digest.text[0])
			sources->items[sources->count++] = source;
	}
	if (sources->count == 0)
		return error_set(err, -EBADMSG, "the artifact lacks layer %s", id_hex(layer).text);
	return 0;
}
