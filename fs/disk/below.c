#include "fs/disk/below.h"

#include "fs/cache/detector.h"
#include "fs/cache/kept.h"

/* They mostly share a frame, and are hashed side by side. */
#define AROUND_PAGES 8
#define FETCH_AROUND_PAGES 16

void below_open(struct below *below, struct worker *worker, const struct locator *locator,
		struct content *content, struct prefetch *next)
{
	const struct mount_options *options = &worker->state->options;

	below->worker = worker;
	below->handle.locator = *locator;
	below->file.handle = &below->handle;
	below->file.content = content_ref(content);
	below->was_read =
		calloc(pages_in(content->measures.size) / 64 + 1, sizeof(*below->was_read));
	if (!next || !(options->prefetch || options->record || !options->no_learning))
		return;
	next->restore = restore_note_open(worker, &below->file, 0);
	if (next->restore && options->prefetch && !options->record)
		prefetch_note_clone(worker, next);
}

void below_close(struct below *below)
{
	if (!below->worker)
		return;
	restore_note_close(below->worker, &below->file);
	content_put(below->file.content);
	free(below->was_read);
}

/* Like a fault, a page shows only the first time. Returns the restore, or NULL. */
static struct restore *note_read(struct below *below, const struct content *content,
				 struct page_range pages)
{
	bool is_new = false;

	if (content != below->file.content || !below->was_read)
		return NULL;
	for (uint64_t page = pages.page; page < pages.page + pages.count; page++) {
		const uint64_t bit = (uint64_t)1 << page % 64;

		if (!(below->was_read[page / 64] & bit)) {
			below->was_read[page / 64] |= bit;
			is_new = true;
		}
	}
	return is_new ? restore_note_read(below->worker, &below->file, pages, true) : NULL;
}

struct miss {
	struct below *below;
	struct thread *thread;
	const struct content *content;
	struct page_supplier *supplier; /* may be NULL */
	uint64_t ahead;			/* of a scan; else 0 */
};

static int read_and_keep(const struct miss *miss, struct reader *reader, struct page_range pages,
			 uint8_t *buf, struct layerfs_error *err)
{
	int ret;

	reader_set_supplier(reader, miss->supplier);
	ret = reader_read_pages(reader, miss->content->stack, buf, pages.page, pages.count, err);
	worker_collect_counts(miss->below->worker, reader);
	if (ret == 0)
		kept_add(miss->content->stack, pages, buf, miss->ahead > 0);
	return ret;
}

/* This thread stays with the request for as long as the remote takes. */
static int read_remote(const struct miss *miss, struct page_range pages, uint8_t *buf,
		       struct layerfs_error *err)
{
	const struct page_range around = { pages.page - pages.page % FETCH_AROUND_PAGES,
					   FETCH_AROUND_PAGES };
	CLEANUP(reader_freep) struct reader *reader = NULL;
	struct open_file *file = &miss->below->file;
	struct read_mode mode = miss->thread->mode;
	int ret;

	thread_will_block_for(miss->thread, &file->last_remote_reader);
	miss->thread->slot->replays = 0; /* workers may come and go during an outage */
	if (pages.count == 1 && !file->remote_has_failed)
		prefetch_from_remote(miss->content, around, &mode);
	state_count(miss->below->worker->state, COUNT_READS_DELAYED, 1);
	mode.ahead = miss->ahead;
	ret = reader_new(&mode, &reader, err) ?: read_and_keep(miss, reader, pages, buf, err);
	file->remote_has_failed = ret < 0;
	return ret;
}

/* A neighbour that is damaged or not here fails only this. */
static bool read_around(const struct miss *miss, struct page_range pages, uint8_t *buf)
{
	const uint64_t skipped = pages.page % AROUND_PAGES, first = pages.page - skipped;
	const uint64_t left = pages_in(miss->content->stack->length) - first;
	uint8_t around[AROUND_PAGES * PAGE_BYTES];

	if (skipped + pages.count > AROUND_PAGES ||
	    read_and_keep(miss, miss->thread->reader,
			  (struct page_range){ first, MIN(AROUND_PAGES, left) }, around, NULL) < 0)
		return false;
	memcpy(buf, around + skipped * PAGE_BYTES, pages.count * PAGE_BYTES);
	return true;
}

static int read_missing(const struct miss *miss, struct page_range pages, uint8_t *buf,
			struct layerfs_error *err)
{
	struct thread *thread = miss->thread;
	int ret = thread->reader ? 0 : reader_new(BLOB_NO_WAIT, &thread->reader, err);

	if (ret < 0)
		return ret;
	state_count(miss->below->worker->state, COUNT_READS_WAITED, 1);
	reader_mode(thread->reader)->is_random = miss->ahead == 0;
	if (miss->ahead == 0 && read_around(miss, pages, buf))
		return 0;
	ret = read_and_keep(miss, thread->reader, pages, buf, err);
	return ret == -EAGAIN ? read_remote(miss, pages, buf, err) : ret;
}

static int read_pages(const struct miss *miss, struct page_range pages, uint8_t *buf,
		      struct layerfs_error *err)
{
	bool is_missing[MAX_READ_PAGES];
	int ret = 0;

	kept_read(miss->content->stack, pages, buf, is_missing);
	for (uint64_t i = 0, end; ret == 0 && i < pages.count; i = end) {
		for (end = i + 1; end < pages.count && is_missing[end] == is_missing[i];)
			end++;
		if (is_missing[i])
			ret = read_missing(miss, (struct page_range){ pages.page + i, end - i },
					   buf + i * PAGE_BYTES, err);
	}
	return ret;
}

int below_read(struct below *below, struct thread *thread, const struct content *content,
	       uint8_t *buf, size_t len, uint64_t offset, struct layerfs_error *err)
{
	const struct page_range all = { offset / PAGE_BYTES,
					pages_in(offset + len) - offset / PAGE_BYTES };
	CLEANUP(restore_putp) struct restore *restore = note_read(below, content, all);
	const struct miss miss = {
		below, thread, content,
		restore && restore->was_loaded ? working_set_copy_supplier(restore->copy) : NULL,
		detect_pattern(&below->file, &below->worker->state->options, all, false).ahead
	};
	uint8_t page[PAGE_BYTES];
	int ret = 0;

	for (size_t done = 0, piece; ret == 0 && done < len; done += piece) {
		const uint64_t at = offset + done,
			       whole = at % PAGE_BYTES ? 0 : (len - done) / PAGE_BYTES;

		piece = whole ? whole * PAGE_BYTES : MIN(len - done, PAGE_BYTES - at % PAGE_BYTES);
		ret = read_pages(&miss, (struct page_range){ at / PAGE_BYTES, MAX(whole, 1) },
				 whole ? buf + done : page, err);
		if (ret == 0 && !whole)
			memcpy(buf + done, page + at % PAGE_BYTES, piece);
	}
	return ret;
}
