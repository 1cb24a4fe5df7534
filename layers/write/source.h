/* What the layer writer reads pages from: a file, a pipe, a diff, a process, a guest. */
#pragma once

#include <layerfs/common.h>

#include "support/cleanup.h"
#include "support/error.h"
#include "support/pipeline.h"
#include "support/progress.h"

#define BATCH_PAGES ((size_t)256)

struct source_run {
	uint64_t page, count;
	bool zero; /* known to be zeros, and so without bytes in the batch */
};

/* Runs ascend through the whole stream. A page in no run is as the parent has it. */
struct page_batch {
	struct source_run runs[BATCH_PAGES];
	size_t run_count;
	size_t page_count; /* of the runs that have bytes */
	uint8_t *buffer;   /* room for BATCH_PAGES */
	/* Those pages, packed. It is @buffer, unless the source points it at bytes of its own. */
	const uint8_t *bytes;
};

/* Adds as many of the pages as fit, and returns how many that is. */
uint64_t batch_add(struct page_batch *batch, uint64_t page, uint64_t count, bool zero);

struct page_source {
	/* Adds the next runs to an empty batch; none at the end. One call at a time. */
	int (*next)(struct page_source *source, struct page_batch *batch,
		    struct layerfs_error *err);
	/*
	 * Fills the batch's bytes, beside other calls. @thread is below PIPELINE_MAX_THREADS. NULL
	 * if next() fills them. They must not change afterwards.
	 */
	int (*load)(struct page_source *source, struct page_batch *batch, unsigned thread,
		    struct layerfs_error *err);
	/* May be NULL. Called after the last page, to say whether the source held still. */
	int (*finish)(struct page_source *source, struct layerfs_error *err);
	/* May be NULL. */
	void (*free)(struct page_source *source);

	uint64_t length; /* of the file in bytes */
	bool is_stream;	 /* then @length is known only at the end */
	bool is_diff;	 /* it needs its parent, also one that is longer */
};

/*
 * A pipeline's first stage: empties @batch and has @source fill it, or returns PIPELINE_END. The
 * batch starts zeroed, and its owner frees its buffer in the end.
 */
int source_next(struct page_source *source, struct page_batch *batch, struct layerfs_error *err);

/*
 * Loads all of @source on all cores and hands each batch to @consume, in order. @consume may be
 * NULL. @progress advances by the bytes that were loaded.
 */
int source_drain(struct page_source *source, struct progress *progress,
		 int (*consume)(void *context, const struct page_batch *batch,
				struct layerfs_error *err),
		 void *context, struct layerfs_error *err);

static inline void source_free(struct page_source *source)
{
	if (source && source->free)
		source->free(source);
}
DEFINE_CLEANUP(struct page_source *, source_free)

/*
 * A source of the given runs, for callers to embed. With @packed their pages come from there, else
 * the caller sets source.load. Both arrays must outlive it.
 */
struct runs_source {
	struct page_source source;
	const struct source_run *runs, *end;
	uint64_t taken; /* pages of the first run */
	const uint8_t *packed;
};

void runs_source_init(struct runs_source *source, uint64_t length, const struct source_run *runs,
		      size_t count, const uint8_t *packed);
