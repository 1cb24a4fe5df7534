#include "fs/disk/requests.h"

#include <fcntl.h>

#include "fs/daemon/connection.h"
#include "fs/disk/disk.h"
#include "fs/tree/clones.h"

/* A failure that the requester has caused is a positive errno, and is not for the log. */
#define REFUSAL(code) (code)

struct request {
	struct worker *worker;
	struct thread *thread;
	const struct fuse_in_header *header;
	const struct node_key *key;
	union {
		uint64_t handle; /* the first field of all but the next */
		struct fuse_open_in open;
		struct fuse_read_in read;
		struct fuse_write_in write;
		struct fuse_fallocate_in fallocate;
		struct fuse_lseek_in lseek;
	} in;
	union {
		struct fuse_open_out open;
		struct fuse_write_out write;
		struct fuse_lseek_out lseek;
	} out;
	const void *reply;
	struct disk *disk;
	struct prefetch next;
};

/*
 * The first release refused fsync, after which the kernel keeps it to itself. So until one has
 * come, a mount that it started syncs each write.
 */
static atomic_bool has_seen_fsync;

static int check_opener(const struct request *request, struct layerfs_error *err)
{
	struct worker *worker = request->worker;
	CLEANUP(clone_closep) struct clone *clone = NULL;
	const uid_t user = request->header->uid;
	int ret = clone_open_id(worker->store, &request->key->id, &clone, err)
			  ?: access_clone(worker->access, clone, err);

	if (ret != 0)
		return ret;
	if (user != 0 && user != getuid() && user != clone->head.owner)
		return REFUSAL(EACCES);
	if (!disk_is_open(request->key) && clone_stays_open(worker->state->lease_fd, &clone->id))
		return REFUSAL(EBUSY);
	return 0;
}

static int on_open(struct request *request, size_t *len, struct layerfs_error *err)
{
	const struct locator locator = { *request->key, { ORIGIN_CLONE, .id = request->key->id } };
	struct worker *worker = request->worker;
	const uint32_t flags = request->in.open.flags;
	struct disk *disk = NULL;
	struct open_file *file;
	int ret;

	if ((flags & O_ACCMODE) != O_RDONLY && worker->state->options.read_only)
		return REFUSAL(EROFS);
	if (flags & O_TRUNC)
		return REFUSAL(EPERM);
	thread_will_block(request->thread);
	ret = handles_open(&worker->handles, &locator, request->header->unique, &file, err);
	if (ret < 0)
		return ret;
	ret = check_opener(request, err)
		      ?: disk_get(worker, request->key, &disk, err)
				 ?: disk_load(disk, request->thread, &request->next, err);
	if (ret != 0) {
		if (disk)
			disk_close(disk, file, request->thread);
		else
			handles_close(&worker->handles, file);
		return ret;
	}
	file->disk = disk;
	state_count(worker->state, COUNT_OPENS, 1);
	/* The guest has a cache, and so has the store: a third copy would be each clone's own. */
	request->out.open = (struct fuse_open_out){ .fh = file->handle->number,
						    .open_flags = FOPEN_DIRECT_IO | FOPEN_NOFLUSH };
	*len = sizeof(request->out.open);
	return 0;
}

/* A worker that died in here may have closed the handle, and not yet synced. */
static int on_release(struct request *request)
{
	struct worker *worker = request->worker;
	struct open_file *file = handles_find(&worker->handles, request->in.handle);
	struct disk *disk = file ? atomic_exchange(&file->disk, NULL) : NULL;

	if (disk || disk_get(worker, request->key, &disk, NULL) == 0)
		disk_close(disk, file, request->thread);
	else if (file)
		handles_close(&worker->handles, file);
	return 0;
}

static int find_disk(struct request *request, struct layerfs_error *err)
{
	struct open_file *file = handles_find(&request->worker->handles, request->in.handle);
	struct disk *loaded, *none = NULL;

	if (!file)
		return REFUSAL(EBADF);
	if (!file->disk) {
		int ret = disk_get(request->worker, request->key, &loaded, err);

		if (ret != 0)
			return ret;
		ret = disk_load(loaded, request->thread, NULL, err);
		if (ret < 0 || !atomic_compare_exchange_strong(&file->disk, &none, loaded))
			disk_close(loaded, NULL, request->thread);
		if (ret < 0)
			return ret;
	}
	request->disk = file->disk;
	return 0;
}

static int on_read(struct request *request, size_t *len, struct layerfs_error *err)
{
	struct mount_state *state = request->worker->state;
	struct thread *thread = request->thread;
	ssize_t got;

	if (request->in.read.size > state->options.max_read)
		return REFUSAL(EPROTO);
	if (!thread->buffer &&
	    !(thread->buffer = aligned_alloc(PAGE_BYTES, state->options.max_read)))
		return error_no_memory(err);
	got = disk_read(request->disk, thread, thread->buffer, request->in.read.size,
			request->in.read.offset, err);
	if (got < 0)
		return (int)got;
	request->reply = thread->buffer;
	*len = (size_t)got;
	state_count(state, COUNT_BYTES_READ, *len);
	state_count(state, COUNT_READS, 1);
	return 0;
}

static int write_range(struct request *request, const void *buf, uint64_t len, uint64_t offset,
		       bool may_pass_end, struct layerfs_error *err)
{
	const uint64_t length = disk_length(request->disk);
	int ret;

	if (offset + len > length && !may_pass_end)
		return REFUSAL(EFBIG);
	len = offset < length ? MIN(len, length - offset) : 0;
	ret = disk_write(request->disk, request->thread, buf, len, offset, err);
	if (ret == 0 && !has_seen_fsync && !threads_take_large_requests())
		return disk_sync(request->disk, request->thread, err);
	return ret;
}

static int on_write(struct request *request, size_t *len, struct layerfs_error *err)
{
	const struct fuse_write_in *write = &request->in.write;
	const uint8_t *bytes =
		thread_whole_request(request->thread) + sizeof(*request->header) + sizeof(*write);
	int ret = write_range(request, bytes, write->size, write->offset, false, err);

	request->out.write.size = write->size;
	*len = sizeof(request->out.write);
	/* Past its cache, the kernel leaves that to us. */
	return ret == 0 && write->flags & O_DSYNC ? disk_sync(request->disk, request->thread, err)
						  : ret;
}

static int on_fallocate(struct request *request, struct layerfs_error *err)
{
	const struct fuse_fallocate_in *range = &request->in.fallocate;
	const uint32_t mode = range->mode & ~(uint32_t)FALLOC_FL_KEEP_SIZE;

	if (mode != FALLOC_FL_PUNCH_HOLE && mode != FALLOC_FL_ZERO_RANGE)
		return REFUSAL(EOPNOTSUPP);
	thread_will_block(request->thread);
	return write_range(request, NULL, range->length, range->offset,
			   range->mode & FALLOC_FL_KEEP_SIZE, err);
}

static int on_lseek(struct request *request, size_t *len, struct layerfs_error *err)
{
	const bool hole = request->in.lseek.whence == SEEK_HOLE;
	const uint64_t length = disk_length(request->disk);
	uint64_t offset = request->in.lseek.offset;
	int ret = disk_seek(request->disk, request->thread, &offset, hole, err);

	if (ret == 0 && (hole ? request->in.lseek.offset : offset) >= length)
		return REFUSAL(ENXIO);
	request->out.lseek.offset = offset;
	*len = sizeof(request->out.lseek);
	return ret;
}

static int dispatch(struct request *request, size_t *len, struct layerfs_error *err)
{
	switch (request->header->opcode) {
	case FUSE_OPEN:
		return on_open(request, len, err);
	case FUSE_RELEASE:
		return on_release(request);
	case FUSE_READ:
		return find_disk(request, err) ?: on_read(request, len, err);
	case FUSE_WRITE:
		return find_disk(request, err) ?: on_write(request, len, err);
	case FUSE_FALLOCATE:
		return find_disk(request, err) ?: on_fallocate(request, err);
	case FUSE_LSEEK:
		return find_disk(request, err) ?: on_lseek(request, len, err);
	default:
		has_seen_fsync = true;
		return find_disk(request, err) ?: disk_sync(request->disk, request->thread, err);
	}
}

static int errno_of(const struct request *request, int code, const struct layerfs_error *err)
{
	int usual;

	if (code >= 0)
		return -code;
	if (code == -ENOENT && request->header->opcode != FUSE_OPEN)
		code = -EIO;
	usual = worker_fail(request->worker, code, err);
	return code == -ENOSPC || code == -EDQUOT || code == -EROFS || code == -EOPNOTSUPP ? code
											   : usual;
}

bool disk_request_answer(struct worker *worker, struct thread *thread)
{
	const struct fuse_in_header *header = &thread->slot->request.header;
	const uint32_t opcode = header->opcode;
	struct request request = { worker, thread, header, .reply = &request.out,
				   .next.thread = thread };
	struct layerfs_error err;
	size_t len = 0;
	int ret;

	if (opcode != FUSE_READ && opcode != FUSE_WRITE && opcode != FUSE_FSYNC &&
	    opcode != FUSE_FALLOCATE && opcode != FUSE_LSEEK && opcode != FUSE_OPEN &&
	    opcode != FUSE_RELEASE)
		return false;
	request.key = nodes_key(&worker->nodes, header->nodeid);
	if (request.key->kind != NODE_CLONE_DISK)
		return false;
	memcpy(&request.in, thread->slot->request.bytes + sizeof(*header), sizeof(request.in));
	ret = errno_of(&request, dispatch(&request, &len, &err), &err);
	connection_reply(worker->state->device_fd, header->unique, ret, request.reply, len);
	prefetch_run(worker, &request.next);
	return true;
}
