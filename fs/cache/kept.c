#include "fs/cache/kept.h"

#include <search.h>
#include <sys/mman.h>
#include <sys/queue.h>

#include "support/bytes.h"
#include "support/io.h"

#define MAX_IDLE_NS (300 * 1000000000ULL)
/* Each is a mapping, of which a process may have only so many. */
#define MAX_LAYERS 16384

enum page_state {
	UNSEEN,
	SEEN,
	KEPT
};

struct kept_layer {
	struct layerfs_id id;
	size_t users;
	uint64_t used_at;
	TAILQ_ENTRY(kept_layer) link;

	pthread_rwlock_t lock;
	size_t mapped;
	uint8_t *pages, *states; /* by data page */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *by_id;
static size_t layer_count;
static TAILQ_HEAD(, kept_layer) layers = TAILQ_HEAD_INITIALIZER(layers); /* oldest first */

static void layer_free(struct kept_layer *kept)
{
	munmap(kept->pages, kept->mapped);
	free(kept);
}

/* Hold the lock. */
static struct kept_layer *add(const struct layer *layer)
{
	/* On a host with larger pages too, the states share none with what may be taken back. */
	const size_t unit = (size_t)getpagesize(), count = layer->index.data_pages;
	const size_t states_at = div_round_up(count * PAGE_BYTES, unit) * unit;
	struct kept_layer *kept = layer_count < MAX_LAYERS ? malloc(sizeof(*kept)) : NULL;

	if (!kept)
		return NULL;
	*kept = (struct kept_layer){ .id = layer->id,
				     .lock = PTHREAD_RWLOCK_INITIALIZER,
				     .mapped = states_at + count };
	kept->pages = mmap(NULL, kept->mapped, PROT_READ | PROT_WRITE,
			   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (kept->pages == MAP_FAILED || !tsearch(kept, &by_id, id_compare)) {
		layer_free(kept);
		return NULL;
	}
	kept->states = kept->pages + states_at;
	madvise(kept->pages, kept->mapped, MADV_NOHUGEPAGE);
	madvise(kept->pages, kept->mapped, MADV_DONTDUMP);
	layer_count++;
	return kept;
}

static struct kept_layer *kept_get(const struct layer *layer)
{
	LOCK_SCOPE(&lock);
	struct kept_layer **found = tfind(&layer->id, &by_id, id_compare);
	struct kept_layer *kept = found ? *found : add(layer);

	if (!kept)
		return NULL;
	if (found)
		TAILQ_REMOVE(&layers, kept, link);
	TAILQ_INSERT_TAIL(&layers, kept, link);
	kept->used_at = now_ns();
	kept->users++;
	return kept;
}

static void kept_put(struct kept_layer *kept)
{
	LOCK_SCOPE(&lock);

	kept->users--;
}
DEFINE_CLEANUP(struct kept_layer *, kept_put)

static struct kept_layer *take_expired(void)
{
	LOCK_SCOPE(&lock);
	struct kept_layer *oldest = TAILQ_FIRST(&layers);

	if (!oldest || oldest->users > 0 || now_ns() - oldest->used_at < MAX_IDLE_NS)
		return NULL;
	TAILQ_REMOVE(&layers, oldest, link);
	tdelete(oldest, &by_id, id_compare);
	layer_count--;
	return oldest;
}

void kept_expire(void)
{
	for (struct kept_layer *expired; (expired = take_expired());)
		layer_free(expired);
}

/*
 * A page that was taken back reads as zeros until it is written again. So the copy is whole if a
 * word that is not zero in it is still there afterwards.
 */
static bool copy_out(uint8_t *to, const uint8_t *page)
{
	memcpy(to, page, PAGE_BYTES);
	__sync_synchronize();
	for (size_t at = 0; at < PAGE_BYTES; at += sizeof(uint64_t))
		if (load_le(to + at, sizeof(uint64_t)))
			return *(const volatile uint64_t *)(page + at);
	return false;
}

/* Pages in a row that are all zeros, with a NULL @layer, or all of that layer. */
struct piece {
	const struct layer *layer;
	uint64_t data_page, count;
};

static struct piece piece_at(const struct stack *stack, uint64_t page, uint64_t most)
{
	const size_t position = stack_find(stack, page);
	const struct stack_run *run = position < stack->run_count ? &stack->runs[position] : NULL;

	if (!run || run->page > page)
		return (struct piece){ .count = run ? MIN(most, run->page - page) : most };
	return (struct piece){ run->kind == EXTENT_ZERO ? NULL : stack_run_source(stack, run),
			       run->data_page + (page - run->page),
			       MIN(most, run->page + run->count - page) };
}

static void read_piece(struct piece piece, uint8_t *buf, bool *is_missing)
{
	CLEANUP(kept_putp) struct kept_layer *kept = piece.layer ? kept_get(piece.layer) : NULL;

	memset(is_missing, piece.layer != NULL, piece.count);
	if (!piece.layer)
		memset(buf, 0, piece.count * PAGE_BYTES);
	if (!kept)
		return;
	pthread_rwlock_rdlock(&kept->lock);
	for (uint64_t i = 0, page = piece.data_page; i < piece.count; i++, page++)
		is_missing[i] = kept->states[page] != KEPT ||
				!copy_out(buf + i * PAGE_BYTES, kept->pages + page * PAGE_BYTES);
	pthread_rwlock_unlock(&kept->lock);
}

void kept_read(const struct stack *stack, struct page_range pages, uint8_t *buf, bool *is_missing)
{
	for (uint64_t done = 0; done < pages.count;) {
		const struct piece piece = piece_at(stack, pages.page + done, pages.count - done);

		read_piece(piece, buf + done * PAGE_BYTES, is_missing + done);
		done += piece.count;
	}
}

static void add_piece(struct piece piece, const uint8_t *buf, bool is_scan)
{
	CLEANUP(kept_putp) struct kept_layer *kept = piece.layer ? kept_get(piece.layer) : NULL;
	const size_t start = piece.data_page * PAGE_BYTES, len = piece.count * PAGE_BYTES;
	const size_t before = start % (size_t)getpagesize();
	uint8_t *states;

	if (!kept)
		return;
	states = kept->states + piece.data_page;
	pthread_rwlock_wrlock(&kept->lock);
	if (is_scan && memchr(states, UNSEEN, piece.count)) {
		for (uint64_t i = 0; i < piece.count; i++)
			states[i] = MAX(states[i], SEEN);
	} else if (madvise(kept->pages + start - before, before + len, MADV_POPULATE_WRITE) == 0) {
		memcpy(kept->pages + start, buf, len);
		memset(states, KEPT, piece.count);
		madvise(kept->pages + start - before, before + len, MADV_FREE);
	}
	pthread_rwlock_unlock(&kept->lock);
}

void kept_add(const struct stack *stack, struct page_range pages, const uint8_t *buf, bool is_scan)
{
	for (uint64_t done = 0; done < pages.count;) {
		const struct piece piece = piece_at(stack, pages.page + done, pages.count - done);

		add_piece(piece, buf + done * PAGE_BYTES, is_scan);
		done += piece.count;
	}
}
