#include "layers/store/lease.h"

#include <fcntl.h>
#include <xxhash.h>

#include "support/bytes.h"
#include "support/io.h"

/* The locks lie on the format file, which every store has, also a read-only one. */
#define GC_BYTE 0
/* Past the bytes of the IDs, each device number has one. */
#define FIRST_DEVICE_BYTE (GC_BYTE + 1 + ((off_t)1 << 62))
#define DEVICE_BYTES ((off_t)1 << 32)
/* Then each grantee has one, in the order of their devices. */
#define FIRST_GRANTEE_BYTE (FIRST_DEVICE_BYTE + DEVICE_BYTES)
/* The last 2^56 are for tags. */
#define FIRST_TAG_BYTE (INT64_MAX - ((off_t)1 << 56))

static off_t byte_of(const struct layerfs_id *id)
{
	return GC_BYTE + 1 + (off_t)(load_le(id->bytes, 8) >> 2);
}

static int lock_byte(int fd, int command, short type, off_t byte)
{
	struct flock lock = { .l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1 };

	return fcntl(fd, command, &lock) < 0 ? negative_errno() : 0;
}

static int open_locks(const struct layerfs_store *store, int access, struct layerfs_error *err)
{
	int fd = open_regular(store->fd, FORMAT_FILE, access, NULL);

	return fd < 0 ? error_cause(err, fd, "cannot lock %s/" FORMAT_FILE, store->path) : fd;
}

int lease_holder_open(const struct layerfs_store *store, struct layerfs_error *err)
{
	return open_locks(store, O_RDONLY, err);
}

int lease_seizer_open(const struct layerfs_store *store, struct layerfs_error *err)
{
	return open_locks(store, O_RDWR, err);
}

int lease_take(int holder, const struct layerfs_id *id, struct layerfs_error *err)
{
	int ret;

	do
		ret = lock_byte(holder, F_OFD_SETLKW, F_RDLCK, byte_of(id));
	while (ret == -EINTR);
	return ret < 0 ? error_cause(err, ret, "cannot take a lease on %s", id_hex(id).text) : 0;
}

void lease_release(int holder, const struct layerfs_id *id)
{
	lock_byte(holder, F_OFD_SETLK, F_UNLCK, byte_of(id));
}

static int take_turn(const struct layerfs_store *store, short type, off_t byte,
		     struct layerfs_error *err)
{
	CLEANUP(closep) int fd = open_locks(store, type == F_WRLCK ? O_RDWR : O_RDONLY, err);
	int ret;

	if (fd < 0)
		return fd;
	while ((ret = lock_byte(fd, F_OFD_SETLKW, type, byte)) == -EINTR)
		if (progress_advance(store->progress, 0, err) < 0)
			return -ECANCELED;
	return ret < 0 ? error_cause(err, ret, "cannot lock store %s", store->path) : TAKE_FD(fd);
}

int lease_exclude_gc(const struct layerfs_store *store, struct layerfs_error *err)
{
	return take_turn(store, F_RDLCK, GC_BYTE, err);
}

int lease_begin_gc(const struct layerfs_store *store, struct layerfs_error *err)
{
	return take_turn(store, F_WRLCK, GC_BYTE, err);
}

int lease_lock_tag(const struct layerfs_store *store, const char *tag, bool alone,
		   struct layerfs_error *err)
{
	return take_turn(store, alone ? F_WRLCK : F_RDLCK,
			 FIRST_TAG_BYTE + (off_t)(XXH3_64bits(tag, strlen(tag)) >> 8), err);
}

void lease_end_turnp(const int *fd)
{
	/* Closing alone would leave the lock with a child that another thread has just forked. */
	if (*fd >= 0)
		fcntl(*fd, F_OFD_SETLK, &(struct flock){ .l_type = F_UNLCK });
	closep(fd);
}

bool lease_is_held(int collector, const struct layerfs_id *id)
{
	struct flock lock = { .l_type = F_WRLCK, .l_start = byte_of(id), .l_len = 1 };

	return fcntl(collector, F_OFD_GETLK, &lock) < 0 || lock.l_type != F_UNLCK;
}

bool lease_try_seize(int collector, const struct layerfs_id *id)
{
	return lock_byte(collector, F_OFD_SETLK, F_WRLCK, byte_of(id)) == 0;
}

int lease_announce_mount(int holder, dev_t device, struct layerfs_error *err)
{
	int ret = lock_byte(holder, F_OFD_SETLK, F_RDLCK, FIRST_DEVICE_BYTE + (off_t)device);

	return ret < 0 ? error_cause(err, ret, "cannot tell the store that it is mounted") : 0;
}

/* The kernel names one lock of a span, and not always the first. Each mount holds one byte. */
int lease_list_mounts(const char *store_path, device_list *devices)
{
	CLEANUP(closep) int store = open(store_path, O_PATH | O_DIRECTORY | O_CLOEXEC);
	CLEANUP(closep) int fd = open_regular(store, FORMAT_FILE, O_RDONLY, NULL);

	for (off_t start = 0, end = DEVICE_BYTES; fd >= 0 && start < DEVICE_BYTES;) {
		struct flock lock = { .l_type = F_WRLCK,
				      .l_start = FIRST_DEVICE_BYTE + start,
				      .l_len = end - start };

		if (start < end && fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK) {
			if (lock.l_len != 1)
				break;
			end = lock.l_start - FIRST_DEVICE_BYTE;
			continue;
		}
		if (end < DEVICE_BYTES && array_push(devices, (dev_t)end) < 0)
			return -ENOMEM;
		start = end + 1;
		end = DEVICE_BYTES;
	}
	return 0;
}

int lease_announce_grantee(int holder, uint64_t grantee, struct layerfs_error *err)
{
	int ret = lock_byte(holder, F_OFD_SETLK, F_RDLCK, FIRST_GRANTEE_BYTE + (off_t)grantee);

	return ret < 0 ? error_cause(err, ret, "cannot tell the store that it is mounted") : 0;
}

int lease_find_grantee(const struct layerfs_store *store, dev_t device, uint64_t *grantee,
		       struct layerfs_error *err)
{
	CLEANUP(closep) int fd = open_locks(store, O_RDONLY, err);
	struct flock lock = { .l_type = F_WRLCK,
			      .l_start = FIRST_GRANTEE_BYTE + (off_t)(device * GRANTEES_PER_DEVICE),
			      .l_len = GRANTEES_PER_DEVICE };

	if (fd < 0)
		return fd;
	if (fcntl(fd, F_OFD_GETLK, &lock) < 0)
		return error_errno(err, "cannot ask store %s for its mounts", store->path);
	*grantee = lock.l_type != F_UNLCK && lock.l_len == 1
			   ? (uint64_t)(lock.l_start - FIRST_GRANTEE_BYTE)
			   : 0;
	return 0;
}
