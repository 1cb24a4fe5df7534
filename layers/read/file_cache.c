#include "layers/read/file_cache.h"

#include <fcntl.h>
#include <time.h>

#include "support/io.h"
#include "support/thread.h"

#define DROP_BEHIND_BYTES MIB
#define PERIOD_NS 1000000000ULL
#define WINDOW_BYTES (2 * MIB)
/* The kernel reads only so much for one call, on most disks. */
#define ADVICE_BYTES (512 * KIB)
/* This bounds the cache and the descriptors that it takes. */
#define MAX_WINDOWS 72
/* Past so many, a new one pushes the oldest out, and so needs reads that use them well. */
#define KEPT_WINDOWS 64
#define READS_FOR_EACH_WINDOW 8

/* A ring. From @dropped to @started the windows are cached, and from there to @added they wait. */
static struct {
	pthread_mutex_t lock;
	pthread_cond_t changed;
	bool has_thread;
	size_t dropped, started, added;
	struct window {
		int fd; /* its own */
		uint64_t offset, added_at;
	} windows[MAX_WINDOWS];
} ring = { .lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER };

/* Waits for the next window to read, or else to drop. */
static struct window next_window(bool *is_over)
{
	LOCK_SCOPE(&ring.lock);

	for (*is_over = false; ring.started == ring.added;) {
		const struct window *oldest = &ring.windows[ring.dropped % MAX_WINDOWS];
		uint64_t end = oldest->added_at + PERIOD_NS;
		const struct timespec until = { (time_t)(end / 1000000000),
						(long)(end % 1000000000) };

		if (ring.dropped == ring.started) {
			pthread_cond_wait(&ring.changed, &ring.lock);
		} else if (ring.added - ring.dropped > KEPT_WINDOWS ||
			   pthread_cond_clockwait(&ring.changed, &ring.lock, CLOCK_MONOTONIC,
						  &until)) {
			*is_over = true;
			return ring.windows[ring.dropped++ % MAX_WINDOWS];
		}
	}
	return ring.windows[ring.started++ % MAX_WINDOWS];
}

static void *tend_windows(void *unused)
{
	for (;;) {
		bool is_over;
		struct window window = next_window(&is_over);

		for (size_t at = 0; !is_over && at < WINDOW_BYTES; at += ADVICE_BYTES)
			posix_fadvise(window.fd, (off_t)(window.offset + at), ADVICE_BYTES,
				      POSIX_FADV_WILLNEED);
		if (is_over) {
			posix_fadvise(window.fd, (off_t)window.offset, WINDOW_BYTES,
				      POSIX_FADV_DONTNEED);
			close(window.fd);
		}
	}
	return unused;
}

static bool add_window(int fd, uint64_t offset, bool may_push_out)
{
	LOCK_SCOPE(&ring.lock);
	pthread_t thread;

	if (!ring.has_thread)
		ring.has_thread = thread_start(&thread, tend_windows, NULL) == 0;
	if (!ring.has_thread ||
	    ring.added - ring.dropped >= (may_push_out ? MAX_WINDOWS : KEPT_WINDOWS))
		return false;
	fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);
	if (fd < 0)
		return false;
	ring.windows[ring.added++ % MAX_WINDOWS] = (struct window){ fd, offset, now_ns() };
	pthread_cond_signal(&ring.changed);
	return true;
}

bool file_cache_read_around(struct file_cache *cache, int fd, uint64_t offset)
{
	uint64_t now = now_ns(), number = offset / WINDOW_BYTES;
	_Atomic uint64_t *remembered = &cache->windows[number % REMEMBERED_WINDOWS];

	if (now - cache->period > PERIOD_NS) {
		cache->period = now;
		cache->reads = cache->windows_added = 0;
		for (size_t i = 0; i < REMEMBERED_WINDOWS; i++)
			cache->windows[i] = 0;
	}
	cache->reads++;
	if (*remembered != number + 1 &&
	    add_window(fd, number * WINDOW_BYTES,
		       cache->reads >= cache->windows_added * READS_FOR_EACH_WINDOW)) {
		*remembered = number + 1;
		cache->windows_added++;
	}
	return *remembered == number + 1;
}

void file_cache_drop_behind(struct file_cache *cache, const struct layerfs_store *store, int fd,
			    uint64_t end, size_t len)
{
	if (!store || !store->drops_behind ||
	    atomic_fetch_add(&cache->bytes_behind, len) + len < DROP_BEHIND_BYTES)
		return;
	cache->bytes_behind = 0;
	posix_fadvise(fd, 0, (off_t)end, POSIX_FADV_DONTNEED);
}

void file_cache_end(const struct layerfs_store *store, int fd)
{
	if (store && store->drops_behind && fd >= 0)
		posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
}
