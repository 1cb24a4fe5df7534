/* Finding, making and locking the copies of a layer. partial_chunks.c has what is in them. */
#include "layers/lazy/copy/partial.h"

#include <fcntl.h>
#include <sys/file.h>

#include "support/io.h"

#define DESCRIPTOR_SHARE 8
/* Whoever has a copy open shares a lock on this byte, which no claim reaches. */
#define USERS_LOCK ((struct section){ INT64_MAX - 1, 1 })

static atomic_size_t descriptors_held;

struct partial_name partial_name(const struct layerfs_id *id, unsigned slot)
{
	struct partial_name name;

	snprintf(name.text, sizeof(name.text), "%s.%c", id_hex(id).text, '0' + slot);
	return name;
}

static int folder(const struct layerfs_store *store)
{
	return store->area_fds[AREA_PARTIAL];
}

static bool stat_file(int dir_fd, const char *name, struct stat *st)
{
	return fstatat(dir_fd, name, st, AT_SYMLINK_NOFOLLOW) == 0 && S_ISREG(st->st_mode);
}

bool partial_exists(const struct layerfs_store *store, const struct layerfs_id *id)
{
	return store_has(store, AREA_PARTIAL, id);
}

bool partial_is_all_there_is(const struct layerfs_store *store, const struct layerfs_id *id)
{
	return !store_has(store, AREA_LAYERS, id) && partial_exists(store, id);
}

uint64_t partial_stored_bytes(const struct layerfs_store *store, const struct layerfs_id *id)
{
	uint64_t bytes = 0;
	struct stat st;

	for (unsigned slot = 0; slot < PARTIAL_SLOTS; slot++)
		if (stat_file(folder(store), partial_name(id, slot).text, &st))
			bytes += (uint64_t)st.st_blocks * S_BLKSIZE;
	return bytes;
}

void partial_remove(const struct layerfs_store *store, const struct layerfs_id *id)
{
	for (unsigned slot = 0; slot < PARTIAL_SLOTS; slot++)
		unlinkat(folder(store), partial_name(id, slot).text, 0);
}

/* False only if another holds a lock in the way. */
static bool try_lock(int fd, short type, struct section range)
{
	struct flock lock = { .l_type = type,
			      .l_whence = SEEK_SET,
			      .l_start = (off_t)range.offset,
			      .l_len = (off_t)range.size };

	return fcntl(fd, F_OFD_SETLK, &lock) == 0 || (errno != EAGAIN && errno != EACCES);
}

int partial_claimant(const struct partial *partial)
{
	return open_regular(folder(partial->store), partial->name.text, O_RDWR, NULL);
}

bool partial_try_claim(int claimant, struct section range)
{
	return claimant < 0 || try_lock(claimant, F_WRLCK, range);
}

void partial_release_claims(int claimant)
{
	try_lock(claimant, F_UNLCK, (struct section){ 0 });
}

bool partial_try_own(const struct partial *partial)
{
	struct stat own, named;

	return try_lock(partial->fd, F_WRLCK, USERS_LOCK) && fstat(partial->fd, &own) == 0 &&
	       stat_file(folder(partial->store), partial->name.text, &named) &&
	       own.st_ino == named.st_ino;
}

static ino_t whole_inode(const struct partial *partial)
{
	struct stat st;

	return stat_file(partial->store->area_fds[AREA_LAYERS], id_hex(&partial->id).text, &st)
		       ? st.st_ino
		       : 0;
}

bool partial_is_superseded(const struct partial *partial)
{
	ino_t inode = whole_inode(partial);

	return inode && inode != partial->whole_inode;
}

static int decode_header(struct partial *partial, struct layerfs_error *err)
{
	int ret = layer_header_decode(partial->header_bytes, &partial->header, err);

	if (ret == 0 && !id_equal(&partial->header.id, &partial->id))
		return error_set(err, -EBADMSG, "the file is that of another layer");
	return ret;
}

/*
 * Reads the header of the copy called partial->name. False if that is no sound copy. Its fd is
 * -EBUSY while another owns it, who may be about to make it the layer's file.
 */
static bool open_slot(struct partial *partial)
{
	int dir_fd = folder(partial->store);
	struct stat st, named;
	CLEANUP(closep) int fd = open_regular(dir_fd, partial->name.text, O_RDWR, &st);
	struct section map;

	if (fd == -EACCES || fd == -EROFS || fd == -EPERM)
		fd = open_regular(dir_fd, partial->name.text, O_RDONLY, &st);
	if (fd < 0 || pread_exact(fd, partial->header_bytes, LAYER_HEADER_BYTES, 0) < 0 ||
	    decode_header(partial, NULL) < 0)
		return false;
	map = partial_map(&partial->header);
	if ((uint64_t)st.st_size != map.offset + map.size)
		return false;
	if (try_lock(fd, F_RDLCK, USERS_LOCK) && stat_file(dir_fd, partial->name.text, &named) &&
	    named.st_ino == st.st_ino)
		partial->fd = TAKE_FD(fd);
	else
		partial->fd = -EBUSY;
	return true;
}

struct partial partial_closed(struct layerfs_store *store, const struct layerfs_id *id)
{
	struct partial partial = { store, *id, .fd = -ENOENT };

	partial.whole_inode = whole_inode(&partial);
	return partial;
}

/* In ns; 0 if the slot is empty. */
static uint64_t last_written(const struct partial *partial, unsigned slot)
{
	struct stat st;

	if (!stat_file(folder(partial->store), partial_name(&partial->id, slot).text, &st))
		return 0;
	return (uint64_t)st.st_mtim.tv_sec * 1000000000 + (uint64_t)st.st_mtim.tv_nsec + 1;
}

int partial_open(struct layerfs_store *store, const struct layerfs_id *id, struct partial *partial,
		 struct layerfs_error *err)
{
	const struct partial closed = partial_closed(store, id);
	struct partial newest = closed;
	uint64_t newest_time = 0;

	for (unsigned slot = 0; slot < PARTIAL_SLOTS; slot++) {
		uint64_t time = last_written(&closed, slot);
		struct partial copy = closed;

		copy.name = partial_name(id, slot);
		if (time > newest_time && open_slot(&copy)) {
			partial_close(&newest);
			newest = copy;
			newest_time = time;
		}
	}
	if (!newest_time)
		return error_set(err, -ENOENT, "nothing of it has been fetched");
	*partial = newest;
	return 0;
}

static bool find_encoding(struct partial *partial)
{
	for (unsigned slot = 0; slot < PARTIAL_SLOTS; slot++) {
		struct partial copy = *partial;

		copy.name = partial_name(&partial->id, slot);
		if (!open_slot(&copy))
			continue;
		if (memcmp(copy.header_bytes, partial->header_bytes, LAYER_HEADER_BYTES) == 0) {
			*partial = copy;
			return true;
		}
		partial_close(&copy);
	}
	return false;
}

/* Takes an empty slot, or else the one that has gone unwritten for longest. */
static int create_slot(struct partial *partial)
{
	const struct section map = partial_map(&partial->header);
	int dir_fd = folder(partial->store), ret;
	CLEANUP(closep) int fd = -1;
	unsigned oldest = 0;

	for (unsigned slot = 1; slot < PARTIAL_SLOTS; slot++)
		if (last_written(partial, slot) < last_written(partial, oldest))
			oldest = slot;
	partial->name = partial_name(&partial->id, oldest);
	unlinkat(dir_fd, partial->name.text, 0);
	fd = openat(dir_fd, partial->name.text, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	if (fd < 0)
		return negative_errno();
	try_lock(fd, F_RDLCK, USERS_LOCK);
	ret = store_inherit_access(partial->store, AREA_PARTIAL, fd);
	if (ret == 0 && ftruncate(fd, (off_t)(map.offset + map.size)) < 0)
		ret = negative_errno();
	/* Last, since the header is what makes the file a copy. */
	if (ret == 0)
		ret = pwrite_all(fd, partial->header_bytes, LAYER_HEADER_BYTES, 0);
	if (ret < 0)
		unlinkat(dir_fd, partial->name.text, 0);
	return ret < 0 ? ret : TAKE_FD(fd);
}

static void find_or_create(struct partial *partial)
{
	CLEANUP(closep) int turn = -1;

	if (find_encoding(partial))
		return;
	/* Two who make a copy at once must end up with the same one. */
	turn = openat(folder(partial->store), ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (turn < 0 || flock(turn, LOCK_EX) < 0)
		partial->fd = negative_errno();
	else if (!find_encoding(partial))
		partial->fd = create_slot(partial);
	flock(turn, LOCK_UN);
}

int partial_open_encoding(struct layerfs_store *store, const struct layerfs_id *id,
			  const uint8_t header[LAYER_HEADER_BYTES], struct partial *out,
			  struct layerfs_error *err)
{
	struct partial partial = partial_closed(store, id);
	int ret;

	memcpy(partial.header_bytes, header, LAYER_HEADER_BYTES);
	ret = decode_header(&partial, err);
	if (ret < 0)
		return ret;
	find_or_create(&partial);
	*out = partial;
	return 0;
}

void partial_close(struct partial *partial)
{
	if (!partial->borrowed)
		closep(&partial->fd);
	partial->fd = -EBADF;
}

void partial_blob_init(struct partial_blob *blob, const struct blob_ops *ops,
		       struct partial *partial)
{
	if (!blob_may_keep_fd(descriptors_held, DESCRIPTOR_SHARE))
		partial_close(partial);
	*blob = (struct partial_blob){ { .ops = ops, .size = partial->header.file_size },
				       .partial = *partial };
	descriptors_held += partial->fd >= 0;
	partial->fd = -EBADF;
}

/* What is fetched into a deleted copy would take space that nothing can evict or use again. */
static bool is_deleted(const struct partial *partial)
{
	struct stat st;

	return fstat(partial->fd, &st) == 0 && st.st_nlink == 0;
}

struct partial partial_blob_use(const struct partial_blob *blob)
{
	struct partial partial = blob->partial;

	partial.borrowed = partial.fd >= 0;
	if ((!partial.borrowed || is_deleted(&partial)) && !partial_is_superseded(&partial)) {
		partial.borrowed = false;
		find_or_create(&partial);
	}
	return partial;
}

void partial_blob_close(struct blob *blob)
{
	struct partial_blob *copy = CONTAINER_OF(blob, struct partial_blob, blob);

	file_cache_end(copy->partial.store, copy->partial.fd);
	descriptors_held -= copy->partial.fd >= 0;
	partial_close(&copy->partial);
	free(copy);
}

static int read_what_is_here(struct blob *blob, void *buf, size_t len, uint64_t offset,
			     const struct read_mode *mode, struct layerfs_error *err)
{
	CLEANUP(partial_close)
	struct partial partial = partial_blob_use(CONTAINER_OF(blob, struct partial_blob, blob));

	(void)mode;
	return partial_read(&partial, buf, len, offset, err);
}

int partial_open_any(struct layerfs_store *store, const struct layerfs_id *id, struct blob **blob,
		     struct layerfs_error *err)
{
	static const struct blob_ops ops = { .read = read_what_is_here,
					     .close = partial_blob_close };
	CLEANUP(partial_close) struct partial partial = PARTIAL_CLOSED;
	struct partial_blob *copy;

	if (!partial_is_all_there_is(store, id))
		return blob_open_stored(store, id, blob, err);
	if (partial_open(store, id, &partial, NULL) < 0)
		return error_set(err, -EREMOTE,
				 "it has not been fetched; 'layerfs pull' does that");
	copy = malloc(sizeof(*copy));
	if (!copy)
		return error_no_memory(err);
	partial_blob_init(copy, &ops, &partial);
	*blob = &copy->blob;
	return 0;
}

static int try_what_is_here(struct blob_opener *opener, struct layerfs_store *store,
			    const struct layerfs_id *id, const struct read_mode *mode,
			    struct blob_check *check, struct layerfs_error *err)
{
	(void)opener, (void)mode;
	return blob_try(partial_open_any, store, id, check, err);
}

struct blob_opener offline_opener = { try_what_is_here };
