/* Where each page of a snapshot's file can be mapped from: its MAPS file, parsed. */
#pragma once

#include "vmm-glue/compose/page_set.h"
#include "vmm-glue/compose/snapshot_file.h"

/* The sources that every plan has. Layers' files follow. */
enum {
	SOURCE_ZERO, /* anonymous memory */
	SOURCE_FLAT, /* the snapshot's own file */
	SOURCE_FIRST_LAYER,
};

struct plan_source {
	char path[sizeof("layers//pages") + ID_HEX_DIGITS]; /* below the mount's root */
};

struct segment {
	uint64_t page, count;
	uint64_t source_page;
	uint32_t source;
};

static inline uint64_t segment_end(const struct segment *segment)
{
	return segment->page + segment->count;
}

typedef ARRAY(struct segment) segment_list;

/* The segments ascend, without gaps. Zeroed, it is empty. */
struct plan {
	segment_list segments;
	ARRAY(struct plan_source) sources;
};

int plan_load(const struct snapshot_file *file, struct plan *plan, struct layerfs_error *err);
/* Reads the MAPS file @fd of a file of @length bytes. -EPROTO unless it covers just that. */
int plan_parse(int fd, uint64_t length, struct plan *plan, struct layerfs_error *err);
/* Makes @plan one segment of SOURCE_ZERO or SOURCE_FLAT. Returns 0 or -ENOMEM. */
int plan_uniform(struct plan *plan, uint32_t source, uint64_t page, uint64_t count);
void plan_free(struct plan *plan);

/* True for the bottom layer's flat file, which has each of its pages at that page's own offset. */
bool plan_source_is_bottom(const struct plan *plan, uint32_t source);
/* The segment that holds @page, cut to [@page, @end), which must be in the plan or be empty. */
struct segment plan_piece(const struct plan *plan, uint64_t page, uint64_t end);

/* Visits the parts of @plan's segments that lie in the struct page_range *@range. */
#define FOR_EACH_PIECE(piece, plan, range)                                                         \
	for (struct segment piece = plan_piece(plan, (range)->page, range_end(range));             \
	     (piece).count; (piece) = plan_piece(plan, segment_end(&(piece)), range_end(range)))

/* Drops all but @count pages from @page on: at least one, and all in the plan. */
void plan_crop(struct plan *plan, uint64_t page, uint64_t count);
/* Gives the most fragmented ranges to SOURCE_FLAT, until at most @budget segments are left. */
int plan_limit(struct plan *plan, size_t budget);
/* Adds the pages of SOURCE_ZERO. Returns 0 or -ENOMEM. */
int plan_zeros(const struct plan *plan, page_set *zeros);
/* Adds the pages that two plans of one range map differently. Returns 0 or -ENOMEM. */
int plan_diff(const struct plan *a, const struct plan *b, bool same_flat, page_set *differing);
/* How many mappings composing @pages can add. */
size_t plan_count_mappings(const struct plan *plan, const page_set *pages);
/* Takes the deltas out of the page cache, but for the pages that some process has mapped. */
void plan_evict(const struct plan *plan, const struct snapshot_file *file, bool with_bottom);
