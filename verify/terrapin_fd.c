/* The ID of a stream: read in order, hash on all cores, fold the leaves in order. */
#include <poll.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "support/array.h"
#include "support/bytes.h"
#include "support/cleanup.h"
#include "support/io.h"
#include "support/pipeline.h"
#include "verify/gitoid.h"
#include "verify/terrapin.h"

/* A lane takes its message in one piece, so each block has room for its header before it. */
#define HEADROOM ((size_t)64)
#define STRIDE (HEADROOM + TERRAPIN_BLOCK_BYTES)
#define BATCH_BYTES (SHA256_LANES * STRIDE)
#define CANCEL_CHECK_MS 100

/* Touching one for the first time costs more than hashing it, so as few as can be are used. */
struct buffer {
	atomic_bool is_taken;
	uint8_t *bytes;
};

/* A stretch of the input with at most one block to hash for each lane. */
struct batch {
	struct buffer *buffer; /* from its reading until it is hashed */
	size_t count;	       /* whole blocks, none of them zero */
	size_t tail_len;       /* of the input's last, partial block, which follows them */
	/* The zero blocks before each of those, and at [count] the ones before the tail. */
	uint64_t zeros[SHA256_LANES + 1];
	uint8_t leaves[SHA256_LANES][SHA256_BYTES];
};

struct hashing {
	int fd;
	bool seekable, ended;
	uint64_t size;	 /* as far as known in advance */
	uint64_t offset; /* of the next block to read */
	uint64_t data_end;
	struct progress *progress;
	struct batch batches[PIPELINE_MAX_JOBS];
	struct buffer buffers[PIPELINE_MAX_JOBS];

	/* A block's worth of leaves at most; those before are folded into the level above. */
	ARRAY(struct terrapin_leaf) leaves, folded;
};

static uint8_t *batch_block(const struct batch *batch, size_t index)
{
	return batch->buffer->bytes + index * STRIDE + HEADROOM;
}

static int batch_reset(struct hashing *hashing, struct batch *batch)
{
	struct buffer *buffer = hashing->buffers;

	while (atomic_exchange(&buffer->is_taken, true))
		buffer++;
	*batch = (struct batch){ .buffer = buffer };
	if (buffer->bytes)
		return 0;
	buffer->bytes = aligned_alloc(HEADROOM, BATCH_BYTES);
	if (!buffer->bytes)
		return -ENOMEM;
	if (MAX(hashing->size, hashing->offset) > TERRAPIN_BLOCK_BYTES)
		madvise(buffer->bytes + -(uintptr_t)buffer->bytes % (2 * MIB),
			BATCH_BYTES - 2 * MIB, MADV_HUGEPAGE);
	return 0;
}

/* Moves past the whole blocks that lie in a hole, and counts them. */
static int skip_holes(struct hashing *hashing, uint64_t *zeros)
{
	uint64_t start, blocks;
	int ret;

	if (hashing->offset < hashing->data_end || hashing->offset >= hashing->size)
		return 0;
	ret = next_data(hashing->fd, hashing->offset, hashing->size, &start, &hashing->data_end);
	if (ret < 0)
		return ret;
	blocks = start > hashing->offset ? (start - hashing->offset) / TERRAPIN_BLOCK_BYTES : 0;
	*zeros += blocks;
	hashing->offset += blocks * TERRAPIN_BLOCK_BYTES;
	return 0;
}

/* The signal that cancels may reach another thread, so a stalled pipe is waited for in slices. */
static ssize_t read_stream(const struct hashing *hashing, uint8_t *block)
{
	struct pollfd input = { .fd = hashing->fd, .events = POLLIN };
	size_t len = 0;

	while (len < TERRAPIN_BLOCK_BYTES) {
		ssize_t got;

		if (hashing->progress && hashing->progress->cancelled)
			return -ECANCELED;
		if (poll(&input, 1, CANCEL_CHECK_MS) <= 0)
			continue;
		got = read(hashing->fd, block + len, TERRAPIN_BLOCK_BYTES - len);
		if (got == 0)
			break;
		if (got > 0)
			len += (size_t)got;
		else if (errno != EINTR && errno != EAGAIN)
			return negative_errno();
	}
	return (ssize_t)len;
}

static int read_block(struct hashing *hashing, struct batch *batch)
{
	uint8_t *block = batch_block(batch, batch->count);
	ssize_t got = skip_holes(hashing, &batch->zeros[batch->count]);

	if (got == 0)
		got = hashing->seekable ? pread_full(hashing->fd, block, TERRAPIN_BLOCK_BYTES,
						     hashing->offset)
					: read_stream(hashing, block);
	if (got < 0)
		return (int)got;

	hashing->offset += (size_t)got;
	hashing->ended = (size_t)got < TERRAPIN_BLOCK_BYTES;
	if (hashing->ended)
		batch->tail_len = (size_t)got;
	else if (bytes_are_zero(block, TERRAPIN_BLOCK_BYTES))
		batch->zeros[batch->count]++;
	else
		batch->count++;
	return 0;
}

static int read_batch(void *context, unsigned job, unsigned thread, struct layerfs_error *err)
{
	struct hashing *hashing = context;
	struct batch *batch = &hashing->batches[job];
	int ret = 0;

	(void)thread;
	if (hashing->ended)
		return PIPELINE_END;
	if (batch_reset(hashing, batch) < 0)
		return error_no_memory(err);
	while (ret == 0 && !hashing->ended && batch->count < SHA256_LANES) {
		uint64_t before = hashing->offset;

		ret = read_block(hashing, batch);
		if (ret < 0 && ret != -ECANCELED)
			return error_cause(err, ret, "cannot read at offset %" PRIu64, before);
		ret = progress_advance(hashing->progress, hashing->offset - before, err);
	}
	return ret;
}

static int hash_batch(void *context, unsigned job, unsigned thread, struct layerfs_error *err)
{
	struct batch *batch = &((struct hashing *)context)->batches[job];
	const uint8_t *messages[SHA256_LANES];
	char header[GITOID_HEADER_MAX];
	size_t header_len = gitoid_header(header, TERRAPIN_BLOCK_BYTES);

	(void)thread, (void)err;
	for (size_t i = 0; i < batch->count; i++)
		messages[i] = memcpy(batch_block(batch, i) - header_len, header, header_len);
	sha256_batch(messages, batch->count, header_len + TERRAPIN_BLOCK_BYTES, batch->leaves);
	if (batch->tail_len)
		gitoid(batch_block(batch, batch->count), batch->tail_len,
		       batch->leaves[batch->count]);
	batch->buffer->is_taken = false;
	return 0;
}

static int fold_leaves(struct hashing *hashing)
{
	struct terrapin_leaf node;

	gitoid(hashing->leaves.items, hashing->leaves.count * sizeof(node), node.bytes);
	hashing->leaves.count = 0;
	return array_push(&hashing->folded, node);
}

static int add_leaves(struct hashing *hashing, const uint8_t digest[SHA256_BYTES], uint64_t times)
{
	struct terrapin_leaf leaf;
	int ret = 0;

	memcpy(leaf.bytes, digest, sizeof(leaf.bytes));
	for (; ret == 0 && times > 0; times--) {
		if (hashing->leaves.count == LEAVES_PER_BLOCK)
			ret = fold_leaves(hashing);
		if (ret == 0)
			ret = array_push(&hashing->leaves, leaf);
	}
	return ret;
}

static int add_batch(void *context, unsigned job, unsigned thread, struct layerfs_error *err)
{
	struct hashing *hashing = context;
	const struct batch *batch = &hashing->batches[job];

	(void)thread;
	for (size_t i = 0; i <= batch->count; i++) {
		bool hashed = i < batch->count || batch->tail_len;

		if (add_leaves(hashing, terrapin_zero_leaf.bytes, batch->zeros[i]) < 0 ||
		    (hashed && add_leaves(hashing, batch->leaves[i], 1) < 0))
			return error_no_memory(err);
	}
	return 0;
}

static int finish(struct hashing *hashing, struct layerfs_id *id, struct layerfs_error *err)
{
	struct terrapin_leaf root;

	if (hashing->offset == 0)
		terrapin_leaf_of("", 0, &root);
	else if (hashing->folded.count == 0)
		terrapin_root(hashing->leaves.items, hashing->leaves.count, &root);
	else if (fold_leaves(hashing) == 0)
		terrapin_root(hashing->folded.items, hashing->folded.count, &root);
	else
		return error_no_memory(err);
	terrapin_id_of_root(&root, hashing->offset, id);
	return 0;
}

static bool file_changed(int fd, const struct stat *before)
{
	struct stat now;

	return S_ISREG(before->st_mode) && fstat(fd, &now) == 0 &&
	       (now.st_size != before->st_size || now.st_mtim.tv_sec != before->st_mtim.tv_sec ||
		now.st_mtim.tv_nsec != before->st_mtim.tv_nsec);
}

static void hashing_free(struct hashing *hashing)
{
	for (size_t i = 0; i < ARRAY_SIZE(hashing->buffers); i++)
		free(hashing->buffers[i].bytes);
	free(hashing->leaves.items);
	free(hashing->folded.items);
	free(hashing);
}
DEFINE_CLEANUP(struct hashing *, hashing_free)

int terrapin_id_of_fd(int fd, struct progress *progress, struct layerfs_id *id,
		      struct layerfs_error *err)
{
	static const struct pipeline_stage stages[] = {
		{ .run = read_batch, .ordered = true },
		{ .run = hash_batch },
		{ .run = add_batch, .ordered = true },
	};
	CLEANUP(hashing_freep) struct hashing *hashing = NULL;
	struct stat st;
	off_t size;
	int ret;

	if (fstat(fd, &st) < 0)
		return error_errno(err, "cannot read");
	if (S_ISDIR(st.st_mode))
		return error_set(err, -EISDIR,
				 "is a directory: only a file has an ID of its bytes");
	hashing = calloc(1, sizeof(*hashing));
	if (!hashing)
		return error_no_memory(err);
	size = S_ISBLK(st.st_mode) ? lseek(fd, 0, SEEK_END) : st.st_size;
	hashing->fd = fd;
	hashing->progress = progress;
	hashing->seekable = S_ISREG(st.st_mode) || S_ISBLK(st.st_mode);
	hashing->size = hashing->seekable && size > 0 ? (uint64_t)size : 0;
	progress_expect(progress, hashing->size);

	ret = pipeline_run(stages, ARRAY_SIZE(stages), hashing, err);
	if (ret == 0 && file_changed(fd, &st))
		ret = error_set(err, -ESTALE, "changed while it was read: stop its writer first");
	if (ret == 0)
		ret = finish(hashing, id, err);
	return ret; /* NOLINT(clang-analyzer-unix.Malloc) */
}
