#include "fs/read.h"

#include "fs/cache/detector.h"
#include "fs/cache/prefetch.h"
#include "fs/daemon/connection.h"
#include "fs/report.h"
#include "fs/stuck_vcpu.h"
#include "support/io.h"

/* A failed read kills a VM, so a shortage of memory or descriptors is given time to pass. */
#define SHORTAGE_RETRIES 100
#define SHORTAGE_PAUSE_US 100000
/* Each stalled read has a thread. Past so many, only those that somebody waits for get one. */
#define MAX_STALLED_FOR_READAHEAD 128

/* A round trip to a remote costs more than the neighbours of a lone page. */
#define FETCH_AROUND_PAGES 16
#define SET_PAGES_A_FAULT 4

/* Readahead may be failed at no risk: the kernel then asks for each page that is really wanted. */
#define DECLINED (-EXFULL)

struct read {
	struct worker *worker;
	struct thread *thread;
	struct open_file *file;
	uint64_t offset;
	size_t len;
	bool fills_cache, is_readahead;
	struct read_mode mode;
	bool was_observed, is_unwanted;
	struct page_supplier *supplier; /* may be NULL */
	struct prefetch next;
};

static int read_checked(struct read *read, struct reader *reader, struct layerfs_error *err)
{
	const struct content *content = read->file->content;
	uint8_t *buffer = read->thread->buffer;
	int ret;

	reader_set_supplier(reader, read->supplier);
	ret = content->image
		      ? image_read(content->image, reader, buffer, read->len, read->offset, err)
		      : reader_read(reader, content->stack, buffer, read->len, read->offset, err);
	worker_collect_counts(read->worker, reader);
	return ret;
}

static bool is_worth_fetching(const struct read *read)
{
	if (read->file->reader == READER_WORKING_SET)
		return false;
	return !read->is_readahead || read->file->reader == READER_WARMING ||
	       threads_blocked() <= MAX_STALLED_FOR_READAHEAD;
}

/* The slow lane: this thread stays with the request for as long as the remote takes. */
static int read_remote(struct read *read, struct layerfs_error *err)
{
	const uint64_t page = read->offset / PAGE_BYTES;
	const struct page_range around = { page - page % FETCH_AROUND_PAGES, FETCH_AROUND_PAGES };
	CLEANUP(reader_freep) struct reader *reader = NULL;
	struct open_file *file = read->file;
	int ret;

	thread_will_block_for(read->thread, &file->last_remote_reader);
	file->has_used_remote = true;
	read->thread->slot->replays = 0; /* workers may come and go during an outage */
	if (!is_worth_fetching(read))
		return DECLINED;
	if (read->len <= PAGE_BYTES && read->fills_cache && !file->remote_has_failed)
		prefetch_from_remote(file->content, around, &read->mode);

	state_count(read->worker->state, COUNT_READS_DELAYED, 1);
	/* The page of the fault may be here, and must not wait out an outage for its neighbours. */
	read->mode.one_try = read->is_readahead && file->reader != READER_WARMING;
	ret = reader_new(&read->mode, &reader, err);
	if (ret == 0)
		ret = read_checked(read, reader, err);
	file->remote_has_failed = ret < 0;
	return ret == -EAGAIN ? DECLINED : ret;
}

/* Then few reads reach a layer's file, and reading that around them would be in vain. */
static bool set_is_nearly_right(const struct restore *restore)
{
	return restore->copy && restore->faults < restore->set.pages.count / SET_PAGES_A_FAULT;
}

/* Tells the detector and the restore, which learns from the reads that fill the cache. */
static void observe(struct read *read)
{
	struct worker *worker = read->worker;
	const struct mount_options *options = &worker->state->options;
	struct open_file *file = read->file;
	const uint64_t page = read->offset / PAGE_BYTES;
	const struct page_range pages = { page, pages_in(read->offset + read->len) - page };
	const bool is_first = !file->is_active || file->may_rejoin;
	struct pattern pattern = { .touched = pages };
	struct prefetch *next = &read->next;

	if (file->reader == READER_CLIENT)
		pattern = detect_pattern(file, options, pages, read->fills_cache);
	/* On advice, the kernel reads ahead even where a mount has turned that off. */
	read->is_unwanted =
		pattern.is_unwanted || (options->record && read->is_readahead && file->restore);
	read->mode.is_random = pattern.is_random || file->reader == READER_WORKING_SET;
	read->mode.ahead = pattern.ahead;
	next->scanned = file->handle->locator;
	next->window = pattern.window;
	next->probes_window = pattern.is_fault && file->restore;
	if (read->is_unwanted)
		pattern.touched.count = 0;
	if (read->fills_cache || options->record)
		next->restore = restore_note_read(worker, file, pattern.touched, pattern.is_fault);
	if (next->restore && options->prefetch && !options->record) {
		prefetch_note_read(worker, file, is_first, next);
		read->supplier = working_set_copy_supplier(next->restore->copy);
		if (file->reader == READER_CLIENT && set_is_nearly_right(next->restore))
			read->mode.is_random = false;
	}
}

static int read_data(struct read *read, struct layerfs_error *err)
{
	struct mount_state *state = read->worker->state;
	const enum reader_kind reader = read->file->reader;
	struct thread *thread = read->thread;
	const uint64_t started = now_ns();
	int ret;

	if (!TAKE_VALUE(read->was_observed, true))
		observe(read);
	if (read->is_unwanted)
		return DECLINED;
	ret = thread->reader ? 0 : reader_new(BLOB_NO_WAIT, &thread->reader, err);
	if (ret == 0) {
		reader_mode(thread->reader)->is_random = read->mode.is_random;
		ret = read_checked(read, thread->reader, err);
	}
	if (ret == -EAGAIN)
		ret = read_remote(read, err);

	if (ret == 0 && (reader == READER_WORKING_SET || reader == READER_WARMING))
		state_count(state, COUNT_PAGES_PREFETCHED, pages_in(read->len));
	if (reader == READER_WORKING_SET)
		return ret < 0 ? DECLINED : 0; /* whoever needs the page will hear why */
	if (ret != DECLINED) {
		state_count(state, COUNT_READS, 1);
		state_count(state, COUNT_BYTES_READ, ret == 0 ? read->len : 0);
		report_latency(read->worker, now_ns() - started);
	}
	return ret;
}

/*
 * Into the thread's buffer, always. Bytes that were just written are resident, and only those does
 * the kernel still take from a worker that is being killed.
 */
static ssize_t read_file(struct read *read, struct layerfs_error *err)
{
	const size_t room = read->worker->state->options.max_read;
	struct thread *thread = read->thread;
	struct open_file *file = read->file;
	const struct content *content;
	int ret;

	if (!file || read->len > room)
		return error_set(err, -EPROTO, "the kernel sent a read that it had not agreed to");
	if (!thread->buffer && !(thread->buffer = aligned_alloc(PAGE_BYTES, room)))
		return error_no_memory(err);
	if (!file->content && file->handle->locator.key.kind != NODE_STATUS)
		thread_will_block(thread);
	if (key_is_report(&file->handle->locator.key))
		return report_read(read->worker, file, (char *)thread->buffer, read->len,
				   read->offset, &thread->mode, err);

	ret = open_file_content(file, &read->worker->contents, &content, &thread->mode, err);
	if (ret < 0 || read->offset >= content->measures.size)
		return ret;
	read->len = MIN(read->len, content->measures.size - read->offset);
	if (content_is_data(content))
		ret = read_data(read, err);
	else if (content->manifest)
		memcpy(thread->buffer, content->manifest->text + read->offset, read->len);
	else
		lines_read(&content->lines, (char *)thread->buffer, read->len, read->offset);
	return ret < 0 ? ret : (ssize_t)read->len;
}

static bool is_shortage(ssize_t code)
{
	return code == -ENOMEM || code == -EMFILE || code == -ENFILE;
}

static void note_failure(const struct read *read, int code, const struct layerfs_error *err)
{
	thread_will_block(read->thread);
	if (code != -ECANCELED && read->fills_cache && !read->is_readahead &&
	    stuck_vcpu_note_failure(&read->thread->slot->request.header, read->offset, err))
		state_count(read->worker->state, COUNT_FAILURES, 1);
	else
		worker_fail(read->worker, code == -ENOENT ? -EIO : code, err);
}

void read_answer(struct worker *worker, struct thread *thread)
{
	const struct fuse_in_header *header = &thread->slot->request.header;
	struct read read = {
		.worker = worker, .thread = thread, .mode = thread->mode, .next.thread = thread
	};
	struct fuse_read_in request;
	struct layerfs_error err;
	ssize_t len;

	memcpy(&request, thread->slot->request.bytes + sizeof(*header), sizeof(request));
	read.file = handles_find(&worker->handles, request.fh);
	read.offset = request.offset;
	read.len = request.size;
	read.fills_cache = !(request.read_flags & FUSE_READ_LOCKOWNER);
	read.is_readahead = read.fills_cache && request.size > (uint32_t)getpagesize();

	len = read_file(&read, &err);
	for (int i = 0; is_shortage(len) && i < SHORTAGE_RETRIES && !thread->abandoned; i++) {
		thread_will_block(thread);
		usleep(SHORTAGE_PAUSE_US);
		len = read_file(&read, &err);
	}
	if (len == DECLINED)
		state_count(worker->state, COUNT_READAHEADS_DECLINED, 1);
	else if (len < 0)
		note_failure(&read, (int)len, &err);
	if (len < 0)
		read.next.window.count = 0;
	connection_reply(worker->state->device_fd, header->unique, len < 0 ? -EIO : 0,
			 thread->buffer, (size_t)len);
	prefetch_run(worker, &read.next);
}
