#include "layers/remote/remote_blob.h"

#define WINDOW_BYTES MIB
#define WINDOWS 32

struct window {
	pthread_mutex_t lock;
	struct layerfs_id layer; /* zero if it is empty */
	uint64_t offset;
	uint8_t *bytes;
};

struct window_cache {
	struct remote *remote;
	const struct backoff *policy;
	struct window windows[WINDOWS];
};

struct remote_blob {
	struct blob blob;
	struct window_cache *cache;
	struct remote_object object;
	struct layerfs_id layer;
	/* Each window is fetched once. A repeated page that leads back there costs only itself. */
	bool *was_fetched;
};

struct window_cache *window_cache_new(struct remote *remote, const struct backoff *policy)
{
	struct window_cache *cache = calloc(1, sizeof(*cache));

	if (!cache)
		return NULL;
	cache->remote = remote;
	cache->policy = policy;
	for (size_t i = 0; i < WINDOWS; i++)
		pthread_mutex_init(&cache->windows[i].lock, NULL);
	return cache;
}

void window_cache_free(struct window_cache *cache)
{
	for (size_t i = 0; cache && i < WINDOWS; i++)
		free(cache->windows[i].bytes);
	free(cache);
}

static int missing_is_damage(int ret, struct layerfs_error *err)
{
	return ret == -ENOENT ? error_context(err, -EBADMSG, "the remote lacks it") : ret;
}

struct destination {
	struct section range;
	uint8_t *buf;
};

static int take(void *context, uint64_t offset, const uint8_t *bytes, size_t len,
		struct layerfs_error *err)
{
	const struct destination *to = context;
	const uint64_t start = MAX(offset, to->range.offset);
	const uint64_t end = MIN(offset + len, to->range.offset + to->range.size);

	(void)err;
	if (start < end)
		memcpy(to->buf + (start - to->range.offset), bytes + (start - offset), end - start);
	return 0;
}

static int fetch(struct remote_blob *blob, struct destination to, struct layerfs_error *err)
{
	struct remote *remote = blob->cache->remote;
	struct range_read read = { &to.range, 1, blob->blob.size, take, .context = &to };

	return missing_is_damage(RETRY(try, blob->cache->policy, err,
				       remote->ops->read(remote, &blob->object, &read, try, err)),
				 err);
}

static int read_in_window(struct remote_blob *blob, struct destination to,
			  struct layerfs_error *err)
{
	const uint64_t number = to.range.offset / WINDOW_BYTES, start = number * WINDOW_BYTES;
	struct window *window = &blob->cache->windows[(blob->layer.bytes[0] + number) % WINDOWS];
	LOCK_SCOPE(&window->lock);

	if (!id_equal(&window->layer, &blob->layer) || window->offset != start) {
		const struct section whole = { start, MIN(WINDOW_BYTES, blob->blob.size - start) };
		int ret;

		if (TAKE_VALUE(blob->was_fetched[number], true))
			return fetch(blob, to, err);
		if (!window->bytes && !(window->bytes = malloc(WINDOW_BYTES)))
			return error_no_memory(err);
		window->layer = (struct layerfs_id){ 0 };
		ret = fetch(blob, (struct destination){ whole, window->bytes }, err);
		if (ret < 0)
			return ret;
		window->layer = blob->layer;
		window->offset = start;
	}
	memcpy(to.buf, window->bytes + (to.range.offset - start), to.range.size);
	return 0;
}

static int remote_blob_read(struct blob *base, void *buf, size_t len, uint64_t offset,
			    const struct read_mode *mode, struct layerfs_error *err)
{
	struct remote_blob *blob = CONTAINER_OF(base, struct remote_blob, blob);
	int ret = 0;

	(void)mode;
	if (offset > base->size || len > base->size - offset)
		return error_set(err, -EBADMSG, "the file is cut short");
	for (size_t done = 0, piece; ret == 0 && done < len; done += piece) {
		piece = MIN(len - done, WINDOW_BYTES - (offset + done) % WINDOW_BYTES);
		ret = read_in_window(
			blob,
			(struct destination){ { offset + done, piece }, (uint8_t *)buf + done },
			err);
	}
	return ret;
}

static void remote_blob_close(struct blob *base)
{
	struct remote_blob *blob = CONTAINER_OF(base, struct remote_blob, blob);

	free(blob->was_fetched);
	free(blob);
}

int remote_blob_open(struct window_cache *cache, const struct remote_object *object,
		     const struct layerfs_id *id, struct blob **out, struct layerfs_error *err)
{
	static const struct blob_ops ops = { remote_blob_read, .close = remote_blob_close };
	struct remote_blob opened = { .cache = cache, *object, .layer = *id }, *blob;
	int ret = RETRY(try, cache->policy, err,
			remote_find_layer(cache->remote, &opened.object, id, try, err));

	if (ret < 0)
		return missing_is_damage(ret, err);
	opened.blob = (struct blob){ &ops, .size = opened.object.size };
	opened.was_fetched = calloc(opened.blob.size / WINDOW_BYTES + 1, sizeof(bool));
	blob = opened.was_fetched ? malloc(sizeof(*blob)) : NULL;
	if (!blob) {
		free(opened.was_fetched);
		return error_no_memory(err);
	}
	*blob = opened;
	*out = &blob->blob;
	return 0;
}
