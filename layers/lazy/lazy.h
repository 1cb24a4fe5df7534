/*
 * Lazily pulled layers: read from their remotes as they are touched, and kept in the store.
 *
 * This is a source of stored bytes, a struct blob like a local file. Once attached, a read fetches
 * what is not here, as far as its struct read_mode allows. It may come from any number of threads
 * and processes.
 */
#pragma once

#include "layers/read/stack.h"

/* How long a command goes on asking a remote that gives it nothing. */
#define REMOTE_DEFAULT_TIMEOUT_MS 30000

struct lazy;

struct lazy_options {
	/*
	 * A read fails after so long without progress: with -EBADMSG if it got wrong bytes, else
	 * with -ETIMEDOUT. 0 waits out any outage.
	 */
	uint64_t timeout_ms;
	/* Fetch the rest of each layer that gets opened, on a thread of its own. */
	bool fill;
	/* A refusal fails the read, for someone to be told. Else it waits, to keep guests alive. */
	bool has_user;
};

struct lazy_counts {
	uint64_t requests;	  /* sent to remotes */
	uint64_t bytes_fetched;	  /* of layers */
	uint64_t retries;	  /* requests that failed in a way that may pass */
	uint64_t reads_waiting;	  /* now, for a remote that has failed them at least once */
	uint64_t ranges_rejected; /* dropped, because they took part in a failed check */
	uint64_t bytes_not_kept;  /* served, but the store had no room for them */
	uint64_t layers_filled;
};

/*
 * Becomes the opener of @store. Call it before the store is shared, and after any fork(). It costs
 * nothing until a lazy layer is opened. store->progress, if set, can cancel every fetch.
 */
int lazy_attach(struct layerfs_store *store, const struct lazy_options *options, struct lazy **lazy,
		struct layerfs_error *err);
/* After the last read, and before the store is closed. Layers may be closed later. */
void lazy_detach(struct lazy *lazy);
DEFINE_CLEANUP(struct lazy *, lazy_detach)

struct lazy_counts lazy_counts(const struct lazy *lazy);
/* While reads are waiting: the layer that failed last, and what each of its sources answered. */
struct layerfs_error lazy_outage_cause(struct lazy *lazy);

/* Has a connection to the remote of @layer made in the background. Returns at once. */
void lazy_connect(struct lazy *lazy, const struct layerfs_id *layer);
/*
 * Fetches all that a read of @pages (ascending) needs, in a few requests that run side by side,
 * where reading them would take a round trip for each run. Returns at once if it is all here.
 * A hint: it does not wait out an outage, and what it misses is fetched when it is read.
 */
void lazy_prefetch(const struct stack *stack, const uint64_t *pages, size_t count,
		   const struct read_mode *mode);
/* The same for their hashes alone. */
void lazy_prefetch_hashes(const struct stack *stack, const uint64_t *pages, size_t count,
			  const struct read_mode *mode);

/* Before a chdir() and before any thread: anchors the paths of credentials and certificates. */
int lazy_anchor_environment(struct layerfs_error *err);
