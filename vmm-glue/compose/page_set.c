#include "vmm-glue/compose/page_set.h"

#include <string.h>

size_t page_set_find(const page_set *set, uint64_t page)
{
	size_t low = 0, high = set->count;

	while (low < high) {
		size_t middle = low + (high - low) / 2;

		if (range_end(&set->items[middle]) <= page)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

int page_set_add(page_set *set, uint64_t page, uint64_t count)
{
	uint64_t end = page + count;
	size_t first, past;

	if (count == 0)
		return 0;
	if (set->count == 0 || range_end(&set->items[set->count - 1]) < page)
		return array_push(set, (struct page_range){ page, count });

	/* The runs from first to past touch the new one, and give way to it. */
	first = set->count - 1;
	if (page < set->items[first].page)
		first = page ? page_set_find(set, page - 1) : 0;
	for (past = first; past < set->count && set->items[past].page <= end; past++) {
		page = MIN(page, set->items[past].page);
		end = MAX(end, range_end(&set->items[past]));
	}
	if (past == first && array_reserve(set, 1) < 0)
		return -ENOMEM;
	memmove(set->items + first + 1, set->items + past,
		(set->count - past) * sizeof(*set->items));
	set->count = first + 1 + (set->count - past);
	set->items[first] = (struct page_range){ page, end - page };
	return 0;
}

/* Goes through a set in ascending order. */
struct cursor {
	const page_set *set;
	size_t next;
};

/* Says whether @page is in the set, and lowers @until to where that changes. */
static bool cursor_holds(struct cursor *cursor, uint64_t page, uint64_t *until)
{
	for (; cursor->next < cursor->set->count; cursor->next++) {
		const struct page_range *run = &cursor->set->items[cursor->next];

		if (page < range_end(run)) {
			*until = MIN(*until, page < run->page ? run->page : range_end(run));
			return page >= run->page;
		}
	}
	return false;
}

/* @keep says which pages stay, by whether they are in @set and in @other. */
static int combine(page_set *set, const page_set *other, const bool keep[2][2])
{
	CLEANUP(array_freep) page_set result = { 0 };
	struct cursor ours = { .set = set }, theirs = { .set = other };
	page_set old = *set;

	for (uint64_t page = 0, until; page < UINT64_MAX; page = until) {
		bool in_set, in_other;

		until = UINT64_MAX;
		in_set = cursor_holds(&ours, page, &until);
		in_other = cursor_holds(&theirs, page, &until);
		if (keep[in_set][in_other] && page_set_add(&result, page, until - page) < 0)
			return -ENOMEM;
	}
	*set = result;
	result = old;
	return 0;
}

int page_set_unite(page_set *set, const page_set *other)
{
	static const bool either[2][2] = { { false, true }, { true, true } };

	return other->count ? combine(set, other, either) : 0;
}

int page_set_subtract(page_set *set, const page_set *other)
{
	static const bool first_alone[2][2] = { [true][false] = true };

	return set->count && other->count ? combine(set, other, first_alone) : 0;
}

int page_set_intersect(page_set *set, const page_set *other)
{
	static const bool both[2][2] = { [true][true] = true };

	return combine(set, other, both);
}

int page_set_add_part(page_set *set, const page_set *other, struct page_range range)
{
	for (size_t i = page_set_find(other, range.page);
	     i < other->count && other->items[i].page < range_end(&range); i++) {
		const uint64_t page = MAX(range.page, other->items[i].page);
		const uint64_t end = MIN(range_end(&range), range_end(&other->items[i]));

		if (page_set_add(set, page, end - page) < 0)
			return -ENOMEM;
	}
	return 0;
}

void page_set_drop_shorter(page_set *set, uint64_t pages)
{
	size_t kept = 0;

	for (size_t i = 0; i < set->count; i++)
		if (set->items[i].count >= pages)
			set->items[kept++] = set->items[i];
	set->count = kept;
}

bool page_set_covers(const page_set *set, struct page_range range)
{
	const size_t at = page_set_find(set, range.page);

	return at < set->count && set->items[at].page <= range.page &&
	       range_end(&set->items[at]) >= range_end(&range);
}

uint64_t page_set_pages(const page_set *set)
{
	uint64_t pages = 0;

	for (size_t i = 0; i < set->count; i++)
		pages += set->items[i].count;
	return pages;
}
