/*
 * The one layer writer: pages from any source in, a layer of those that differ out.
 *
 * Batches of 1 MiB pass five stages: next, examine (read, find zeros, hash), plan (keep what
 * differs), compress and append. Examine and compress run on all cores. The others, which make all
 * decisions, run in order.
 */
#pragma once

#include "layers/read/stack.h"
#include "layers/store/staging.h"
#include "layers/write/source.h"

/* The file that a delta lies on. */
struct parent_name {
	struct layerfs_snapshot *snapshot;
	const char *path;
};

/* For a store that cannot fetch by itself: has pages of @file fetched into it. */
struct parent_fetcher {
	void (*fetch)(const struct parent_fetcher *fetcher, struct parent_name file,
		      struct page_range pages);
};

struct writer_options {
	const struct stack *parent; /* NULL for a base */
	struct layerfs_compression compression;
	bool dedup;
	bool keeps_zero_runs; /* without a parent, for a layer that will lie over others */
	struct progress *progress;
	const struct parent_fetcher *fetcher; /* may be NULL */
	struct parent_name name;	      /* for @fetcher */
};

/*
 * Leaves the layer in @staging and opens it there; *@layer is NULL if no page differs. A stream
 * that ends before its parent does gives a layer of the parent's length, which is not published.
 */
int writer_write(struct staging *staging, struct page_source *source,
		 const struct writer_options *options, struct layer **layer,
		 struct layerfs_error *err);

/* Leaves another encoding of @layer in @staging. @pages gives its data pages, packed. */
int writer_recode(struct staging *staging, struct layer *layer, struct page_source *pages,
		  const struct writer_options *options, uint64_t *stored_bytes,
		  struct layerfs_error *err);
