/* A range of bytes that is loaded into private memory a block at a time, as it is read. */
#pragma once

#include <pthread.h>

#include <layerfs/common.h>

/* Thread-safe. No lock is held while a block loads, so a stalled load delays nobody else. */
struct block_cache {
	uint64_t size;
	size_t block_bytes;
	pthread_mutex_t lock;
	uint8_t **blocks;
	size_t resident, next_to_evict;
};

typedef int block_loader(void *context, void *block, size_t len, uint64_t offset,
			 struct layerfs_error *err);

void block_cache_init(struct block_cache *cache, uint64_t size, size_t block_bytes);
/* Also for a cache that is all zeros. */
void block_cache_destroy(struct block_cache *cache);

int block_cache_read(struct block_cache *cache, block_loader *load, void *context, void *buf,
		     size_t len, uint64_t offset, struct layerfs_error *err);
