/* The store and its snapshots, as commands open them. */
#pragma once

#include "cli/work.h"
#include "layers/lazy/lazy.h"
#include "layers/read/snapshot.h"

/* The store at @path, or the default one. Close it also after a failure. */
int find_store(const char *path, enum missing_store missing, struct layerfs_store **store,
	       struct layerfs_error *err);
/* The store of @call, with warnings printed and work_begin()'s progress bar and Ctrl-C. */
int open_store(const struct invocation *call, struct layerfs_store **store,
	       struct layerfs_error *err);

#define FETCH_TIMEOUT_OPTION                                                                       \
	{                                                                                          \
		.name = "timeout", .value = "SECONDS",                                             \
		.help = "give up on a lazy layer's remote after so long (30; 0: never)"            \
	}

/*
 * The same for a command that reads layers, which fetches what a lazy pull has left out. Release
 * both also after a failure, @lazy first.
 */
int open_fetching_store(const struct invocation *call, struct layerfs_store **store,
			struct lazy **lazy, struct layerfs_error *err);

/* name_resolve() and layerfs_snapshot_open(), with a guess at a mistyped tag. */
int resolve_snapshot(struct layerfs_store *store, const char *name, struct layerfs_id *id,
		     struct layerfs_error *err);
int open_snapshot(struct layerfs_store *store, const char *name, struct layerfs_snapshot **snapshot,
		  struct layerfs_error *err);
/* Adds that guess, or other advice, to the message of a failure to find @name. */
void suggest_tag(struct layerfs_store *store, const char *name, struct layerfs_error *err);
