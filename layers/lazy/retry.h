/*
 * The rule for all that is fetched of a layer: only the hash decides that bytes are good, and any
 * other answer is an outage. It is waited out, across every source, until the timeout.
 *
 * Under 8 KiB/s is a stall. Tries are up to 4 s apart, and commands obey Retry-After for up to 60
 * s. A silent request stays open beside the next, so a cache may take minutes to fill.
 */
#pragma once

#include "layers/lazy/sources.h"

/* After a failure that took longer, another request to that source would only add to the wait. */
#define SILENCE_NS (1000 * NS_PER_MS)

struct reverse_table;

/* One job on one layer, for one thread. */
struct fetch {
	struct network *network;
	struct layerfs_id layer;
	/* NULL to read the layer's origin for each round, and so to notice a new mirror. */
	const struct sources *sources;
	struct reverse_table *reverse; /* of the copy; needed for all but fetch_open() */
	struct preference preference;
	struct backoff backoff;
	struct progress *progress; /* counts the bytes that arrive; may be NULL */
	bool one_try;		   /* REMOTE_AWAY rather than a wait */
	uint64_t ahead_pages;	   /* to fetch behind the frames of a read */

	/* Between fetch_until_right() and its attempts. */
	bool anew;	  /* fetch also what is here, since the copy may be to blame */
	bool got_further; /* than any attempt before, which starts the timeout again */
	struct remote *answered;

	bool is_read, is_waiting;
	uint64_t began_ns;
};

struct fetch fetch_begin(struct network *network, const struct layerfs_id *layer,
			 const struct sources *sources);

/* From ask(): this source cannot answer such a request, which is no fault of its own. */
#define ONE_RANGE_ONLY (-EOPNOTSUPP)

/*
 * Asks each source until one succeeds. If none does, it looks whether the layer has moved there.
 * -ENOENT if all lack it, -EBADMSG for an answer that is plainly wrong, else mostly REMOTE_AWAY.
 */
int fetch_round(struct fetch *fetch, source_question *ask, void *context,
		struct layerfs_error *err);

/* Whether that is due after a request has failed with @code. */
bool fetch_needs_fresh_look(const struct fetch *fetch, int code);

/* For `do ret = ...; while (fetch_retry(fetch, &ret, err));`, which waits for any bytes at all. */
bool fetch_retry(struct fetch *fetch, int *ret, struct layerfs_error *err);

/*
 * Repeats @attempt, with each source first in turn, for as long as it finds wrong bytes. The
 * -EBADMSG stays if the timeout ends that, or if the layer has no source.
 */
int fetch_until_right(struct fetch *fetch,
		      int (*attempt)(struct fetch *fetch, void *context, struct layerfs_error *err),
		      void *context, struct layerfs_error *err);

/* Around a fetch that a reader waits for, so that it is counted and knows of those before it. */
void fetch_begin_read(struct fetch *fetch);
void fetch_end_read(struct fetch *fetch, bool has_failed);
/* True if such a fetch has just failed. What is not needed at once then stays away. */
bool fetch_is_failing(const struct fetch *fetch);
