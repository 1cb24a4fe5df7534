#include "fs/read.h"

#include "fs/cache/ask.h"
#include "fs/cache/copies.h"
#include "fs/cache/prefetch.h"
#include "fs/cache/readahead.h"
#include "fs/cache/record.h"
#include "fs/daemon/connection.h"
#include "fs/report.h"
#include "fs/stuck_vcpu.h"
#include "layers/read/burst.h"
#include "support/io.h"

/* A failed read kills a VM, so a shortage of memory or descriptors is given time to pass. */
#define SHORTAGE_RETRIES 100
#define SHORTAGE_PAUSE_US 100000
/* Each stalled read has a thread. Past so many, only those that somebody waits for get one. */
#define MAX_STALLED_FOR_READAHEAD 128

/* Readahead may be failed at no risk: the kernel then asks for each page that is really wanted. */
#define DECLINED (-EXFULL)

static bool fills_cache(const struct fuse_read_in *request)
{
	return !(request->read_flags & FUSE_READ_LOCKOWNER);
}

static bool is_readahead(const struct fuse_read_in *request)
{
	return fills_cache(request) && request->size > (uint32_t)getpagesize();
}

static int read_checked(struct worker *worker, struct thread *thread, struct reader *reader,
			const struct content *content, size_t len, uint64_t offset,
			struct layerfs_error *err)
{
	int ret = content->image
			  ? image_read(content->image, reader, thread->buffer, len, offset, err)
			  : reader_read(reader, content->stack, thread->buffer, len, offset, err);

	worker_collect_counts(worker, reader);
	return ret;
}

/* The slow lane: this thread stays with the request for as long as the remote takes. */
static int read_remote(struct worker *worker, struct thread *thread, struct open_file *file,
		       const struct fuse_read_in *request, size_t len, struct layerfs_error *err)
{
	CLEANUP(reader_freep) struct reader *patient = NULL;
	int ret;

	threads_will_block();
	file->has_used_remote = true;
	thread->slot->replays = 0; /* workers may come and go during an outage */
	if (is_readahead(request) &&
	    (readahead_is_huge(len) || threads_blocked() > MAX_STALLED_FOR_READAHEAD))
		return DECLINED;
	if (len <= PAGE_BYTES && fills_cache(request) && !file->remote_has_failed)
		readahead_fetch_around(worker, file, request->offset);

	state_count(worker->state, COUNT_READS_DELAYED, 1);
	ret = reader_new(BLOB_WAIT, &patient, err);
	if (ret == 0)
		ret = read_checked(worker, thread, patient, file->content, len, request->offset,
				   err);
	file->remote_has_failed = ret < 0;
	return ret;
}

static int read_nearest(struct worker *worker, struct thread *thread, struct open_file *file,
			const struct fuse_read_in *request, size_t len, struct layerfs_error *err)
{
	const struct content *content = file->content;
	bool has_asked = false;
	int ret = thread->reader ? 0 : reader_new(BLOB_NO_WAIT, &thread->reader, err);

	if (file->awaits_mapping && fills_cache(request))
		has_asked = prefetch_at_read(worker, file);
	if (fills_cache(request) && request->flags & O_ASKING &&
	    copies_read(worker->state, content, thread->buffer, len, request->offset))
		return 0;
	burst_expect(fills_cache(request) && !(request->flags & O_ASKING) && !file->recording &&
		     readahead_is_scattered(file, request->offset, len));
	if (ret == 0)
		ret = read_checked(worker, thread, thread->reader, content, len, request->offset,
				   err);
	if (ret != -EAGAIN)
		return ret;

	if (fills_cache(request) &&
	    copies_read(worker->state, content, thread->buffer, len, request->offset))
		return 0;
	/* The copy may well have the page of the fault, if not its neighbours. */
	if (has_asked && is_readahead(request))
		return DECLINED;
	return read_remote(worker, thread, file, request, len, err);
}

static int read_data(struct worker *worker, struct thread *thread, struct open_file *file,
		     const struct fuse_read_in *request, size_t len, struct layerfs_error *err)
{
	uint64_t started = now_ns();
	int ret;

	/* On advice, the kernel reads ahead even where a mount has turned that off. */
	if (file->recording && is_readahead(request))
		return DECLINED;
	if (file->recording)
		record_read(file, request->offset, len);
	ret = read_nearest(worker, thread, file, request, len, err);
	if (ret == DECLINED)
		return ret;

	state_count(worker->state, COUNT_READS, 1);
	state_count(worker->state, COUNT_BYTES_READ, ret == 0 ? len : 0);
	report_latency(worker, now_ns() - started);
	return ret;
}

/*
 * Into the thread's buffer, always. Bytes that were just written are resident, and only those does
 * the kernel still take from a worker that is being killed.
 */
static ssize_t read_file(struct worker *worker, struct thread *thread,
			 const struct fuse_read_in *request, struct layerfs_error *err)
{
	struct open_file *file = handles_find(&worker->handles, request->fh);
	size_t len = request->size, room = worker->state->options.max_read;
	const struct content *content;
	int ret;

	if (!file || len > room)
		return error_set(err, -EPROTO, "the kernel sent a read that it had not agreed to");
	if (!thread->buffer && !(thread->buffer = aligned_alloc(PAGE_BYTES, room)))
		return error_no_memory(err);
	if (key_is_report(&file->handle->place.key))
		return report_read(worker, file, (char *)thread->buffer, len, request->offset, err);

	ret = open_file_content(file, &worker->tree.contents, &content, err);
	if (ret < 0 || request->offset >= content->measures.size)
		return ret;
	len = MIN(len, content->measures.size - request->offset);
	if (content_is_data(content))
		ret = read_data(worker, thread, file, request, len, err);
	else if (content->manifest)
		memcpy(thread->buffer, content->manifest->text + request->offset, len);
	else
		lines_read(&content->lines, (char *)thread->buffer, len, request->offset);
	return ret < 0 ? ret : (ssize_t)len;
}

static bool is_shortage(ssize_t code)
{
	return code == -ENOMEM || code == -EMFILE || code == -ENFILE;
}

/* Before the reply, for then the file may be closed. */
static void look_ahead(struct worker *worker, const struct fuse_read_in *request, size_t len,
		       struct window *window)
{
	const struct mount_options *options = &worker->state->options;
	struct open_file *file = handles_find(&worker->handles, request->fh);

	if (options->readahead && !options->record && fills_cache(request) &&
	    !(request->flags & O_ASKING) && file->content && content_is_data(file->content))
		readahead_note(worker, file, request->offset, len, window);
}

static void note_failure(struct worker *worker, const struct fuse_in_header *header,
			 const struct fuse_read_in *request, int code,
			 const struct layerfs_error *err)
{
	if (code != -ECANCELED && fills_cache(request) && !is_readahead(request) &&
	    stuck_vcpu_note_failure(header, request->offset, err))
		state_count(worker->state, COUNT_FAILURES, 1);
	else
		worker_fail(worker, code == -ENOENT ? -EIO : code, err);
}

void read_answer(struct worker *worker, struct thread *thread)
{
	const struct fuse_in_header *header = &thread->slot->request.header;
	struct fuse_read_in request;
	struct layerfs_error err;
	struct window window = { 0 };
	ssize_t len;

	memcpy(&request, thread->slot->request.bytes + sizeof(*header), sizeof(request));
	len = read_file(worker, thread, &request, &err);
	for (int i = 0; is_shortage(len) && i < SHORTAGE_RETRIES && !thread->abandoned; i++) {
		threads_will_block();
		usleep(SHORTAGE_PAUSE_US);
		len = read_file(worker, thread, &request, &err);
	}
	if (len > 0)
		look_ahead(worker, &request, (size_t)len, &window);
	else if (len == DECLINED)
		state_count(worker->state, COUNT_READAHEADS_DECLINED, 1);
	else if (len < 0)
		note_failure(worker, header, &request, (int)len, &err);
	connection_reply(worker->state->device_fd, header->unique, len < 0 ? -EIO : 0,
			 thread->buffer, (size_t)len);
	readahead_start(worker, &window);
}
