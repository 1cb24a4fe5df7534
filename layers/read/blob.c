/*
 * Blobs in local files. However many are open, they use a bounded share of the process's
 * descriptors: a small one is read whole, and past the share a file is opened for each read.
 */
#include "layers/read/blob.h"

#include <fcntl.h>
#include <sys/resource.h>

#include "layers/read/file_cache.h"
#include "support/io.h"

#define SMALL_BLOB_BYTES (16 * KIB)
#define MAX_BYTES_HELD (32 * MIB)
#define DESCRIPTOR_SHARE 4
#define MAX_REOPENS 8

struct file_blob {
	struct blob blob;
	int fd;	    /* or -1 */
	bool whole; /* in @bytes */
	const struct layerfs_store *store;
	struct layerfs_id id;
	struct file_cache cache;
	uint8_t bytes[];
};

static atomic_size_t bytes_held, descriptors_held;

static int read_file(int fd, void *buf, size_t len, uint64_t offset, struct layerfs_error *err)
{
	int ret = pread_exact(fd, buf, len, offset);

	if (ret == -ENODATA)
		return error_set(err, -EBADMSG, "its file is truncated");
	return ret < 0 ? error_cause(err, ret, "cannot read its file") : 0;
}

static int open_stored(const struct layerfs_store *store, const struct layerfs_id *id,
		       struct stat *st, struct layerfs_error *err)
{
	int fd = store_open_object(store, AREA_LAYERS, id_hex(id).text, st, err);

	if (fd == -ENOENT)
		return error_set(err, -EBADMSG, "it is missing from store %s", store->path);
	return fd;
}

static int file_blob_read(struct blob *blob, void *buf, size_t len, uint64_t offset,
			  const struct read_mode *mode, struct layerfs_error *err)
{
	struct file_blob *file = CONTAINER_OF(blob, struct file_blob, blob);
	CLEANUP(closep) int reopened = -1;
	int fd, ret;

	if (offset > blob->size || len > blob->size - offset)
		return error_set(err, -EBADMSG, "its file is truncated");
	if (file->whole) {
		memcpy(buf, file->bytes + offset, len);
		return 0;
	}
	/* If this is another encoding by now, the check fails and the layer is opened again. */
	if (file->fd < 0)
		reopened = open_stored(file->store, &file->id, NULL, err);
	fd = file->fd < 0 ? reopened : file->fd;
	ret = fd < 0 ? fd : read_file(fd, buf, len, offset, err);
	if (ret == 0 && !(mode->is_random && file_cache_read_around(&file->cache, fd, offset)))
		file_cache_drop_behind(&file->cache, file->store, fd, offset + len, len);
	return ret;
}

static void file_blob_close(struct blob *blob)
{
	struct file_blob *file = CONTAINER_OF(blob, struct file_blob, blob);

	if (file->whole)
		bytes_held -= blob->size;
	if (file->fd >= 0)
		descriptors_held--;
	file_cache_end(file->store, file->fd);
	closep(&file->fd);
	free(file);
}

static const struct blob_ops file_blob_ops = { .read = file_blob_read, .close = file_blob_close };

bool blob_may_keep_fd(size_t held, unsigned share)
{
	struct rlimit limit;

	return getrlimit(RLIMIT_NOFILE, &limit) == 0 && held < limit.rlim_cur / share;
}

/* Takes *@fd if it needs it. Without a @store, the file cannot be opened again. */
static int file_blob_new(int *fd, uint64_t size, const struct layerfs_store *store,
			 const struct layerfs_id *id, struct blob **blob, struct layerfs_error *err)
{
	bool whole = size <= SMALL_BLOB_BYTES && bytes_held < MAX_BYTES_HELD;
	CLEANUP(freep) struct file_blob *file = malloc(sizeof(*file) + (whole ? size : 0));

	if (!file)
		return error_no_memory(err);
	*file = (struct file_blob){
		{ .ops = &file_blob_ops, .size = size }, -1, whole, store, .id = *id
	};
	if (whole) {
		int ret = read_file(*fd, file->bytes, size, 0, err);

		if (ret < 0)
			return ret;
		bytes_held += size;
	} else if (!store || blob_may_keep_fd(descriptors_held, DESCRIPTOR_SHARE)) {
		file->fd = TAKE_FD(*fd);
		descriptors_held++;
	}
	*blob = &TAKE_PTR(file)->blob;
	return 0;
}

int blob_open_stored(struct layerfs_store *store, const struct layerfs_id *id, struct blob **blob,
		     struct layerfs_error *err)
{
	struct stat st;
	CLEANUP(closep) int fd = open_stored(store, id, &st, err);

	return fd < 0 ? fd : file_blob_new(&fd, (uint64_t)st.st_size, store, id, blob, err);
}

int blob_try(blob_open_function *open, struct layerfs_store *store, const struct layerfs_id *id,
	     struct blob_check *check, struct layerfs_error *err)
{
	for (unsigned opens = 1;; opens++) {
		struct blob *blob = NULL;
		int ret = open(store, id, &blob, err) ?: check->run(check, blob, err);

		/* A file that is not held open can be replaced even between two reads of a try. */
		if (!is_damage(ret) || opens > MAX_REOPENS ||
		    (opens > 1 && blob_may_keep_fd(descriptors_held, DESCRIPTOR_SHARE)))
			return ret;
	}
}

int blob_open_fd(int fd, uint64_t limit, struct blob **blob, struct layerfs_error *err)
{
	CLEANUP(closep) int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
	struct stat st;

	if (copy < 0 || fstat(copy, &st) < 0)
		return error_errno(err, "cannot open a layer's file");
	return file_blob_new(&copy, MIN((uint64_t)st.st_size, limit), NULL,
			     &(struct layerfs_id){ 0 }, blob, err);
}
