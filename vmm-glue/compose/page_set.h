/* Sets of pages, as runs. Calls that return an int return 0 or -ENOMEM. */
#pragma once

#include "layers/write/source.h"
#include "support/array.h"

/* The runs ascend and do not touch. Zeroed, it is empty. Release it with CLEANUP(array_freep). */
typedef ARRAY(struct page_range) page_set;

/* A set to read from, of the one struct page_range in the variable @range. */
#define SINGLE_RUN(range) ((const page_set){ .items = &(range), .count = (range).count > 0 })

static inline uint64_t range_end(const struct page_range *range)
{
	return range->page + range->count;
}

/* Cheapest in ascending order. */
int page_set_add(page_set *set, uint64_t page, uint64_t count);
/* Each of these leaves its result in @set, or @set as it was. */
int page_set_unite(page_set *set, const page_set *other);
int page_set_subtract(page_set *set, const page_set *other);
int page_set_intersect(page_set *set, const page_set *other);
/* Adds the pages of @other that lie in @range. */
int page_set_add_part(page_set *set, const page_set *other, struct page_range range);
/* Keeps the runs of at least @pages. */
void page_set_drop_shorter(page_set *set, uint64_t pages);

bool page_set_covers(const page_set *set, struct page_range range);
uint64_t page_set_pages(const page_set *set);
/* The position of the first run that ends after @page; the count of runs if there is none. */
size_t page_set_find(const page_set *set, uint64_t page);
