#include "layers/lazy/lazy_blob.h"

#include <fcntl.h>

#include "layers/lazy/copy/chunk_writer.h"

struct lazy_blob {
	struct partial_blob copy;
	struct network *network;
	struct reverse_table reverse;
	size_t first_source;
	/* Until its first check has passed, no other thread knows it, and this does its reads. */
	struct fetch *trial;
};

static struct fetch begin(struct network *network, const struct layerfs_id *id,
			  const struct read_mode *mode)
{
	struct fetch fetch = fetch_begin(network, id, NULL);

	fetch.backoff.stops[STOP_THREAD] = mode->cancelled;
	fetch.ahead_pages = mode->ahead;
	return fetch;
}

struct fetch lazy_blob_fetch(const struct blob *blob, const struct read_mode *mode)
{
	struct lazy_blob *lazy = CONTAINER_OF(blob, struct lazy_blob, copy.blob);
	struct fetch fetch = begin(lazy->network, &lazy->copy.partial.id, mode);

	fetch.preference.first = lazy->first_source;
	fetch.reverse = &lazy->reverse;
	return fetch;
}

static int must_be_fetched(struct layerfs_error *err)
{
	return error_set(err, -EAGAIN, "it must be fetched first");
}

static int lazy_read(struct blob *blob, void *buf, size_t len, uint64_t offset,
		     const struct read_mode *mode, struct layerfs_error *err)
{
	struct lazy_blob *lazy = CONTAINER_OF(blob, struct lazy_blob, copy.blob);
	CLEANUP(partial_close) struct partial partial = partial_blob_use(&lazy->copy);
	const struct section range = { offset, len };
	struct fetch fetch;
	int ret;

	file_cache_drop_behind(&lazy->copy.cache, partial.store, partial.fd, offset + len, len);
	if (lazy->trial && !mode->no_wait && offset + len > LAYER_HEADER_BYTES)
		return fetch_read(lazy->trial, &partial, buf, range, err);
	ret = partial_read(&partial, buf, len, offset, err);
	if (ret != -EREMOTE)
		return ret;
	if (mode->no_wait)
		return must_be_fetched(err);
	fetch = lazy_blob_fetch(blob, mode);
	fetch.one_try = mode->one_try;
	if (fetch.one_try && fetch_is_failing(&fetch))
		return must_be_fetched(err);
	fetch_begin_read(&fetch);
	ret = fetch_read(&fetch, &partial, buf, range, err);
	fetch_end_read(&fetch, ret == REMOTE_AWAY || ret == -ETIMEDOUT);
	return ret == REMOTE_AWAY ? -EAGAIN : ret;
}

static void lazy_reject(struct blob *blob, uint64_t offset, uint64_t len)
{
	struct lazy_blob *lazy = CONTAINER_OF(blob, struct lazy_blob, copy.blob);
	CLEANUP(partial_close) struct partial partial = partial_blob_use(&lazy->copy);
	const struct section range = { offset, len };

	/* Other pages need the index and the tables, and the copy's may well be sound. */
	if (offset >= section_end(partial.header.frames)) {
		lazy->network->traffic.rejections += chunks_recheck(&partial, NULL, range);
	} else if (partial_has(&partial, range)) {
		partial_drop(&partial, range);
		lazy->network->traffic.rejections++;
	}
}

static void lazy_close(struct blob *blob)
{
	reverse_table_destroy(&CONTAINER_OF(blob, struct lazy_blob, copy.blob)->reverse);
	partial_blob_close(blob);
}

static const struct blob_ops lazy_ops = { lazy_read, lazy_reject, lazy_close };

const struct partial_blob *lazy_blob_copy(const struct blob *blob)
{
	return blob->is_lazy ? CONTAINER_OF(blob, struct partial_blob, blob) : NULL;
}

/* Takes @partial. @trial may be NULL. */
static int check_copy(struct network *network, struct partial *partial, struct fetch *trial,
		      struct blob_check *check, struct layerfs_error *err)
{
	struct lazy_blob *lazy = malloc(sizeof(*lazy));
	int ret;

	if (!lazy)
		return error_no_memory(err);
	*lazy = (struct lazy_blob){ .network = network,
				    .reverse = REVERSE_TABLE_EMPTY,
				    .trial = trial };
	partial_blob_init(&lazy->copy, &lazy_ops, partial);
	lazy->copy.blob.is_lazy = true;
	if (trial) {
		lazy->first_source = trial->preference.first;
		trial->reverse = &lazy->reverse;
	}
	ret = check->run(check, &lazy->copy.blob, err);
	if (ret == 0)
		lazy->trial = NULL;
	return ret;
}

/* A pull or an import may bring the whole file at any time, and that ends any wait. */
static int try_whole_file(struct layerfs_store *store, const struct layerfs_id *id,
			  struct blob_check *check, struct layerfs_error *err)
{
	return store_has(store, AREA_LAYERS, id) ? blob_try(blob_open_stored, store, id, check, err)
						 : -EBADMSG;
}

static int try_source(struct fetch *fetch, void *check, struct layerfs_error *err)
{
	CLEANUP(partial_close) struct partial partial = PARTIAL_CLOSED;
	int ret = try_whole_file(fetch->network->store, &fetch->layer, check, err);

	if (!is_damage(ret))
		return ret;
	return fetch_open(fetch, &partial, err)
		       ?: check_copy(fetch->network, &partial, fetch, check, err);
}

int lazy_blob_try(struct network *network, const struct layerfs_id *id,
		  const struct read_mode *mode, struct blob_check *check, struct layerfs_error *err)
{
	CLEANUP(partial_close) struct partial partial = PARTIAL_CLOSED;
	struct layerfs_store *store = network->store;
	struct fetch fetch;
	int ret;

	if (!partial_exists(store, id))
		return blob_try(blob_open_stored, store, id, check, err);
	/* Eviction goes by the origin's mtime, since its own reading changes the atime. */
	utimensat(store->area_fds[AREA_PARTIAL], id_hex(id).text, NULL, AT_SYMLINK_NOFOLLOW);
	ret = try_whole_file(store, id, check, err);
	if (is_damage(ret) && partial_open(store, id, &partial, NULL) == 0)
		ret = check_copy(network, &partial, NULL, check, err);
	if (!is_damage(ret))
		return ret;
	if (mode->no_wait || mode->one_try)
		return must_be_fetched(err);

	fetch = begin(network, id, mode);
	fetch_begin_read(&fetch);
	ret = fetch_until_right(&fetch, try_source, check, err);
	fetch_end_read(&fetch, ret == -EBADMSG || ret == -ETIMEDOUT);
	if (ret == -EBADMSG && !partial_exists(store, id))
		return blob_try(blob_open_stored, store, id, check, err);
	return ret;
}
