#include "fs/daemon/state.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include "support/cleanup.h"
#include "support/io.h"
#include "verify/sha256.h"

#define TAILS_AT (pages_in(sizeof(struct mount_state)) * PAGE_BYTES)
#define FILE_BYTES (TAILS_AT + MAX_REQUEST_SLOTS * REQUEST_TAIL_BYTES)

uint8_t *state_request_tail(const struct mount_state *state, uint32_t slot)
{
	struct stat st;

	if (fstat(state->state_fd, &st) < 0 || (uint64_t)st.st_size < FILE_BYTES)
		return NULL;
	return (uint8_t *)state + TAILS_AT + slot * REQUEST_TAIL_BYTES;
}

struct layerfs_id state_identity(const struct mount_state *state)
{
	struct stat st = { 0 };
	struct layerfs_id id;

	fstat(state->state_fd, &st);
	sha256((const uint64_t[]){ st.st_ino, state->device, (uint64_t)state->mounted_at },
	       3 * sizeof(uint64_t), id.bytes);
	return id;
}

static int map_state(int fd, struct mount_state **state, struct layerfs_error *err)
{
	void *memory = mmap(NULL, FILE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

	if (memory == MAP_FAILED)
		return error_errno(err, "cannot map the state of the mount");
	/* A core dump would allocate all of it, and a crash is a pause until the dump is done. */
	madvise(memory, FILE_BYTES, MADV_DONTDUMP);
	*state = memory;
	return 0;
}

int state_create(struct mount_state **state, struct layerfs_error *err)
{
	CLEANUP(closep) int fd = memfd_create("layerfs-mount", MFD_CLOEXEC);
	struct rlimit limit;
	int ret;

	if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < FILE_BYTES)
		return error_set(
			err, -EFBIG,
			"a mount keeps its state in a sparse file of %zu MiB, which is over "
			"the limit on file size; raise 'ulimit -f'",
			(size_t)div_round_up(FILE_BYTES, MIB));
	if (fd < 0 || ftruncate(fd, (off_t)FILE_BYTES) < 0)
		return error_errno(err, "cannot create the state of the mount");
	ret = map_state(fd, state, err);
	if (ret < 0)
		return ret;

	(*state)->version = STATE_VERSION;
	(*state)->size = sizeof(**state);
	(*state)->state_fd = TAKE_FD(fd);
	return 0;
}

int state_attach(int fd, struct mount_state **state, struct layerfs_error *err)
{
	uint64_t version_and_size[2];
	int ret = pread_exact(fd, version_and_size, sizeof(version_and_size), 0);

	if (ret < 0)
		return error_cause(err, ret, "cannot read the state of the mount");
	if (version_and_size[0] != STATE_VERSION || version_and_size[1] != sizeof(**state))
		return error_set(
			err, -EPROTONOSUPPORT,
			"this program keeps its state in another form: mount anew to use it");
	return map_state(fd, state, err);
}
