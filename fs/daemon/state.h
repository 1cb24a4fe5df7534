/*
 * What a mount must remember when its worker dies: shared memory, which the supervisor holds.
 *
 * A worker may be killed between any two instructions. So each record is filled in first and then
 * made valid by a store to its one atomic word, and all indexes are private and rebuilt at start.
 *
 * The kernel keeps a connection while any process holds its descriptor, but Linux 6.1 cannot resend
 * the requests that a dead worker had read. So the next worker asks which of those in the slots are
 * still unanswered, and answers them first. Slots and reply buffers must be resident when the
 * kernel copies them: it fails a request rather than fault a page in for a process that is being
 * killed.
 */
#pragma once

#include <linux/fuse.h>
#include <stdatomic.h>
#include <sys/types.h>

#include "fs/daemon/locator.h"
#include "fs/daemon/options.h"
#include "layers/control.h"

/* Raise it with any change to the layout or the meaning of what follows. */
#define STATE_VERSION 1

#define MAX_REQUEST_SLOTS 2048
#define MAX_NODES (1U << 22)
#define HANDLE_INDEX_BITS 20
#define MAX_HANDLES (1U << HANDLE_INDEX_BITS)
#define RECENT_LOOKUPS 1024

/* The journal. A thread reads its next request from the kernel straight into its own slot. */
struct request_slot {
	union {
		struct fuse_in_header header; /* .len is 0 while there is no request */
		uint8_t bytes[FUSE_MIN_READ_BUFFER];
	} request;
	_Atomic uint32_t replays; /* workers that took the request over */
	_Atomic uint32_t crashes; /* of the thread that was answering it */
};

/* An inode that the kernel knows. Its FUSE node ID is its position plus one. */
struct node {
	_Atomic uint64_t lookups; /* 0: free */
	struct locator locator;	  /* with the origin of the latest lookup */
	struct measures measures;
};

/* An open file or directory. It holds a lease on the origin of its locator. */
struct handle {
	_Atomic uint64_t number; /* 0: free; else the ID of its request, then its position */
	struct locator locator;
	_Atomic uint64_t node_id; /* of a file with data, once its open has succeeded */
	uint64_t text_len;	  /* of status or info, as last read */
};

/* By which origin a thread reached a file that has several. Its open comes next. */
struct recent_lookup {
	uint64_t node_id;
	uint32_t thread;
	struct origin origin;
};

struct log_budget {
	_Atomic uint64_t period; /* which one @lines counts */
	_Atomic uint64_t lines;
};

struct mount_state {
	uint64_t version, size;

	/* Fixed once the mount answers. The descriptors keep their numbers in every process. */
	struct mount_options options;
	char mountpoint[PATH_MAX], store[PATH_MAX], program[PATH_MAX];
	int state_fd, device_fd, lease_fd;
	dev_t device;
	int64_t mounted_at;

	_Atomic pid_t supervisor_pid, worker_pid;
	_Atomic pid_t checked_by; /* the last new program that found it could take over */
	atomic_bool has_served;
	struct log_budget log_budget;
	_Atomic uint64_t counters[COUNTER_ROOM];
	_Atomic uint64_t latency_counts[LATENCY_BUCKETS], latency_total_us;

	/* No record past these counts was ever used, so that memory was never touched. */
	_Atomic uint32_t slot_count, node_count, handle_count;
	struct recent_lookup recent_lookups[RECENT_LOOKUPS];
	struct request_slot slots[MAX_REQUEST_SLOTS];
	struct handle handles[MAX_HANDLES];
	struct node nodes[MAX_NODES];
};

#define MAX_WRITE_BYTES (256 * KIB)
#define REQUEST_TAIL_BYTES (MAX_WRITE_BYTES + FUSE_MIN_READ_BUFFER)

/*
 * Each slot has a tail, which takes at its own offsets what a write has past the slot's end. The
 * tails follow the state in its file. NULL in a mount that the first release started.
 */
uint8_t *state_request_tail(const struct mount_state *state, uint32_t slot);
/* The same in every worker, and in no other mount. */
struct layerfs_id state_identity(const struct mount_state *state);

/* It stays mapped for as long as the process lives. */
int state_create(struct mount_state **state, struct layerfs_error *err);
/* -EPROTONOSUPPORT if a program of another STATE_VERSION made it. */
int state_attach(int fd, struct mount_state **state, struct layerfs_error *err);

static inline void state_count(struct mount_state *state, enum counter counter, uint64_t amount)
{
	if (amount)
		atomic_fetch_add_explicit(&state->counters[counter], amount, memory_order_relaxed);
}
