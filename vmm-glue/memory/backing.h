/* A snapshot's file as a memory maps it, and the bytes that it has, whatever the guest wrote. */
#pragma once

#include "vmm-glue/compose/plan.h"
#include "vmm-glue/memory/marks.h"

/* Past this many layers, pristine bytes come from the flat file. */
#define MAX_VIEWS 32

/* A whole source, mapped read-only. It shares the page cache that the memory is mapped from. */
struct view {
	uint32_t source;
	uint8_t *bytes;
	size_t len;
};

struct backing {
	struct snapshot_file *file; /* NULL for the zeros that a cold VM starts on */
	struct plan plan;
	uint64_t pages;
	unsigned further_owners; /* so many calls of backing_free() leave it alone */

	struct view views[MAX_VIEWS];
	size_t view_count;
	struct marks *proven; /* pages that the views have served; NULL at first */
};

/* Takes @file, always. Its plan has at most @budget segments. */
int backing_new(struct snapshot_file *file, size_t budget, struct backing **backing,
		struct layerfs_error *err);
/* Refuses a file of more than @max_size bytes before it reads its map. */
int backing_open(const char *path, uint64_t max_size, size_t budget, struct backing **backing,
		 struct layerfs_error *err);
int backing_zeros(uint64_t pages, struct backing **backing, struct layerfs_error *err);
void backing_free(struct backing *backing);
DEFINE_CLEANUP(struct backing *, backing_free)

/* From now on it is mapped from the flat file alone. Cannot fail. */
void backing_flatten(struct backing *backing);

/*
 * The bytes of a piece of the plan that is not zeros, or NULL if they cannot be read. It makes no
 * system call for pages that it has served before.
 */
const uint8_t *backing_pristine(struct backing *backing, const struct segment *piece);
/* Unmaps the views, so that their pages can leave the page cache. */
void backing_drop_views(struct backing *backing);
