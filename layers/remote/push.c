/* A push: the layers that the remote lacks, the records, the manifest, and last the tag. */
#include <layerfs/remote.h>

#include "layers/audit.h"
#include "layers/lazy/complete.h"
#include "layers/lazy/lazy.h"
#include "layers/lazy/origin.h"
#include "layers/records/confidential.h"
#include "layers/records/image_record.h"
#include "layers/records/signature.h"
#include "layers/records/working_set_write.h"
#include "layers/remote/backends/sealed.h"
#include "layers/remote/gc_lock.h"
#include "layers/remote/provenance.h"
#include "layers/remote/sealed_blobs.h"
#include "layers/remote/signatures.h"
#include "layers/remote/working_sets.h"
#include "layers/store/tag.h"
#include "support/io.h"
#include "support/options.h"
#include "support/parallel.h"

#define PARALLEL_UPLOADS 4
#define SNAPSHOT_OBJECTS 4
#define DIGEST_SUFFIX "digest" /* then a blank, and where it was pushed to */

struct push {
	struct network network;
	struct remote *remote;
	const struct manifest *manifest;
	const char *own_tag; /* by which the snapshot was named, or "" */
	bool force;
	id_list layers;
	const struct manifest_entry *
		*set_users; /* for each layer, a file that uses its working set */
	/* What a registry has under this ID, and under the tag that is about to move. */
	struct inventory same, tagged;
	signer_list signers; /* ours, and those found there */
	/* Layers, working sets, images, provenance, manifest, signatures. Absent: no path. */
	struct inventory sent;
	_Atomic uint64_t layers_moved, bytes;
};

static void push_destroy(struct push *push)
{
	free(push->layers.items);
	free(push->set_users);
	free(push->signers.items);
	inventory_free(&push->same);
	inventory_free(&push->tagged);
	inventory_free(&push->sent);
	network_destroy(&push->network);
}

static bool is_registry(const struct push *push)
{
	return push->remote->kind == REMOTE_OCI;
}

static int look_up(struct push *push, const char *tag, struct inventory *inventory,
		   struct layerfs_error *err)
{
	int ret = RETRY(try, &push->network.policy, err,
			push->remote->ops->resolve(push->remote, tag, &push->manifest->id,
						   inventory, try, err));

	if (ret < 0) {
		inventory_free(inventory);
		inventory->exhaustive = true;
	}
	return backoff_gave_up(ret) ? ret : 0;
}

/* Returns 1 if the remote has a file of the layer, in any encoding, under @digest. */
static int has_layer(struct push *push, const struct layerfs_id *id, struct digest digest,
		     struct remote_object *object, struct layerfs_error *err)
{
	int ret;

	if (push->force || (is_registry(push) && !digest.text[0]))
		return 0;
	object->digest = digest;
	ret = RETRY(try, &push->network.policy, err,
		    remote_find_layer(push->remote, object, id, try, err));
	return backoff_gave_up(ret) ? ret : ret == 0;
}

/* The same, after the registry has been asked to take the layer from its repository @from. */
static int has_or_mounts(struct push *push, const struct layerfs_id *id, struct digest digest,
			 const char *from, struct remote_object *object, struct layerfs_error *err)
{
	int ret = has_layer(push, id, digest, object, err);

	if (ret == 0 && !push->force && digest.text[0] &&
	    push->remote->ops->mount_blob(push->remote, from, &digest, &push->network.policy))
		return has_layer(push, id, digest, object, err);
	return ret;
}

/* The same for a @note of the form "DIGEST LOCATION", which may be NULL. */
static int has_noted_blob(struct push *push, const struct layerfs_id *id, char *note,
			  struct remote_object *object, struct layerfs_error *err)
{
	struct digest digest;

	if (!note || !digest_parse(strsep(&note, " "), &digest))
		return 0;
	return has_or_mounts(push, id, digest, note ?: "", object, err);
}

/* Tries each name that the layer may have there, short of hashing all of it to learn its digest. */
static int find_layer(struct push *push, const struct layerfs_id *id, const struct source *there,
		      struct remote_object *object, struct layerfs_error *err)
{
	const struct remote_object wanted = source_object(there, id);
	CLEANUP(freep) char *noted = NULL;
	struct remote_object same, tagged;
	struct sources origin = { 0 };
	int ret;

	inventory_find(&push->same, AREA_LAYERS, id, &same);
	inventory_find(&push->tagged, AREA_LAYERS, id, &tagged);
	ret = has_layer(push, id, same.digest.text[0] ? same.digest : tagged.digest, object, err);
	if (ret == 0 && is_registry(push))
		origin_load(&push->network, id, &origin, NULL);
	/* A blob in the clear, or under another secret, must not even be asked for. */
	for (size_t i = 0; ret == 0 && i < origin.count; i++)
		if (strcmp(source_object(&origin.items[i], id).path, wanted.path) == 0)
			ret = has_or_mounts(push, id, origin.items[i].digest,
					    origin.items[i].remote->location, object, err);
	if (ret == 0 && is_registry(push) && there->seal.is_set)
		noted = sealed_blob_recall(push->network.store, id, there);
	return ret ?: has_noted_blob(push, id, noted, object, err);
}

static int open_layer_file(struct push *push, struct sidecar_key *sidecar, struct http_body *body,
			   struct layerfs_error *err)
{
	struct layerfs_store *store = push->network.store;
	const struct layerfs_id *id = &sidecar->layer;
	uint8_t header[LAYER_HEADER_BYTES] = { 0 };
	struct stat st;

	if (partial_is_all_there_is(store, id)) {
		struct fetch fetch = fetch_begin(&push->network, id, NULL);
		int ret;

		fetch.progress = store->progress;
		ret = fetch_whole_layer(&fetch, PARALLEL_UPLOADS, err);
		if (ret < 0)
			return ret;
	}
	body->fd = store_open_object(store, AREA_LAYERS, id_hex(id).text, &st, err);
	if (body->fd < 0)
		return body->fd == -ENOENT ? -EBADMSG : body->fd;
	body->size = (uint64_t)st.st_size;
	pread_full(body->fd, header, sizeof(header), 0);
	sidecar->encoding = digest_of(header, sizeof(header));
	return 0;
}

static int upload_layer(struct push *push, const struct upload *upload, bool is_sealed,
			struct layerfs_error *err)
{
	const struct layerfs_id *id = &upload->sidecar->layer;
	CLEANUP(freep) char *pushed = NULL;
	struct blob *blob;
	int ret = blob_open_fd(upload->body.fd, upload->body.size, &blob, err);

	if (ret == 0)
		ret = audit_blob(blob, id, upload->body.progress, err);
	if (ret < 0)
		return ret;
	progress_expect(upload->body.progress, upload->body.size);
	ret = push->remote->ops->put(push->remote, upload, &push->network.policy, err);
	if (ret < 0)
		return error_context(err, ret, "layer %s", id_hex(id).text);
	if (is_registry(push) && !is_sealed)
		pushed =
			string_format("%s %s", upload->object->digest.text, push->remote->location);
	if (pushed)
		sidecar_write(upload->sidecar, DIGEST_SUFFIX, pushed);
	push->layers_moved += ret != ALREADY_THERE;
	push->bytes += ret != ALREADY_THERE ? upload->body.size : 0;
	return 0;
}

static int push_layer(void *context, size_t index, struct layerfs_error *err)
{
	struct push *push = context;
	const struct layerfs_id *id = &push->layers.items[index];
	struct remote_object *object = &push->sent.objects.items[index];
	struct sidecar_key sidecar = { push->network.store, .layer = *id };
	struct upload upload = {
		object, { .fd = -1, .progress = sidecar.store->progress }, &sidecar, push->force
	};
	CLEANUP(freep) char *pushed = NULL;
	struct source there = { .remote = push->remote };
	int ret;

	*object = remote_object(AREA_LAYERS, id_hex(id).text);
	ret = remote_seal_of(push->remote, id, &there.seal, err)
		      ?: find_layer(push, id, &there, object, err);
	if (ret == 0)
		ret = open_layer_file(push, &sidecar, &upload.body, err);
	if (ret == 0 && is_registry(push) && !there.seal.is_set)
		pushed = sidecar_read(&sidecar, DIGEST_SUFFIX);
	if (ret == 0)
		ret = has_noted_blob(push, id, pushed, object, err)
			      ?: upload_layer(push, &upload, there.seal.is_set, err);
	there.digest = object->digest;
	if (ret >= 0 && is_registry(push) && there.seal.is_set)
		sealed_blob_note(sidecar.store, id, &there);
	closep(&upload.body.fd);
	return MIN(ret, 0);
}

static int put_body(struct push *push, struct remote_object *object, struct http_body body,
		    struct layerfs_error *err)
{
	const struct upload upload = { object, body, .force = push->force };
	int ret = push->remote->ops->put(push->remote, &upload, &push->network.policy, err);

	return ret < 0 ? error_context(err, ret, "%s", object->path) : 0;
}

/* A new artifact must not lose the record that another host has added to the old one. */
static int keep_theirs(const struct push *push, enum store_area area,
		       const struct layerfs_id *owner, struct remote_object *object)
{
	if (!inventory_find(&push->same, area, owner, object))
		*object = (struct remote_object){ 0 };
	return 0;
}

/* A learnt set replaces only a learnt one, and only with its own snapshot. */
static bool has_better_set(const struct push *push, const struct manifest_entry *file)
{
	struct remote_object theirs;
	const struct layerfs_id *owner;
	struct set_name ours;
	int flags;

	if (!working_set_find(push->network.store, file, &ours) || ours.area != AREA_LEARNT)
		return false;
	owner = &file->layers[ours.layers - 1];
	theirs = remote_object(AREA_WORKING_SETS, id_hex(owner).text);
	if (is_registry(push) && !inventory_find(&push->same, AREA_WORKING_SETS, owner, &theirs))
		return false;
	flags = working_sets_flags(push->remote, &theirs, &push->network.policy);
	return flags >= 0 && (!(flags & SET_LEARNT) || ours.layers < file->layer_count);
}

static int push_working_set(void *context, size_t index, struct layerfs_error *err)
{
	struct push *push = context;
	const struct layerfs_id *id = &push->layers.items[index];
	struct remote_object *object = &push->sent.objects.items[push->layers.count + index];
	const struct manifest_entry *file = push->set_users[index];
	CLEANUP(closep) int fd = -1;
	struct stat st;

	if (file && !has_better_set(push, file))
		fd = working_set_open_sendable(push->network.store, file);
	if (fd < 0 || fstat(fd, &st) < 0)
		return keep_theirs(push, AREA_WORKING_SETS, id, object);
	*object = remote_object(AREA_WORKING_SETS, id_hex(id).text);
	if (!is_registry(push) && !push->force &&
	    working_sets_match(push->remote, object, fd, (uint64_t)st.st_size,
			       &push->network.policy))
		return 0;
	return put_body(push, object, (struct http_body){ .fd = fd, .size = (uint64_t)st.st_size },
			err);
}

static int push_working_sets(struct push *push, struct layerfs_error *err)
{
	free(push->set_users);
	push->set_users = calloc(push->layers.count + 1, sizeof(const struct manifest_entry *));
	if (!push->set_users)
		return error_no_memory(err);
	for (size_t i = 0; i < push->manifest->entry_count; i++) {
		const struct manifest_entry *file = &push->manifest->entries[i];
		struct set_name name;

		if (working_set_find(push->network.store, file, &name))
			push->set_users[id_list_find(&push->layers,
						     &file->layers[name.layers - 1]) -
					push->layers.items] = file;
	}
	return parallel_for(push->layers.count, PARALLEL_UPLOADS, push_working_set, push, err);
}

static int push_images(struct push *push, struct remote_object *object, struct layerfs_error *err)
{
	const struct layerfs_id *id = &push->manifest->id;
	CLEANUP(freep) char *record = NULL;
	size_t len = 0;
	int ret = store_read(push->network.store, AREA_IMAGES, id_hex(id).text,
			     MAX_IMAGE_RECORD_BYTES, &record, &len, err);

	if (ret < 0)
		return ret == -ENOENT ? keep_theirs(push, AREA_IMAGES, id, object) : ret;
	*object = remote_object(AREA_IMAGES, id_hex(id).text);
	return put_body(push, object, (struct http_body){ record, .size = len }, err);
}

static int push_provenance(struct push *push, const char *tag, struct remote_object *object,
			   struct layerfs_error *err)
{
	const struct layerfs_id *id = &push->manifest->id;

	/* If this store knows none, the artifact keeps what it has under that tag. */
	if (!inventory_find(*tag ? &push->tagged : &push->same, AREA_PROVENANCE, id, object))
		*object = (struct remote_object){ 0 };
	return provenance_send(push->remote, push->network.store, id, push->own_tag, tag, object,
			       &push->network.policy, err);
}

static int send_objects(struct push *push, const char *tag, struct layerfs_error *err)
{
	const struct manifest *manifest = push->manifest;
	struct remote_object *last = &push->sent.objects.items[2 * push->layers.count];
	int ret = parallel_for(push->layers.count, PARALLEL_UPLOADS, push_layer, push, err);

	if (ret == 0)
		ret = push_working_sets(push, err);
	if (ret == 0)
		ret = push_images(push, last++, err);
	if (ret == 0)
		ret = push_provenance(push, tag, last++, err);
	if (ret < 0)
		return ret;
	*last = remote_object(AREA_SNAPSHOTS, id_hex(&manifest->id).text);
	return put_body(push, last,
			(struct http_body){ manifest->text, .size = manifest->text_len }, err);
}

/* Adds those in the remote's record. One that cannot be read is replaced. */
static int add_their_signers(struct push *push, const struct inventory *inventory,
			     struct layerfs_error *err)
{
	const struct layerfs_id *id = &push->manifest->id;
	CLEANUP(array_freep) byte_list record = { 0 };
	struct remote_object object;
	int ret;

	if (!inventory_find(inventory, AREA_SIGNATURES, id, &object))
		return 0;
	ret = RETRY(try, &push->network.policy, err,
		    remote_get_optional(push->remote, &object, MAX_SIGNATURE_RECORD_BYTES, &record,
					try, err));
	if (!backoff_gave_up(ret))
		ret = signers_parse(&push->signers, record.items, record.count, id, err);
	return MIN(ret, 0);
}

/* An artifact lists every record, so there even a push without a signature could drop one. */
static int gather_signers(struct push *push, struct layerfs_error *err)
{
	if (!is_registry(push) && push->signers.count == 0)
		return 0;
	return add_their_signers(push, &push->same, err)
		       ?: signatures_collect(push->remote, &push->manifest->id, NULL,
					     &push->signers, &push->network.policy, err);
}

static int push_signatures(struct push *push, struct layerfs_error *err)
{
	const struct layerfs_id *id = &push->manifest->id;
	struct remote_object *object = &push->sent.objects.items[push->sent.objects.count - 1];
	CLEANUP(freep) char *record = NULL;
	size_t len;

	if (push->signers.count == 0)
		return keep_theirs(push, AREA_SIGNATURES, id, object);
	*object = remote_object(AREA_SIGNATURES, id_hex(id).text);
	return signers_format(&push->signers, &record, &len, err)
		       ?: put_body(push, object, (struct http_body){ record, .size = len }, err);
}

static int commit(struct push *push, const char *tag, struct layerfs_error *err)
{
	int ret = push->remote->ops->commit(push->remote, &push->sent, tag, &push->network.policy,
					    err);

	if (ret == TAG_UNCHANGED)
		network_log(
			&push->network,
			"the tag already names this snapshot and is immutable: pulls get its "
			"new signatures, but another compression or working set needs a new tag");
	return MIN(ret, 0);
}

/*
 * Each push puts its signatures under their own names before it writes the record, and looks for
 * others afterwards. So whichever writes the record last sees them all, and writes it again if it
 * has missed one.
 */
static int commit_with_signatures(struct push *push, const char *tag, struct layerfs_error *err)
{
	const struct layerfs_id *id = &push->manifest->id;
	size_t written;
	int ret = signers_load(&push->signers, push->network.store, id, err);

	if (ret >= 0)
		ret = signatures_put(push->remote, id, &push->signers, &push->network.policy, err);
	if (ret == 0 && is_registry(push) && *tag)
		ret = add_their_signers(push, &push->tagged, err);
	if (ret == 0)
		ret = gather_signers(push, err);
	if (ret < 0)
		return ret;
	do {
		written = push->signers.count;
		ret = push_signatures(push, err) ?: commit(push, tag, err);
		if (ret == 0 && is_registry(push))
			ret = look_up(push, "", &push->same, err);
		if (ret == 0)
			ret = gather_signers(push, err);
	} while (ret == 0 && push->signers.count > written);
	return ret;
}

/* A registry has just been asked. */
static bool has_id_tag(struct push *push)
{
	struct remote *plain = remote_plain(push->remote);
	CLEANUP(array_freep) byte_list text = { 0 };
	struct backoff once = backoff_start(&push->network.policy);
	struct remote_object file;
	struct seal seal;

	if (is_registry(push) || remote_seal_of(push->remote, &push->manifest->id, &seal, NULL) < 0)
		return push->same.objects.count > 0;
	file = remote_object(AREA_TAGS, tag_of_id(&seal.alias).text);
	return plain->ops->get(plain, &file, KIB, &text, &once, NULL) == 0;
}

/*
 * An rm that takes the tag of the ID away puts it back if it then sees @tag. One that looked too
 * early has removed it by now.
 */
static int commit_beside_rm(struct push *push, const char *tag, struct layerfs_error *err)
{
	return *tag && !has_id_tag(push) ? commit(push, "", err) : 0;
}

static int resend_after_gc(struct push *push, struct gc_state *seen, const char *tag,
			   struct layerfs_error *err)
{
	int ret = gc_outwait(remote_plain(push->remote), seen, &push->network.policy, err);

	return ret > 0 ? send_objects(push, tag, err) : ret;
}

/*
 * The tag of the ID keeps any later gc away, so that @tag moves to a snapshot that is whole. The
 * last look is for an rm that has taken the former away in between.
 */
static int send_beside_gc(struct push *push, const char *tag, struct layerfs_error *err)
{
	struct gc_state seen;
	int ret = gc_state_read(remote_plain(push->remote), &seen, &push->network.policy, err)
			  ?: send_objects(push, tag, err);

	if (ret == 0)
		ret = commit(push, "", err) ?: resend_after_gc(push, &seen, tag, err);
	if (ret == 0)
		ret = commit_with_signatures(push, tag, err) ?: commit_beside_rm(push, tag, err);
	return ret ?: resend_after_gc(push, &seen, tag, err);
}

static int send_all(struct push *push, const char *tag, struct layerfs_error *err)
{
	const struct manifest *manifest = push->manifest;
	struct remote *remote = push->remote;
	size_t count = 2 * push->layers.count + SNAPSHOT_OBJECTS;
	int ret;

	if (array_reserve(&push->sent.objects, count) < 0)
		return error_no_memory(err);
	memset(push->sent.objects.items, 0, count * sizeof(struct remote_object));
	push->sent.objects.count = count;
	push->sent.snapshot = manifest->id;

	ret = remote->ops->begin_push(remote, manifest, &push->network.policy, err);
	if (ret == 0 && remote->kind == REMOTE_S3)
		return send_beside_gc(push, tag, err);
	if (ret == 0 && is_registry(push))
		ret = look_up(push, "", &push->same, err);
	if (ret == 0 && is_registry(push) && *tag)
		ret = look_up(push, tag, &push->tagged, err);
	if (ret == 0)
		ret = send_objects(push, tag, err);
	return ret ?: commit_with_signatures(push, tag, err) ?: commit_beside_rm(push, tag, err);
}

static int open_remote(struct push *push, const struct remote_name *name, bool plain_http,
		       struct layerfs_error *err)
{
	const struct remote_settings settings = { name->location, .plain_http = plain_http };
	const struct manifest *manifest = push->manifest;
	int ret;

	if (name->pinned && !id_equal(&name->pin, &manifest->id))
		return error_set(err, -EBADMSG,
				 "the snapshot is " ID_PREFIX "%s, not the pinned " ID_PREFIX "%s",
				 id_hex(&manifest->id).text, id_hex(&name->pin).text);
	if (is_digest_reference(name->tag))
		return error_set(err, -EINVAL, "a push takes :TAG or @ID, not a registry's digest");
	ret = network_remote(&push->network, &settings, &push->remote, err);
	if (ret < 0 || push->remote->ops->put)
		return ret;
	return error_set(
		err, -EROFS, "%s: %s", name->location,
		is_registry(push)
			? "an OCI layout is read-only; push to a registry, and copy from there"
			: "a web server is read-only; push to the directory that it serves");
}

static int check_may_be_clear(const struct push *push, const struct layerfs_id *id,
			      const char *name, const struct layerfs_push_options *options,
			      struct layerfs_error *err)
{
	if (options->flags & LAYERFS_PUSH_DECLASSIFY || !is_confidential(push->network.store, id))
		return 0;
	return error_set(err, -ENOKEY,
			 "'%s' is confidential: it holds what came from an encrypted remote or "
			 "went to one; %s, or send it in the clear with --declassify",
			 name,
			 options->secret ? "leave out --public" : "give a key with --secret FILE");
}

static int list_public(const struct push *push, const struct layerfs_push_options *options,
		       struct layerfs_snapshot **base, id_list *layers, struct layerfs_error *err)
{
	if (!options->public_base)
		return 0;
	return layerfs_snapshot_open(push->network.store, options->public_base, base, err)
		       ?: check_may_be_clear(push, layerfs_snapshot_id(*base), options->public_base, options, err)
		       ?: manifest_layers(snapshot_manifest(*base), layers, err);
}

/* The snapshot is marked before any of it leaves, so that no crash can come in between. */
static int choose_secrecy(struct push *push, const char *name,
			  const struct layerfs_push_options *options, struct layerfs_error *err)
{
	CLEANUP(secret_wipe) struct secret secret = { 0 };
	CLEANUP(layerfs_snapshot_closep) struct layerfs_snapshot *base = NULL;
	CLEANUP(array_freep) id_list public = { 0 };

	if (!options->secret && options->public_base)
		return error_set(err, -EINVAL, "a public base is only for a push with a secret");
	if (!options->secret)
		return check_may_be_clear(push, &push->manifest->id, name, options, err);
	return secret_load(options->secret, &secret, err)
		       ?: list_public(push, options, &base, &public, err)
		       ?: network_seal(&push->network, &secret, &push->remote, err)
		       ?: sealed_remote_set_public(push->remote, &public, err)
		       ?: confidential_mark(push->network.store, push->manifest, base ? layerfs_snapshot_id(base) : NULL, &public, err);
}

int layerfs_push(struct layerfs_store *given, const char *name, const char *remote,
		 const struct layerfs_push_options *options, struct layerfs_transfer_report *report,
		 struct layerfs_error *err)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = NULL;
	CLEANUP(layerfs_snapshot_closep) struct layerfs_snapshot *snapshot = NULL;
	const bool is_tag = tag_read(given, name, &(struct layerfs_id){ 0 }, NULL) == 0;
	int ret = OPTIONS_CHECK(
		options, LAYERFS_TRANSFER_PLAIN_HTTP | LAYERFS_PUSH_FORCE | LAYERFS_PUSH_DECLASSIFY,
		err);
	struct remote_name to;

	if (ret == 0)
		ret = remote_parse(remote, is_tag ? name : NULL, &to, err)
			      ?: store_reopen(given, &store, err);
	if (ret == 0)
		ret = layerfs_snapshot_open(store, name, &snapshot, err);
	if (ret != 0)
		return ret;

	CLEANUP(push_destroy)
	struct push push = { .manifest = snapshot_manifest(snapshot),
			     .own_tag = is_tag ? name : "",
			     .force = options->flags & LAYERFS_PUSH_FORCE };

	network_init(&push.network, store,
		     timeout_or(options->timeout_ms, REMOTE_DEFAULT_TIMEOUT_MS));
	ret = open_remote(&push, &to, options->flags & LAYERFS_TRANSFER_PLAIN_HTTP, err)
		      ?: choose_secrecy(&push, name, options, err);
	if (ret < 0)
		return ret;
	ret = manifest_layers(push.manifest, &push.layers, err) ?: send_all(&push, to.tag, err);
	if (ret < 0)
		return error_context(err, ret, "cannot push to %s", to.location);
	if (report)
		*report =
			(struct layerfs_transfer_report){ push.manifest->id, push.layers.count,
							  push.layers_moved, .bytes = push.bytes };
	return 0;
}
