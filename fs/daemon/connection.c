#include "fs/daemon/connection.h"

#include <poll.h>
#include <sys/uio.h>

#include "fs/daemon/state.h"
#include "support/proc.h"

/* Stalled readahead must not use up the requests in flight. The kernel caps it for users. */
#define MAX_BACKGROUND 4096
/* An interrupt has the ID of its request, with this bit set. */
#define INTERRUPT_BIT 1

/*
 * Left out on purpose: READDIRPLUS and AUTO_INVAL_DATA, which can drop the cache under a mapping,
 * and DIRECT_IO_ALLOW_MMAP, with which a writable shared mapping would poison it.
 */
#define WANTED_FEATURES                                                                            \
	(FUSE_ASYNC_READ | FUSE_ATOMIC_O_TRUNC | FUSE_PARALLEL_DIROPS | FUSE_MAX_PAGES |           \
	 FUSE_CACHE_SYMLINKS | FUSE_EXPLICIT_INVAL_DATA)

/* FUSE_REQUEST_TIMEOUT, which older headers lack: its bit in flags2, and its field's place. */
#define REQUEST_TIMEOUT_FLAG (1U << (42 - 32))
#define REQUEST_TIMEOUT_AT 40
#define SHORTEST_TIMEOUT 15

int connection_reply(int device_fd, uint64_t unique, int code, const void *bytes, size_t len)
{
	const size_t sent = code ? 0 : len;
	struct fuse_out_header header = { (uint32_t)(sizeof(header) + sent), code, unique };
	const struct iovec parts[] = { { &header, sizeof(header) }, { (void *)bytes, sent } };

	return writev(device_fd, parts, ARRAY_SIZE(parts)) < 0 ? negative_errno() : 0;
}

uint32_t connection_timeout(void)
{
	long most = kernel_setting("/proc/sys/fs/fuse/max_request_timeout");

	if (most > 0)
		return (uint32_t)MIN(MAX(most, SHORTEST_TIMEOUT), UINT16_MAX);
	return kernel_setting("/proc/sys/fs/fuse/default_request_timeout") > 0 ? UINT16_MAX : 0;
}

/* The protocol has no word for "never", so this is only for a host that has set a timeout. */
static void ask_for_longest_timeout(const struct fuse_init_in *offer, struct fuse_init_out *answer)
{
	const uint16_t seconds = (uint16_t)connection_timeout();

	if (seconds == 0 || !(offer->flags & FUSE_INIT_EXT) ||
	    !(offer->flags2 & REQUEST_TIMEOUT_FLAG))
		return;
	answer->flags |= FUSE_INIT_EXT;
	answer->flags2 |= REQUEST_TIMEOUT_FLAG;
	memcpy((uint8_t *)answer + REQUEST_TIMEOUT_AT, &seconds, sizeof(seconds));
}

int connection_greet(int device_fd, const struct mount_options *options, struct layerfs_error *err)
{
	struct {
		struct fuse_in_header header;
		struct fuse_init_in offer;
		uint8_t rest[FUSE_MIN_READ_BUFFER];
	} request = { 0 };
	struct fuse_init_out answer = {
		.major = FUSE_KERNEL_VERSION,
		.minor = PROTOCOL_MINOR,
		.max_readahead = options->record ? 0 : options->readahead,
		.max_background = MAX_BACKGROUND,
		.congestion_threshold = MAX_BACKGROUND,
		.max_write = MAX_WRITE_BYTES,
		.time_gran = 1,
		.max_pages = (uint16_t)(options->max_read / PAGE_BYTES),
	};
	int ret;

	if (read(device_fd, &request, sizeof(request)) < 0)
		return error_errno(err, "cannot read from /dev/fuse");
	if (request.header.opcode != FUSE_INIT || request.offer.major != FUSE_KERNEL_VERSION ||
	    request.offer.minor < PROTOCOL_MINOR)
		return error_set(err, -EPROTO,
				 "this kernel's FUSE is too old: Linux 6.1 is needed");

	answer.flags = request.offer.flags & WANTED_FEATURES;
	ask_for_longest_timeout(&request.offer, &answer);
	ret = connection_reply(device_fd, request.header.unique, 0, &answer, sizeof(answer));
	return ret < 0 ? error_cause(err, ret, "cannot write to /dev/fuse") : 0;
}

bool connection_awaits(int device_fd, uint64_t unique)
{
	/* An empty answer to a request's interrupt does nothing, but fails without that request. */
	return connection_reply(device_fd, unique | INTERRUPT_BIT, 0, NULL, 0) != -ENOENT;
}

bool connection_is_over(int device_fd)
{
	struct pollfd device = { .fd = device_fd };

	return poll(&device, 1, 0) > 0 && (device.revents & POLLERR);
}
