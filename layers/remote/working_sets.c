#include "layers/remote/working_sets.h"

#include "layers/records/working_set_write.h"
#include "layers/remote/backends/sealed.h"
#include "support/io.h"
#include "support/parallel.h"

#define PROGRESS_BYTES (16 * KIB)
#define PARALLEL_PROBES 16
#define PARALLEL_DOWNLOADS 4

struct remote_set {
	struct remote_object object; /* its size is 0 if the remote has none */
	struct manifest_entry owner; /* the file that needs it, up to its layer; or zeroed */
};

struct set_fetch {
	const struct working_set_source *source;
	struct layerfs_store *store;
	const id_list *layers;
	struct staging *staging;
	struct remote_set *of_layer;
};

bool working_sets_match(struct remote *remote, const struct remote_object *object, int fd,
			uint64_t size, const struct backoff *policy)
{
	const struct http_body ours = { .fd = fd, .size = size };

	return RETRY(try, policy, NULL, remote_compare_start(remote, object, &ours, try)) == 0;
}

int working_sets_flags(struct remote *remote, const struct remote_object *object,
		       const struct backoff *policy)
{
	uint8_t start[WORKING_SET_FLAGS_AT + 1];
	uint64_t size = object->size && !remote_is_sealed(remote) ? object->size : UNKNOWN_SIZE;

	return RETRY(try, policy, NULL,
		     remote_read_start(remote, object, start, sizeof(start), &size, try, NULL))
		       ?: start[WORKING_SET_FLAGS_AT];
}

static int probe(void *context, size_t index, struct layerfs_error *err)
{
	const struct set_fetch *fetch = context;
	const struct working_set_source *source = fetch->source;
	struct remote_object *object = &fetch->of_layer[index].object;
	uint64_t size = UNKNOWN_SIZE;
	uint8_t first;
	int ret;

	/* An artifact has the size and the digest of a sealed file, and not of what that holds. */
	if (!inventory_find(source->inventory, AREA_WORKING_SETS, &fetch->layers->items[index],
			    object) ||
	    (source->inventory->exhaustive && !remote_is_sealed(source->remote)))
		return 0;
	ret = RETRY(try, source->policy, err,
		    remote_read_start(source->remote, object, &first, 1, &size, try, err));
	object->size = ret == 0 ? size : 0;
	return backoff_gave_up(ret) ? ret : 0;
}

struct download {
	int fd;
	struct section left;
};

static int write_to_file(void *context, uint64_t offset, const uint8_t *bytes, size_t len,
			 struct layerfs_error *err)
{
	struct download *file = context;
	int ret = pwrite_all(file->fd, bytes, len, offset);

	if (ret < 0)
		return error_cause(err, ret, "cannot write");
	if (offset <= file->left.offset && offset + len > file->left.offset) {
		file->left.size -= offset + len - file->left.offset;
		file->left.offset = offset + len;
	}
	return 0;
}

static int download(const struct working_set_source *source, const struct remote_object *object,
		    int fd, struct layerfs_error *err)
{
	struct backoff backoff = backoff_start(source->policy);
	struct download file = { fd, { 0, object->size } };
	int ret;

	do {
		const struct section wanted = file.left;
		struct range_read read = { &wanted, 1, object->size, write_to_file,
					   .context = &file };

		ret = source->remote->ops->read(source->remote, object, &read, &backoff, err);
		if (file.left.offset > wanted.offset + PROGRESS_BYTES)
			backoff = backoff_start(&backoff);
	} while (backoff_retry(&backoff, &ret, err));
	if (ret == 0)
		backoff.traffic->bytes_fetched += object->size;
	return ret;
}

static int check_digest(const struct remote_object *object, int fd, struct layerfs_error *err)
{
	struct digest digest;
	int ret = body_digest(&(struct http_body){ .fd = fd, .size = object->size }, &digest, err);

	return ret == 0 && strcmp(digest.text, object->digest.text) != 0 ? -EBADMSG : ret;
}

/* What this host has learnt suits it better than what another has. */
static bool is_here(const struct set_fetch *fetch, const struct remote_set *theirs)
{
	const struct working_set_source *source = fetch->source;
	CLEANUP(working_set_closep) struct working_set *ours = NULL;
	int flags;

	if (working_set_open(fetch->store, &theirs->owner, &ours, NULL) < 0 ||
	    ours->name.layers < theirs->owner.layer_count || !working_set_is_intact(ours->fd))
		return false;
	flags = working_sets_flags(source->remote, &theirs->object, source->policy);
	return flags < 0 || flags & SET_LEARNT ||
	       (ours->stored_bytes == theirs->object.size &&
		working_sets_match(source->remote, &theirs->object, ours->fd, ours->stored_bytes,
				   source->policy));
}

static int fetch_set(void *context, size_t index, struct layerfs_error *err)
{
	const struct set_fetch *fetch = context;
	const struct remote_set *set = &fetch->of_layer[index];
	CLEANUP(staged_file_close) struct staged_file file = { .fd = -1 };
	uint8_t flags;
	int ret;

	if (set->owner.layer_count == 0 || is_here(fetch, set))
		return 0;
	ret = staging_create(fetch->staging, &file, err)
		      ?: download(fetch->source, &set->object, file.fd, err);
	if (ret == 0 && digest_is_checkable(&set->object.digest) &&
	    !remote_is_sealed(fetch->source->remote))
		ret = check_digest(&set->object, file.fd, err);
	if (ret == 0 && working_set_is_intact(file.fd) &&
	    pread_exact(file.fd, &flags, 1, WORKING_SET_FLAGS_AT) == 0) {
		const struct set_name name = working_set_name(&set->owner, flags);

		ret = staging_keep(fetch->staging, &file, name.area, id_hex(&name.id).text, err);
	}
	return backoff_gave_up(ret) ? error_context(err, ret, "%s", set->object.path) : 0;
}

static void choose_topmost(const struct set_fetch *fetch, const struct manifest_entry *file)
{
	for (size_t i = file->layer_count; i-- > 0;) {
		struct remote_set *set =
			&fetch->of_layer[id_list_find(fetch->layers, &file->layers[i]) -
					 fetch->layers->items];

		if (set->object.size > 0 && set->object.size <= MAX_SENT_WORKING_SET_BYTES) {
			set->owner = *file;
			set->owner.layer_count = i + 1;
			return;
		}
	}
}

int working_sets_fetch(const struct working_set_source *source, struct layerfs_store *store,
		       const struct manifest *manifest, const id_list *layers,
		       struct staging *staging, struct layerfs_error *err)
{
	struct set_fetch fetch = { source, store, layers, staging,
				   calloc(layers->count + 1, sizeof(struct remote_set)) };
	int ret = fetch.of_layer ? parallel_for(layers->count, PARALLEL_PROBES, probe, &fetch, err)
				 : error_no_memory(err);

	for (size_t i = 0; ret == 0 && i < manifest->entry_count; i++)
		choose_topmost(&fetch, &manifest->entries[i]);
	if (ret == 0)
		ret = parallel_for(layers->count, PARALLEL_DOWNLOADS, fetch_set, &fetch, err);
	free(fetch.of_layer);
	return ret;
}
