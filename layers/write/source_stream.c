/* Bytes that can be read only once and in order: a pipe, or a zstd-compressed image. */
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <zstd.h>
#include <zstd_errors.h>

#include "layers/write/input.h"
#include "layers/write/sniff.h"
#include "layers/write/zstd_patch.h"

#define CANCEL_POLL_MS 100
#define AS_THEY_ARE "or pass --raw to store these bytes as they are"

struct stream_source {
	struct page_source source;
	struct input input;
	struct stat before;
	bool ended;

	ZSTD_DCtx *zstd; /* NULL for plain bytes */
	bool inside_frame;
	ZSTD_inBuffer pending; /* of @bytes */
	uint8_t bytes[256 * KIB];

	/* The start of what refill() has read, to find out why it does not decompress. */
	uint64_t refilled;
	uint8_t start[4 * MIB];
};

static struct stream_source *stream_of(struct page_source *source)
{
	return CONTAINER_OF(source, struct stream_source, source);
}

/* Returns the bytes read, which fall short only at the end. A stalled writer can be cancelled. */
static ssize_t read_input(struct stream_source *stream, uint8_t *buf, size_t len,
			  struct layerfs_error *err)
{
	struct pollfd readable = { .fd = stream->input.fd, .events = POLLIN };
	size_t done = 0;

	while (done < len && !stream->ended) {
		ssize_t got;

		if (progress_advance(stream->input.store->progress, 0, err) < 0)
			return -ECANCELED;
		if (poll(&readable, 1, CANCEL_POLL_MS) <= 0)
			continue;
		got = read(stream->input.fd, buf + done, len - done);
		if (got < 0 && errno != EINTR && errno != EAGAIN)
			return error_errno(err, "cannot read %s", stream->input.name);
		stream->ended = got == 0;
		done += got > 0 ? (size_t)got : 0;
	}
	return (ssize_t)done;
}

static int refill(struct stream_source *stream, size_t len, struct layerfs_error *err)
{
	ssize_t got = read_input(stream, stream->bytes, len, err);

	if (got < 0)
		return (int)got;
	stream->pending = (ZSTD_inBuffer){ .src = stream->bytes, .size = (size_t)got };
	if (stream->refilled + (size_t)got <= sizeof(stream->start))
		memcpy(stream->start + stream->refilled, stream->bytes, (size_t)got);
	stream->refilled += (size_t)got;
	return 0;
}

static ssize_t read_plain(struct stream_source *stream, uint8_t *buf, size_t len,
			  struct layerfs_error *err)
{
	size_t sniffed = TAKE_VALUE(stream->pending.size, 0);
	ssize_t got = read_input(stream, buf + sniffed, len - sniffed, err);

	memcpy(buf, stream->bytes, sniffed);
	return got < 0 ? got : got + (ssize_t)sniffed;
}

static int refuse_zstd(const struct stream_source *stream, size_t code, struct layerfs_error *err)
{
	const bool may_be_patch = ZSTD_getErrorCode(code) == ZSTD_error_corruption_detected;
	const bool can_tell = stream->refilled <= sizeof(stream->start);
	const char *name = stream->input.name;

	if (ZSTD_getErrorCode(code) == ZSTD_error_dictionary_wrong)
		return error_set(
			err, -EINVAL,
			"%s is compressed with a zstd dictionary; decompress it into a pipe: "
			"zstd -dc -D DICTIONARY FILE | layerfs import - TAG, " AS_THEY_ARE,
			name);
	if (may_be_patch && can_tell && zstd_is_patch(stream->start, stream->refilled))
		return error_set(
			err, -EINVAL,
			"%s is a zstd patch, which needs the file that it was made from; apply "
			"it: zstd -dc --long=31 --patch-from=OLD FILE | layerfs import - "
			"TAG, " AS_THEY_ARE,
			name);
	return error_set(
		err, -EINVAL,
		"%s looks compressed with zstd, but it is %s%s (%s); fetch it again, " AS_THEY_ARE,
		name, may_be_patch && !can_tell ? "a patch of --patch-from, or " : "",
		ZSTD_isError(code) ? "damaged" : "truncated",
		ZSTD_isError(code) ? ZSTD_getErrorName(code) : "it ends inside a frame");
}

static ssize_t read_compressed(struct stream_source *stream, uint8_t *buf, size_t len,
			       struct layerfs_error *err)
{
	ZSTD_outBuffer out = { .dst = buf, .size = len };
	ZSTD_inBuffer *in = &stream->pending;

	while (out.pos < out.size) {
		int ret = in->pos == in->size ? refill(stream, sizeof(stream->bytes), err) : 0;
		size_t before = out.pos, left;

		if (ret < 0)
			return ret;
		if (in->size == 0 && !stream->inside_frame)
			break;
		left = ZSTD_decompressStream(stream->zstd, &out, in);
		if (ZSTD_isError(left) || (in->size == 0 && left > 0 && out.pos == before))
			return refuse_zstd(stream, left, err);
		stream->inside_frame = left > 0;
	}
	return (ssize_t)out.pos;
}

static int next(struct page_source *source, struct page_batch *batch, struct layerfs_error *err)
{
	struct stream_source *stream = stream_of(source);
	ssize_t got = (stream->zstd ? read_compressed : read_plain)(stream, batch->buffer,
								    BATCH_PAGES * PAGE_BYTES, err);
	size_t len = (size_t)got;

	if (got < 0)
		return (int)got;
	if (source->length == 0 && stream->input.is_memory &&
	    sniff_check_memory(batch->buffer, len, stream->input.name, err) < 0)
		return -EINVAL;
	memset(batch->buffer + len, 0, pages_in(len) * PAGE_BYTES - len);
	batch_add(batch, source->length / PAGE_BYTES, pages_in(len), false);
	source->length += len;
	return 0;
}

/* A pipe ends in the same way whether its writer has finished or died. */
static int check_not_cut(const struct input *input, uint64_t length, struct layerfs_error *err)
{
	/* Ctrl-C ends the writer too. */
	if (progress_advance(input->store->progress, 0, err) < 0)
		return -ECANCELED;
	if (length == 0 && !input->may_resize)
		return error_set(err, -EINVAL,
				 "%s is empty; did the program that writes it fail? If it is "
				 "whole, pass --resize",
				 input->name);
	if (length < input->parent_length && !input->may_resize)
		return error_set(
			err, -EINVAL,
			"%s is shorter than its parent's file (%" PRIu64 " bytes against %" PRIu64
			"); did the program that writes it fail? If it is whole, pass --resize",
			input->name, length, input->parent_length);
	return 0;
}

static int finish(struct page_source *source, struct layerfs_error *err)
{
	struct stream_source *stream = stream_of(source);

	if (!S_ISREG(stream->before.st_mode) && !S_ISBLK(stream->before.st_mode))
		return check_not_cut(&stream->input, source->length, err);
	return input_check_unchanged(&stream->input, &stream->before, err);
}

static void release(struct page_source *source)
{
	ZSTD_freeDCtx(stream_of(source)->zstd);
	free(stream_of(source));
}

int stream_source_new(const struct input *input, const struct stat *st, struct page_source **out,
		      struct layerfs_error *err)
{
	struct stream_source *stream = calloc(1, sizeof(*stream));
	int ret;

	if (!stream)
		return error_no_memory(err);
	stream->source = (struct page_source){
		.next = next, .finish = finish, .free = release, .is_stream = true
	};
	stream->input = *input;
	stream->before = *st;
	if (S_ISFIFO(st->st_mode))
		fcntl(input->fd, F_SETPIPE_SZ, (int)(BATCH_PAGES * PAGE_BYTES));

	ret = refill(stream, SNIFF_BYTES, err);
	if (ret == 0 && input->decompress && sniff_is_zstd(stream->bytes, stream->pending.size)) {
		stream->zstd = ZSTD_createDCtx();
		if (stream->zstd)
			ZSTD_DCtx_setParameter(stream->zstd, ZSTD_d_windowLogMax,
					       LARGEST_WINDOW_LOG);
		else
			ret = error_no_memory(err);
	}
	if (ret < 0)
		release(&stream->source);
	else
		*out = &stream->source;
	return ret;
}
