/*
 * The page cache of a layer's file. What the mount has served is there as pages, and need not be
 * there compressed too. Thread-safe.
 */
#pragma once

#include "layers/store/store.h"

#define REMEMBERED_WINDOWS 64

/* Of one open file. Start zeroed. */
struct file_cache {
	atomic_size_t bytes_behind;
	_Atomic uint64_t period, reads, windows_added;
	_Atomic uint64_t windows[REMEMBERED_WINDOWS];
};

/*
 * A guest that starts cold faults all over a layer, and would wait for the disk each time. This has
 * a thread read a large window around @offset, and drop it shortly afterwards. False if it does
 * not.
 */
bool file_cache_read_around(struct file_cache *cache, int fd, uint64_t offset);

/*
 * After a read of @len bytes up to @end, and before @fd is closed. They keep the kernel's
 * readahead, and do nothing unless the store's drops_behind is set. @store may be NULL.
 */
void file_cache_drop_behind(struct file_cache *cache, const struct layerfs_store *store, int fd,
			    uint64_t end, size_t len);
void file_cache_end(const struct layerfs_store *store, int fd);
