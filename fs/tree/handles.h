/*
 * Open files and directories, in the mount's state, and the leases that they hold. Thread-safe.
 *
 * A handle is recorded before its lease is taken, and outlives it. So whenever a worker dies, the
 * next one finds a handle for every lease.
 */
#pragma once

#include "fs/tree/listing.h"

struct disk;
struct restore;

/* Who reads through a handle. All but the first are the prefetcher's own. */
enum reader_kind {
	READER_CLIENT,
	READER_WORKING_SET,
	READER_WARMING,
	READER_SCAN_WINDOW,
};

/* What this worker has loaded for a handle. After a restart it is loaded again on first use. */
struct open_file {
	struct handle *handle;
	struct content *_Atomic content;
	struct disk *_Atomic disk;
	listing names;
	char *report;

	enum reader_kind reader;
	/* For restores.c. */
	struct restore *_Atomic restore;
	struct origin restored;
	uint32_t member;
	atomic_bool is_active, may_rejoin;
	bool starts_cold; /* a recording sees only what is not cached */

	atomic_bool has_used_remote, remote_has_failed;
	_Atomic pid_t last_remote_reader;
	/* For the detector: the pages that were last read in a row, and the window after them. */
	_Atomic uint64_t sequence_start, sequence_end, window_end;
	atomic_bool has_huge_readahead;
};

struct handles {
	struct mount_state *state;
	struct open_file *files; /* in the order of state->handles */
	pthread_mutex_t lock;
	void *leases;
	ARRAY(uint32_t) unused;
};

int handles_init(struct handles *handles, struct mount_state *state, struct layerfs_error *err);

/* Opens @locator for the request @unique, and leases its origin, which may be gone by then. */
int handles_open(struct handles *handles, const struct locator *locator, uint64_t unique,
		 struct open_file **file, struct layerfs_error *err);
void handles_close(struct handles *handles, struct open_file *file);

/* NULL if @number is not open. Takes no lock. */
struct open_file *handles_find(const struct handles *handles, uint64_t number);
/* What the request @unique opened, or NULL. */
struct open_file *handles_find_by_request(const struct handles *handles, uint64_t unique);
/* Gives @locator the origin of an open file of its key, if there is one. */
void handles_find_origin(struct handles *handles, struct locator *locator);

/* Valid until the file is closed. Takes no lock once it is loaded. */
int open_file_content(struct open_file *file, struct contents *contents,
		      const struct content **content, const struct read_mode *mode,
		      struct layerfs_error *err);
