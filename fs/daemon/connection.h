/*
 * The few messages of /dev/fuse that go around libfuse: the handshake, which must be the same for
 * every worker and every version of libfuse, and those of the read path, for which libfuse would
 * allocate and take a lock.
 */
#pragma once

#include "fs/daemon/state.h"

/* All that is needed. The messages of later versions that are used here begin the same way. */
#define PROTOCOL_MINOR 31

/*
 * After how many seconds without an answer the kernel ends a connection, and with it every VM on
 * the mount; 0 for never. connection_greet() asks for the longest that the host allows.
 */
uint32_t connection_timeout(void);

/* Answers the kernel's first request. */
int connection_greet(int device_fd, const struct mount_options *options, struct layerfs_error *err);

/* @code is 0 or a negative errno, which goes with no bytes. */
int connection_reply(int device_fd, uint64_t unique, int code, const void *bytes, size_t len);

/* Whether the kernel still waits for an answer to a request that some worker has read. */
bool connection_awaits(int device_fd, uint64_t unique);
/* True once the file system is unmounted everywhere, or aborted. */
bool connection_is_over(int device_fd);
