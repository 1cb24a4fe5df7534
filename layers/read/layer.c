#include "layers/read/layer.h"

#include <inttypes.h>
#include <search.h>

#include "layers/read/encoding.h"
#include "support/bytes.h"
#include "verify/terrapin.h"

#define EXTENTS_AT_ONCE ((size_t)256)

struct layer_state {
	struct layerfs_store *store; /* NULL for a layer outside of one */
	atomic_uint refs;	     /* falls to 0 only under the store's lock */
	struct terrapin_leaf *leaves;
	struct block_cache index;
	pthread_mutex_t lock; /* for @encoding */
	struct encoding *encoding;
};

struct encoding *layer_encoding(struct layer *layer)
{
	LOCK_SCOPE(&layer->state->lock);

	return layer->state->encoding ? encoding_ref(layer->state->encoding) : NULL;
}

/* Leaves the previous one in *@encoding. */
static void swap_encoding(struct layer *layer, struct encoding **encoding)
{
	LOCK_SCOPE(&layer->state->lock);
	struct encoding *previous = layer->state->encoding;

	layer->state->encoding = *encoding;
	*encoding = previous;
}

/* Else a source could make a reader fetch tables of any size. */
static int check_shape(struct layer *layer, const struct encoding *fresh, struct layerfs_error *err)
{
	CLEANUP(encoding_unrefp) struct encoding *known = layer_encoding(layer);

	if (known && (fresh->header.data_pages != known->header.data_pages ||
		      fresh->header.index.size != known->header.index.size))
		return error_set(err, -EBADMSG, "its header does not match its index");
	return 0;
}

struct encoding_check {
	struct blob_check of_blob;
	struct layer *layer;
	const struct read_mode *mode;
	int (*run)(struct encoding *encoding, void *context, struct layerfs_error *err);
	void *context;
	struct encoding *passed;
};

static int check_blob(struct blob_check *of_blob, struct blob *blob, struct layerfs_error *err)
{
	struct encoding_check *check = CONTAINER_OF(of_blob, struct encoding_check, of_blob);
	CLEANUP(encoding_unrefp) struct encoding *encoding = NULL;
	int ret = encoding_open(blob, &check->layer->id, check->mode, &encoding, err)
			  ?: check_shape(check->layer, encoding, err)
			  ?: check->run(encoding, check->context, err);

	if (ret == 0)
		check->passed = TAKE_PTR(encoding);
	return ret;
}

int layer_try_encodings(struct layer *layer, const struct read_mode *mode,
			int (*check)(struct encoding *encoding, void *context,
				     struct layerfs_error *err),
			void *context, struct layerfs_error *err)
{
	struct encoding_check other = { { check_blob }, layer, mode, check, .context = context };
	CLEANUP(encoding_unrefp) struct encoding *known = layer_encoding(layer);
	struct layerfs_store *store = layer->state->store;
	int ret = known ? check(known, context, err) : -EBADMSG;

	if (!is_damage(ret) || !store)
		return ret;
	ret = store->opener->try_copies(store->opener, store, &layer->id, mode, &other.of_blob,
					err);
	if (ret == 0)
		swap_encoding(layer, &other.passed);
	encoding_unref(other.passed);
	return ret;
}

struct index_read {
	struct layer *layer;
	const struct read_mode *mode;
	struct encoding *only; /* while the layer is being opened */

	/* The block that it is loading. */
	void *bytes;
	struct section block;
};

static int read_index_block(struct encoding *encoding, void *context, struct layerfs_error *err)
{
	const struct index_read *read = context;
	const uint64_t number = read->block.offset / TERRAPIN_BLOCK_BYTES;
	const uint64_t at = encoding->header.index.offset + read->block.offset;
	int ret = encoding_read(encoding, read->bytes, read->block.size, at, read->mode, err);

	if (ret < 0 || terrapin_block_matches(read->bytes, read->block.size,
					      &read->layer->state->leaves[number]))
		return ret;
	encoding_reject(encoding, at, read->block.size);
	return error_set(err, -EBADMSG, "block %" PRIu64 " of its index does not match its ID",
			 number);
}

static int load_index_block(void *context, void *bytes, size_t len, uint64_t offset,
			    struct layerfs_error *err)
{
	struct index_read *read = context;

	read->bytes = bytes;
	read->block = (struct section){ offset, len };
	return read->only
		       ? read_index_block(read->only, read, err)
		       : layer_try_encodings(read->layer, read->mode, read_index_block, read, err);
}

static int read_index(struct index_read *read, void *buf, size_t len, uint64_t offset,
		      struct layerfs_error *err)
{
	return block_cache_read(&read->layer->state->index, load_index_block, read, buf, len,
				offset, err);
}

int layer_page_hashes(struct layer *layer, uint64_t first, size_t count,
		      uint8_t (*hashes)[SHA256_BYTES], const struct read_mode *mode,
		      struct layerfs_error *err)
{
	int ret = read_index(&(struct index_read){ .layer = layer, .mode = mode }, hashes,
			     count * SHA256_BYTES, index_hash_offset(&layer->index, first), err);

	return ret < 0 ? error_context(err, ret, "layer %s", id_hex(&layer->id).text) : 0;
}

static int load_leaves(struct layer *layer, struct encoding *encoding, const struct read_mode *mode,
		       struct layerfs_error *err)
{
	const struct layer_header *header = &encoding->header;
	CLEANUP(freep) struct terrapin_leaf *leaves = malloc(header->leaves.size);
	int ret = leaves ? encoding_read(encoding, leaves, header->leaves.size,
					 header->leaves.offset, mode, err)
			 : error_no_memory(err);

	if (ret < 0)
		return ret;
	if (!terrapin_leaves_match(leaves, header->index.size, &layer->id)) {
		encoding_reject(encoding, header->leaves.offset, header->leaves.size);
		return error_set(err, -EBADMSG, "its index's tree does not match its ID");
	}
	layer->state->leaves = TAKE_PTR(leaves);
	block_cache_init(&layer->state->index, header->index.size, TERRAPIN_BLOCK_BYTES);
	return 0;
}

/* @pages counts the pages of each kind so far. */
static int parse_extent(const struct layer *layer, const uint8_t *bytes,
			const struct extent *previous, uint64_t *pages, struct extent *extent,
			struct layerfs_error *err)
{
	int ret = extent_decode(bytes, pages_in(layer->index.length), extent, err);

	if (ret < 0)
		return ret;
	if (previous && extent->page < previous->page + previous->count)
		return error_set(err, -EBADMSG, "its extents overlap or are out of order");
	if (previous && extent_continues(previous, extent))
		return error_set(err, -EBADMSG, "two of its extents should be one");
	if (extent->kind == EXTENT_DATA)
		extent->source = pages[EXTENT_DATA];
	pages[extent->kind] += extent->count;
	return 0;
}

static int load_extents(struct layer *layer, struct index_read *read, struct layerfs_error *err)
{
	CLEANUP(array_freep) ARRAY(struct extent) extents = { 0 };
	uint64_t pages[EXTENT_COPY + 1] = { 0 };
	uint8_t bytes[EXTENTS_AT_ONCE * EXTENT_BYTES];

	/* The array grows with what has been checked, not with what the count promises. */
	while (extents.count < layer->index.extent_count) {
		size_t count = MIN(EXTENTS_AT_ONCE, layer->index.extent_count - extents.count);
		int ret = read_index(read, bytes, count * EXTENT_BYTES,
				     INDEX_HEADER_BYTES + extents.count * EXTENT_BYTES, err);

		if (ret == 0 && array_reserve(&extents, count) < 0)
			ret = error_no_memory(err);
		for (size_t i = 0; ret == 0 && i < count; i++) {
			struct extent *extent = &extents.items[extents.count++];

			ret = parse_extent(layer, bytes + i * EXTENT_BYTES,
					   extents.count > 1 ? extent - 1 : NULL, pages, extent,
					   err);
		}
		if (ret < 0)
			return ret;
	}
	if (pages[EXTENT_DATA] != layer->index.data_pages)
		return error_set(err, -EBADMSG, "its extents do not match its count of data pages");
	if ((pages[EXTENT_COPY] == 0) != bytes_are_zero(&layer->index.base, sizeof(layer->id)))
		return error_set(err, -EBADMSG,
				 "it must name a base if, and only if, it has copies");
	layer->zero_pages = pages[EXTENT_ZERO];
	layer->copy_pages = pages[EXTENT_COPY];
	layer->extents = TAKE_PTR(extents.items);
	return 0;
}

static int load_index(struct encoding *encoding, void *context, struct layerfs_error *err)
{
	struct index_read *read = context;
	struct layer *layer = read->layer;
	uint8_t bytes[INDEX_HEADER_BYTES];
	int ret;

	/* Of an attempt that failed. */
	free(TAKE_PTR(layer->state->leaves));
	block_cache_destroy(&layer->state->index);

	read->only = encoding;
	ret = load_leaves(layer, encoding, read->mode, err);
	if (ret == 0)
		ret = read_index(read, bytes, sizeof(bytes), 0, err);
	if (ret == 0)
		ret = index_header_decode(bytes, encoding->header.index.size, &layer->index, err);
	if (ret == 0 && layer->index.data_pages != encoding->header.data_pages)
		ret = error_set(err, -EBADMSG, "its header does not match its index");
	return ret < 0 ? ret : load_extents(layer, read, err);
}

static void layer_free(struct layer *layer)
{
	encoding_unref(layer->state->encoding);
	block_cache_destroy(&layer->state->index);
	free(layer->state->leaves);
	free(layer->extents);
	free(layer);
}

/* Takes @encoding, which is NULL for a layer in a @store. */
static int layer_load(struct layerfs_store *store, const struct layerfs_id *id,
		      struct encoding *encoding, struct layer **out, const struct read_mode *mode,
		      struct layerfs_error *err)
{
	struct layer *layer = calloc(1, sizeof(*layer) + sizeof(*layer->state));
	int ret;

	if (!layer) {
		encoding_unref(encoding);
		return error_no_memory(err);
	}
	layer->id = *id;
	layer->state = (struct layer_state *)(layer + 1);
	*layer->state = (struct layer_state){
		.store = store, .refs = 1, .lock = PTHREAD_MUTEX_INITIALIZER, .encoding = encoding
	};
	ret = layer_try_encodings(layer, mode, load_index,
				  &(struct index_read){ .layer = layer, .mode = mode }, err);
	if (ret < 0) {
		layer_free(layer);
		return error_context(err, ret, "layer %s", id_hex(id).text);
	}
	*out = layer;
	return 0;
}

/* A layer begins with its ID, so the store's tree compares layers and IDs alike. */
static struct layer *find_open(struct layerfs_store *store, const struct layerfs_id *id)
{
	LOCK_SCOPE(&store->layers_lock);
	struct layer **found = tfind(id, &store->open_layers, id_compare);

	return found ? layer_ref(*found) : NULL;
}

/* Returns @layer, or the one that another thread opened meanwhile. */
static struct layer *add_open(struct layerfs_store *store, struct layer *layer)
{
	LOCK_SCOPE(&store->layers_lock);
	struct layer **found = tsearch(layer, &store->open_layers, id_compare);

	if (found && *found == layer)
		return layer;
	layer_free(layer);
	return found ? layer_ref(*found) : NULL;
}

int layer_open(struct layerfs_store *store, const struct layerfs_id *id, struct layer **out,
	       const struct read_mode *mode, struct layerfs_error *err)
{
	struct layer *layer = find_open(store, id);

	if (!layer) {
		int ret = layer_load(store, id, NULL, &layer, mode, err);

		if (ret < 0)
			return ret;
		layer = add_open(store, layer);
		if (!layer)
			return error_no_memory(err);
	}
	*out = layer;
	return 0;
}

int layer_open_blob(struct blob *blob, const struct layerfs_id *id, struct layer **layer,
		    struct layerfs_error *err)
{
	struct encoding *encoding;
	int ret = encoding_open(blob, id, BLOB_WAIT, &encoding, err);

	if (ret < 0)
		return error_context(err, ret, "layer %s", id_hex(id).text);
	return layer_load(NULL, id, encoding, layer, BLOB_WAIT, err);
}

struct layer *layer_ref(struct layer *layer)
{
	layer->state->refs++;
	return layer;
}

static bool drop_reference(struct layerfs_store *store, struct layer *layer)
{
	LOCK_SCOPE(&store->layers_lock);

	if (--layer->state->refs > 0)
		return false;
	tdelete(layer, &store->open_layers, id_compare);
	return true;
}

void layer_unref(struct layer *layer)
{
	if (layer && (layer->state->store ? drop_reference(layer->state->store, layer)
					  : --layer->state->refs == 0))
		layer_free(layer);
}

struct layer_header layer_stored_header(struct layer *layer)
{
	LOCK_SCOPE(&layer->state->lock);

	return layer->state->encoding->header;
}

static int compare_page(const void *key, const void *item)
{
	const struct extent *extent = item;
	uint64_t page = *(const uint64_t *)key;

	return page < extent->page ? -1 : page >= extent->page + extent->count;
}

const struct extent *layer_find_extent(const struct layer *layer, uint64_t page)
{
	if (layer->index.extent_count == 0)
		return NULL;
	return bsearch(&page, layer->extents, layer->index.extent_count, sizeof(*layer->extents),
		       compare_page);
}
