/*
 * The control interface: all that a client tells or asks a mount, other than to open and read.
 *
 * The shim sends none of it, since a VMM's seccomp filter kills for an ioctl that it does not list.
 */
#pragma once

#include <stdbool.h>
#include <sys/ioctl.h>

#include <layerfs/common.h>

/* Part of each number. Raise it with any change below but a new number, flag or counter. */
#define CONTROL_VERSION 1
#define CONTROL_NUMBER(command) (CONTROL_VERSION << 4 | (command))
#define CONTROL_TYPE 0xF7

/* What a mount is doing now. */
enum mount_gauge {
	GAUGE_WORKER_PID,
	GAUGE_SUPERVISOR_PID,
	GAUGE_RECORDING,
	GAUGE_FILES_BEING_RECORDED,
	GAUGE_WORKING_SETS_UNSAVED,
	GAUGE_REQUESTS_WAITING,
	GAUGE_READS_IN_OUTAGE,
	GAUGE_PREFETCHES_RUNNING,
	GAUGES_IN_USE,
	GAUGE_ROOM = 16,
};

/* What it has done. These outlast an upgrade, so their order is fixed. */
enum counter {
	COUNT_RESTARTS,
	COUNT_UPGRADES,
	COUNT_REQUESTS_REPLAYED,
	COUNT_OPENS,
	COUNT_READS,
	COUNT_BYTES_READ,
	COUNT_PAGES_VERIFIED,
	COUNT_FRAMES_DECODED,
	COUNT_STORED_BYTES_READ,
	COUNT_FAILURES,
	COUNT_READAHEADS_DECLINED,
	COUNT_SCAN_WINDOWS,
	COUNT_PREFETCHES,
	COUNT_PAGES_PREFETCHED,
	COUNT_WORKING_SETS_SAVED,
	COUNT_READS_DELAYED,
	COUNT_FETCH_REQUESTS,
	COUNT_FETCH_BYTES,
	COUNT_FETCH_RETRIES,
	COUNT_FETCH_RANGES_REJECTED,
	COUNT_FETCH_BYTES_NOT_KEPT,
	COUNT_LAYERS_FILLED,
	COUNT_READS_WAITED,
	COUNT_PREFETCH_PAUSES,
	COUNTERS_IN_USE,
	COUNTER_ROOM = 64,
};

#define LATENCY_BUCKETS 12

/* As the status file spells them. */
extern const char *const gauge_names[GAUGES_IN_USE], *const counter_names[COUNTERS_IN_USE];
/* In microseconds. The last bucket has no bound. */
extern const uint64_t latency_bounds[LATENCY_BUCKETS - 1];

struct control_status {
	uint64_t gauges[GAUGE_ROOM], counters[COUNTER_ROOM];
	uint64_t reads_within[LATENCY_BUCKETS], latency_total_us; /* cumulative */
	char outage[1024]; /* why GAUGE_READS_IN_OUTAGE wait */
};

#define WARM_COMPOSED 1U /* in the files of its layers */
#define WARM_ALL 2U	 /* every page with data, also if there is a working set */

/* One round of warming. The mount moves @page on, and sets the counts. */
struct control_warm {
	uint32_t file; /* its position in the manifest */
	uint32_t flags;
	uint64_t page; /* 0 at first, and UINT64_MAX once all is cached */
	uint64_t pages_read, pages_in_all;
};

struct control_fetch {
	uint32_t file, unused;
	uint64_t page, count;
};

/* On any file or directory. */
#define CONTROL_STATUS _IOR(CONTROL_TYPE, CONTROL_NUMBER(0), struct control_status)
/* On snapshots/HEX. */
#define CONTROL_WARM _IOWR(CONTROL_TYPE, CONTROL_NUMBER(1), struct control_warm)
/* On snapshots/HEX: has the store hold all that a read of some lazily pulled pages needs. */
#define CONTROL_FETCH _IOW(CONTROL_TYPE, CONTROL_NUMBER(2), struct control_fetch)
/* On a snapshot's file: no VM is about to run on it, so do not prefetch until one does. */
#define CONTROL_IDLE _IO(CONTROL_TYPE, CONTROL_NUMBER(3))
/* On a snapshot's file, after its MAPS: it is for a VM that runs already, which is no restore. */
#define CONTROL_RUNNING _IO(CONTROL_TYPE, CONTROL_NUMBER(4))
/* On a snapshot's file: a VMM is about to map it flat, but is composed before this is closed. */
#define CONTROL_COMPOSING _IO(CONTROL_TYPE, CONTROL_NUMBER(5))

/* The client. @mount is the path of its root. */
int control_status(const char *mount, struct control_status *status, struct layerfs_error *err);
int control_warm(const char *mount, const struct layerfs_id *snapshot, struct control_warm *round,
		 struct layerfs_error *err);
int control_fetch(const char *mount, const struct layerfs_id *snapshot, struct control_fetch pages,
		  struct layerfs_error *err);
void control_idle(int fd);
void control_running(int fd);
void control_composing(int fd);

/* Calls @visit with each number of @status, under its key in the status file. */
void control_status_each(const struct control_status *status,
			 void (*visit)(void *context, const char *key, uint64_t value),
			 void *context);
