#include "layers/read/block_cache.h"

#include <string.h>

#include "support/cleanup.h"
#include "support/error.h"

/* For an index this is 256 MiB, the hashes of 32 GiB of data. */
#define MAX_RESIDENT_BLOCKS 128

void block_cache_init(struct block_cache *cache, uint64_t size, size_t block_bytes)
{
	*cache = (struct block_cache){
		.size = size,
		.block_bytes = block_bytes,
		.lock = PTHREAD_MUTEX_INITIALIZER,
	};
}

static size_t block_count(const struct block_cache *cache)
{
	return div_round_up(cache->size, cache->block_bytes);
}

void block_cache_destroy(struct block_cache *cache)
{
	for (size_t i = 0; cache->blocks && i < block_count(cache); i++)
		free(cache->blocks[i]);
	free(TAKE_PTR(cache->blocks));
}

static bool copy_if_resident(struct block_cache *cache, size_t number, size_t skip, void *buf,
			     size_t len)
{
	LOCK_SCOPE(&cache->lock);

	if (!cache->blocks || !cache->blocks[number])
		return false;
	memcpy(buf, cache->blocks[number] + skip, len);
	return true;
}

/* Takes *@block, unless another thread was faster or there is no memory to note it. */
static void keep(struct block_cache *cache, size_t number, uint8_t **block)
{
	LOCK_SCOPE(&cache->lock);

	if (!cache->blocks)
		cache->blocks = calloc(block_count(cache), sizeof(*cache->blocks));
	if (!cache->blocks || cache->blocks[number])
		return;
	while (cache->resident == MAX_RESIDENT_BLOCKS) {
		uint8_t **victim = &cache->blocks[cache->next_to_evict++ % block_count(cache)];

		cache->resident -= *victim != NULL;
		free(TAKE_PTR(*victim));
	}
	cache->blocks[number] = TAKE_PTR(*block);
	cache->resident++;
}

int block_cache_read(struct block_cache *cache, block_loader *load, void *context, void *buf,
		     size_t len, uint64_t offset, struct layerfs_error *err)
{
	if (offset > cache->size || len > cache->size - offset)
		return error_set(err, -EBADMSG, "a table is shorter than its index says");
	for (size_t done = 0; done < len;) {
		size_t number = (offset + done) / cache->block_bytes;
		size_t skip = (offset + done) % cache->block_bytes;
		size_t part = MIN(len - done, cache->block_bytes - skip);
		uint8_t *to = (uint8_t *)buf + done;

		if (!copy_if_resident(cache, number, skip, to, part)) {
			const uint64_t start = (uint64_t)number * cache->block_bytes;
			const size_t size = MIN(cache->block_bytes, cache->size - start);
			CLEANUP(freep) uint8_t *block = malloc(size);
			int ret = block ? load(context, block, size, start, err)
					: error_no_memory(err);

			if (ret < 0)
				return ret;
			memcpy(to, block + skip, part);
			keep(cache, number, &block);
		}
		done += part;
	}
	return 0;
}
