#include "layers/read/burst.h"

#include <fcntl.h>
#include <time.h>

#include "support/cleanup.h"
#include "support/io.h"
#include "support/macros.h"
#include "support/thread.h"

#define PERIOD_NS 1000000000ULL
#define CHUNK_BYTES (2 * MIB)
/* The kernel reads only so much for one piece of advice, on most disks. */
#define ADVICE_BYTES (512 * KIB)
/* This bounds the cache and the descriptors that bursts take. */
#define MAX_CHUNKS 72
/* Past so many, a new chunk pushes the oldest out, and so is only for a burst that uses them well.
 */
#define KEPT_CHUNKS 64
#define READS_FOR_EACH_CHUNK 8

/* A ring. From @dropped to @started the chunks are cached, and from there to @added they wait. */
static struct {
	pthread_mutex_t lock;
	pthread_cond_t changed;
	bool has_thread;
	size_t dropped, started, added;
	struct chunk {
		int fd; /* its own */
		uint64_t offset, added_at;
	} chunks[MAX_CHUNKS];
} ring = { .lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER };

/* Waits for the next chunk to read, or else to drop. */
static struct chunk next_chunk(bool *is_over)
{
	LOCK_SCOPE(&ring.lock);

	for (*is_over = false; ring.started == ring.added;) {
		const struct chunk *oldest = &ring.chunks[ring.dropped % MAX_CHUNKS];
		uint64_t end = oldest->added_at + PERIOD_NS;
		const struct timespec until = { (time_t)(end / 1000000000),
						(long)(end % 1000000000) };

		if (ring.dropped == ring.started) {
			pthread_cond_wait(&ring.changed, &ring.lock);
		} else if (ring.added - ring.dropped > KEPT_CHUNKS ||
			   pthread_cond_clockwait(&ring.changed, &ring.lock, CLOCK_MONOTONIC,
						  &until)) {
			*is_over = true;
			return ring.chunks[ring.dropped++ % MAX_CHUNKS];
		}
	}
	return ring.chunks[ring.started++ % MAX_CHUNKS];
}

static void *tend_chunks(void *unused)
{
	for (;;) {
		bool is_over;
		struct chunk chunk = next_chunk(&is_over);

		for (size_t at = 0; !is_over && at < CHUNK_BYTES; at += ADVICE_BYTES)
			posix_fadvise(chunk.fd, (off_t)(chunk.offset + at), ADVICE_BYTES,
				      POSIX_FADV_WILLNEED);
		if (is_over) {
			posix_fadvise(chunk.fd, (off_t)chunk.offset, CHUNK_BYTES,
				      POSIX_FADV_DONTNEED);
			close(chunk.fd);
		}
	}
	return unused;
}

static bool add_chunk(int fd, uint64_t offset, bool may_push_out)
{
	LOCK_SCOPE(&ring.lock);
	pthread_t thread;

	if (!ring.has_thread)
		ring.has_thread = thread_start(&thread, tend_chunks, NULL) == 0;
	if (!ring.has_thread ||
	    ring.added - ring.dropped >= (may_push_out ? MAX_CHUNKS : KEPT_CHUNKS))
		return false;
	fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);
	if (fd < 0)
		return false;
	ring.chunks[ring.added++ % MAX_CHUNKS] = (struct chunk){ fd, offset, now_ns() };
	pthread_cond_signal(&ring.changed);
	return true;
}

bool burst_note(struct burst *burst, int fd, uint64_t offset)
{
	uint64_t now = now_ns(), number = offset / CHUNK_BYTES;
	_Atomic uint64_t *remembered = &burst->chunks[number % BURST_REMEMBERED_CHUNKS];

	if (now - burst->period > PERIOD_NS) {
		burst->period = now;
		burst->reads = burst->chunks_added = 0;
		for (size_t i = 0; i < BURST_REMEMBERED_CHUNKS; i++)
			burst->chunks[i] = 0;
	}
	burst->reads++;
	if (*remembered != number + 1 &&
	    add_chunk(fd, number * CHUNK_BYTES,
		      burst->reads >= burst->chunks_added * READS_FOR_EACH_CHUNK)) {
		*remembered = number + 1;
		burst->chunks_added++;
	}
	return *remembered == number + 1;
}
