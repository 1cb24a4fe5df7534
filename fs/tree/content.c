#include "fs/tree/content.h"

#include <search.h>
#include <time.h>

#include "layers/records/image_record.h"
#include "support/bytes.h"
#include "support/io.h"

#define MAX_IDLE 32
#define MAX_IDLE_NS 5000000000ULL
#define BLOCK_BYTES 512

int contents_init(struct contents *contents, struct layerfs_store *store, struct tenant *tenant,
		  struct layerfs_error *err)
{
	*contents = (struct contents){
		.store = store,
		.masks = tenant ? masks_new(store, tenant) : NULL,
		.lock = PTHREAD_MUTEX_INITIALIZER,
		.load_ended = PTHREAD_COND_INITIALIZER,
	};
	TAILQ_INIT(&contents->loading);
	TAILQ_INIT(&contents->idle);
	return tenant && !contents->masks ? error_no_memory(err) : 0;
}

static void content_free(struct content *content)
{
	lines_free(&content->lines);
	image_free(content->image);
	content_put(content->file);
	stack_free(content->stack);
	layer_unref(content->layer);
	manifest_free(content->manifest);
	free(content);
}
DEFINE_CLEANUP(struct content *, content_free)

static struct content *take_expired(struct contents *contents)
{
	LOCK_SCOPE(&contents->lock);
	struct content *oldest = TAILQ_FIRST(&contents->idle);

	if (!oldest ||
	    (contents->idle_count <= MAX_IDLE && now_ns() - oldest->idle_since < MAX_IDLE_NS))
		return NULL;
	TAILQ_REMOVE(&contents->idle, oldest, link);
	contents->idle_count--;
	tdelete(oldest, &contents->by_key, key_compare);
	return oldest;
}

void contents_expire(struct contents *contents)
{
	struct content *expired;

	while ((expired = take_expired(contents)))
		content_free(expired);
}

void content_put(struct content *content)
{
	struct contents *contents = content ? content->cache : NULL;

	if (!content)
		return;
	pthread_mutex_lock(&contents->lock);
	if (--content->users == 0) {
		content->idle_since = now_ns();
		TAILQ_INSERT_TAIL(&contents->idle, content, link);
		contents->idle_count++;
	}
	pthread_mutex_unlock(&contents->lock);
	contents_expire(contents);
}

static int load_image(struct content *content, const struct manifest *manifest,
		      const struct read_mode *mode, struct layerfs_error *err)
{
	CLEANUP(image_record_destroy) struct image_record record = { 0 };
	struct origin file = { .kind = ORIGIN_SNAPSHOT, .id = manifest->id };
	int ret = image_record_load(&record, content->cache->store, manifest, err);

	for (size_t i = 0; ret == 0 && i < record.trees.count; i++) {
		const struct image_tree *tree = &record.trees.items[i];

		if (!id_equal(&tree->id, &content->key.id))
			continue;
		file.entry = (uint32_t)(tree->file - manifest->entries);
		ret = content_get_file(content->cache, &file, &content->file, mode, err);
		if (ret < 0)
			return ret;
		return image_new(&tree->id, tree->leaves, content->file->stack, &content->image,
				 err);
	}
	return ret < 0 ? ret
		       : error_set(err, -ENOENT, "no image %s", id_hex(&content->key.id).text);
}

static int load_from_snapshot(struct content *content, const struct origin *origin,
			      const struct read_mode *mode, struct layerfs_error *err)
{
	CLEANUP(content_putp) struct content *snapshot = NULL;
	struct contents *contents = content->cache;
	int ret;

	if (content->key.kind == NODE_MANIFEST)
		return manifest_load(contents->store, &origin->id, &content->manifest, err);
	ret = content_get_manifest(contents, &origin->id, &snapshot, err);
	if (ret < 0)
		return ret;
	if (content->key.kind == NODE_STACK)
		return stack_open(contents->store, &snapshot->manifest->entries[origin->entry],
				  &content->stack, mode, err);
	if (content->key.kind == NODE_IMAGE)
		return load_image(content, snapshot->manifest, mode, err);
	ret = content_get_file(contents, origin, &content->file, mode, err);
	return ret < 0 ? ret : lines_of_map(content->file->stack, &content->lines, err);
}

static int load_from_layer(struct content *content, const struct origin *origin,
			   const struct read_mode *mode, struct layerfs_error *err)
{
	enum layer_view view = content->key.kind == NODE_PAGES ? LAYER_PACKED : LAYER_FLAT;
	int ret = layer_open(content->cache->store, &origin->id, &content->layer, mode, err);

	if (ret < 0 || content->key.kind == NODE_LAYER)
		return ret;
	if (content->key.kind == NODE_EXTENTS)
		return lines_of_extents(content->layer, &content->lines, err);
	ret = stack_of_layer(content->layer, view, &content->stack, err);
	if (ret < 0 || !key_mask(&content->key))
		return ret;
	return mask_apply(content->cache->masks, key_mask(&content->key), content->stack, mode,
			  err);
}

uint64_t content_seek(const struct content *content, uint64_t offset, bool hole)
{
	uint64_t page = offset / PAGE_BYTES;

	if (content->image)
		return image_seek(content->image, offset, hole);
	if (!content->stack)
		return hole ? content->measures.size : offset;
	page = hole ? stack_next_hole(content->stack, page) : stack_next_data(content->stack, page);
	return MAX(offset, MIN(page * PAGE_BYTES, content->stack->length));
}

static struct measures measure_image(const struct image *image, uint64_t size)
{
	uint64_t data = 0;

	for (uint64_t start, end = 0; end < size; data += end - start) {
		start = image_seek(image, end, false);
		end = image_seek(image, start, true);
	}
	return (struct measures){ size, div_round_up(data, BLOCK_BYTES) };
}

static struct measures measure(const struct content *content)
{
	uint64_t size = content->manifest ? content->manifest->text_len : content->lines.size;

	if (content->image)
		return measure_image(content->image, content->file->stack->length);
	if (content->stack)
		return (struct measures){ content->stack->length,
					  content->stack->data_pages * (PAGE_BYTES / BLOCK_BYTES) };
	return (struct measures){ size, div_round_up(size, BLOCK_BYTES) };
}

/* Hold the lock. */
static struct content *use(struct content *content)
{
	if (content->users++ == 0) {
		TAILQ_REMOVE(&content->cache->idle, content, link);
		content->cache->idle_count--;
	}
	return content;
}

struct content *content_ref(struct content *content)
{
	LOCK_SCOPE(&content->cache->lock);

	return use(content);
}

static struct content *find(struct contents *contents, const struct node_key *key)
{
	LOCK_SCOPE(&contents->lock);
	struct content **found = tfind(key, &contents->by_key, key_compare);

	return found ? use(*found) : NULL;
}

/* Hold the lock. */
static bool is_loading(const struct contents *contents, const struct node_key *key)
{
	for (struct content *at = TAILQ_FIRST(&contents->loading); at; at = TAILQ_NEXT(at, link))
		if (key_compare(at, key) == 0)
			return true;
	return false;
}

/*
 * True if the caller is the first to load @content, and must call end_load(). Any other waits for
 * the first: after a failover, all readers of a file come at once.
 */
static bool begin_load(struct contents *contents, struct content *content,
		       const struct read_mode *mode)
{
	LOCK_SCOPE(&contents->lock);

	if (!is_loading(contents, &content->key)) {
		TAILQ_INSERT_TAIL(&contents->loading, content, link);
		return true;
	}
	while (is_loading(contents, &content->key) && !(mode->cancelled && *mode->cancelled))
		pthread_cond_timedwait(&contents->load_ended, &contents->lock,
				       &(struct timespec){ .tv_sec = time(NULL) + 2 });
	return false;
}

static void end_load(struct contents *contents, struct content *content)
{
	LOCK_SCOPE(&contents->lock);

	TAILQ_REMOVE(&contents->loading, content, link);
	pthread_cond_broadcast(&contents->load_ended);
}

/* Takes *@loaded, unless another thread was faster. */
static struct content *insert(struct contents *contents, struct content **loaded)
{
	LOCK_SCOPE(&contents->lock);
	struct content **found = tsearch(*loaded, &contents->by_key, key_compare);

	if (!found)
		return NULL;
	return *found == *loaded ? TAKE_PTR(*loaded) : use(*found);
}

/* Takes *@fresh, unless another thread was faster. */
static int load(struct content **fresh, const struct origin *origin, struct content **content,
		const struct read_mode *mode, struct layerfs_error *err)
{
	int ret = origin->kind == ORIGIN_LAYER ? load_from_layer(*fresh, origin, mode, err)
					       : load_from_snapshot(*fresh, origin, mode, err);

	if (ret < 0)
		return ret;
	(*fresh)->measures = measure(*fresh);
	*content = insert((*fresh)->cache, fresh);
	return *content ? 0 : error_no_memory(err);
}

int content_get(struct contents *contents, const struct locator *locator, struct content **content,
		const struct read_mode *mode, struct layerfs_error *err)
{
	CLEANUP(content_freep) struct content *loaded = NULL;
	struct node_key key = locator->key;
	struct content *first;
	int ret;

	/* Snapshots with one image may hold it in other layers, and a lease covers one's own. */
	if (key.kind == NODE_IMAGE)
		key.detail = load_le(locator->origin.id.bytes, sizeof(key.detail));
	*content = find(contents, &key);
	if (*content)
		return 0;
	loaded = malloc(sizeof(*loaded));
	if (!loaded)
		return error_no_memory(err);
	*loaded = (struct content){ .key = key, .cache = contents, .users = 1 };

	first = begin_load(contents, loaded, mode) ? loaded : NULL;
	/* If the first has failed, the others try side by side, and each learns the cause. */
	*content = find(contents, &key);
	/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
	ret = *content ? 0 : load(&loaded, &locator->origin, content, mode, err);
	if (first)
		end_load(contents, first);
	return ret;
}

int content_get_manifest(struct contents *contents, const struct layerfs_id *snapshot,
			 struct content **content, struct layerfs_error *err)
{
	const struct locator locator = locator_of(NODE_MANIFEST, snapshot, TOP_ENTRY);

	return content_get(contents, &locator, content, BLOB_WAIT, err);
}

int content_get_file(struct contents *contents, const struct origin *file, struct content **content,
		     const struct read_mode *mode, struct layerfs_error *err)
{
	CLEANUP(content_putp) struct content *snapshot = NULL;
	int ret = content_get_manifest(contents, &file->id, &snapshot, err);
	struct locator locator;

	if (ret < 0)
		return ret;
	if (file->entry >= snapshot->manifest->entry_count ||
	    snapshot->manifest->entries[file->entry].is_directory)
		return error_set(err, -ENOENT, "%s has no such file", id_hex(&file->id).text);
	locator = locator_of_file(snapshot->manifest, file->entry);
	return content_get(contents, &locator, content, mode, err);
}
