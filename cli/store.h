/* The store and its snapshots, as commands open them. */
#pragma once

#include "cli/interrupt.h"
#include "support/cleanup.h"

/* The store at @path, or the default one. It prints its warnings. Close it also after a failure. */
int find_store(const char *path, enum missing_store missing, struct layerfs_progress *progress,
	       struct layerfs_store **store, struct layerfs_error *err);
/* The store of @call, after interruptible_begin(). */
int open_store(const struct invocation *call, struct layerfs_store **store,
	       struct layerfs_error *err);

#define FETCH_TIMEOUT_OPTION                                                                       \
	{                                                                                          \
		.name = "timeout", .value = "SECONDS",                                             \
		.help = "give up on a lazy layer's remote after so long (30; 0: never)"            \
	}

/* The same for a command that reads layers, which fetches what a lazy pull has left out. */
int open_fetching_store(const struct invocation *call, struct layerfs_store **store,
			struct layerfs_error *err);

struct opened {
	struct layerfs_store *store;
	struct layerfs_snapshot *snapshot;
};

/* That store, and the snapshot @name in it. Close the zeroed @opened also after a failure. */
int open_snapshot(const struct invocation *call, const char *name, struct opened *opened,
		  struct layerfs_error *err);
void opened_close(struct opened *opened);
