#include "fs/cache/learn.h"

#include "layers/read/map_entry.h"
#include "support/bitmap.h"

/* A group is judged by its own probe and those of so many on each side. */
#define NEIGHBOURS ((size_t)4)
/* Smaller shares of new and of dropped pages are not worth a new record. */
#define SHARE_ADDED 512
#define SHARE_DROPPED 32

enum verdict {
	UNKNOWN, /* the group was cached already, or never prefetched */
	USED,
	UNUSED,
};

/* A page of the set that was wanted when the prefetcher had read only so many. */
struct late_page {
	uint64_t page, prefetched;
};

struct lesson {
	const struct page_order *set;
	const struct stack *stack;
	size_t probe;
	bool is_composed, is_incomplete;

	/* By page. */
	uint64_t *in_set, *was_dropped, *was_read, *was_touched, *was_faulted;
	size_t prefetched, new_faults;
	page_list returned, added; /* not of the set: those that it once had, and the others */
	ARRAY(struct late_page) late;

	uint8_t *verdicts; /* by group */
	size_t groups, probes_faulted;
};

static void lesson_free(struct lesson *lesson)
{
	free(lesson->in_set);
	free(lesson->was_dropped);
	free(lesson->was_read);
	free(lesson->was_touched);
	free(lesson->was_faulted);
	free(lesson->returned.items);
	free(lesson->added.items);
	free(lesson->late.items);
	free(lesson->verdicts);
}

static void note_touch(void *context, uint64_t page, enum touch touch)
{
	struct lesson *lesson = context;
	const bool is_recorded = !(lesson->set->flags & SET_LEARNT);

	bitmap_set(lesson->was_read, page);
	lesson->prefetched += touch == TOUCH_PREFETCH;
	if (touch == TOUCH_PREFETCH || (touch == TOUCH_SCAN && !is_recorded) ||
	    bitmap_set(lesson->was_touched, page))
		return;
	if (touch == TOUCH_FAULT)
		bitmap_set(lesson->was_faulted, page);
	if (!bitmap_has(lesson->in_set, page)) {
		page_list *list =
			bitmap_has(lesson->was_dropped, page) ? &lesson->returned : &lesson->added;

		lesson->is_incomplete |= array_push(list, page) < 0;
		lesson->new_faults += touch == TOUCH_FAULT;
	} else if (lesson->prefetched > 0) {
		array_push(&lesson->late, (struct late_page){ page, lesson->prefetched });
	}
}

static enum verdict judge(struct lesson *lesson, size_t group)
{
	const uint64_t *pages = lesson->set->pages.items + group * PROBED_GROUP_PAGES;
	const size_t count =
		MIN(PROBED_GROUP_PAGES, lesson->set->pages.count - group * PROBED_GROUP_PAGES);
	size_t read = 0;

	/* A composed mapping has zeros that no file gives. */
	if (lesson->probe >= count ||
	    (lesson->is_composed && !map_entry_at(lesson->stack, pages[lesson->probe]).layer))
		return UNKNOWN;
	lesson->probes_faulted += bitmap_has(lesson->was_faulted, pages[lesson->probe]);
	if (bitmap_has(lesson->was_read, pages[lesson->probe]))
		return USED;
	for (size_t i = 0; i < count; i++)
		read += bitmap_has(lesson->was_read, pages[i]);
	return read > count / 2 ? UNUSED : UNKNOWN;
}

/* Whether 4 in 9 of the probes went unread, in the groups from @first to before @end. */
static bool is_mostly_unused(const struct lesson *lesson, size_t first, size_t end)
{
	size_t known = 0, unused = 0;

	for (size_t i = first; i < MIN(end, lesson->groups); i++) {
		known += lesson->verdicts[i] != UNKNOWN;
		unused += lesson->verdicts[i] == UNUSED;
	}
	return unused * 9 >= known * 4;
}

/* One whose own probe was read may just be the last before a stale stretch. */
static bool is_stale(const struct lesson *lesson, size_t group)
{
	const size_t first = group - MIN(group, NEIGHBOURS), end = group + NEIGHBOURS + 1;

	return lesson->verdicts[group] != UNKNOWN && is_mostly_unused(lesson, first, end) &&
	       (lesson->verdicts[group] == UNUSED || (is_mostly_unused(lesson, first, group) &&
						      is_mostly_unused(lesson, group + 1, end)));
}

static bool is_kept(const struct lesson *lesson, size_t position)
{
	const size_t group = position / PROBED_GROUP_PAGES;

	if (bitmap_has(lesson->was_touched, lesson->set->pages.items[position]))
		return true;
	return !is_stale(lesson, group) && !(position % PROBED_GROUP_PAGES == lesson->probe &&
					     lesson->verdicts[group] == UNUSED);
}

/*
 * A VM that is stopped early leaves probes unread too. So a restore that used little of the set,
 * and nothing else, only raises a doubt, which the next such restore confirms.
 */
static bool may_drop(const struct lesson *lesson, uint32_t *flags)
{
	const size_t reused = lesson->probes_faulted * PROBED_GROUP_PAGES;
	size_t judged = 0;

	for (size_t i = 0; i < lesson->groups; i++)
		judged += lesson->verdicts[i] != UNKNOWN;
	if (judged == 0 || (lesson->probes_faulted < 2 && lesson->new_faults < MIN_RESTORE_PAGES))
		return false;
	if (*flags & SET_DOUBTED ||
	    lesson->new_faults >= MAX(reused, (size_t)2 * PROBED_GROUP_PAGES) ||
	    reused + lesson->new_faults >= judged * PROBED_GROUP_PAGES / 2) {
		*flags &= ~(uint32_t)SET_DOUBTED;
		return true;
	}
	*flags |= SET_DOUBTED;
	return false;
}

/*
 * New pages go last, so that those which were wanted only once fall together. Dropped ones are
 * remembered for a while: one that returns is not among those.
 */
static int merge(const struct lesson *lesson, bool drops, struct page_order *better)
{
	const page_list *old = &lesson->set->pages, *dropped = &lesson->set->dropped;
	const struct late_page *late = lesson->late.items;
	CLEANUP(freep) uint64_t *is_placed = bitmap_new(pages_in(lesson->stack->length));
	size_t next = 0;

	if (!is_placed || array_reserve(&better->pages, old->count) < 0 ||
	    array_reserve(&better->dropped, old->count) < 0)
		return -ENOMEM; /* NOLINT(clang-analyzer-unix.Malloc) */
	for (size_t i = 0; i < old->count; i++) {
		page_list *list = !drops || is_kept(lesson, i) ? &better->pages : &better->dropped;

		for (; next < lesson->late.count && late[next].prefetched <= i; next++)
			if (!bitmap_set(is_placed, late[next].page))
				better->pages.items[better->pages.count++] = late[next].page;
		if (!bitmap_set(is_placed, old->items[i]))
			list->items[list->count++] = old->items[i];
	}
	for (size_t i = 0; i < dropped->count && better->dropped.count < old->count / 2; i++)
		if (!bitmap_has(lesson->was_touched, dropped->items[i]))
			better->dropped.items[better->dropped.count++] = dropped->items[i];
	return array_append(&better->pages, lesson->returned.items, lesson->returned.count)
		       ?: array_append(&better->pages, lesson->added.items, lesson->added.count);
}

bool learn(const struct page_order *set, size_t probe, const struct trace *trace,
	   const struct stack *stack, struct page_order *better)
{
	const uint64_t end = pages_in(stack->length);
	const size_t count = set->pages.count, groups = div_round_up(count, PROBED_GROUP_PAGES);
	CLEANUP(lesson_free)
	struct lesson lesson = { .set = set,
				 .stack = stack,
				 .probe = probe,
				 .in_set = bitmap_new(end),
				 .was_dropped = bitmap_new(end),
				 .was_read = bitmap_new(end),
				 .was_touched = bitmap_new(end),
				 .was_faulted = bitmap_new(end),
				 .verdicts = calloc(groups + 1, 1),
				 .groups = groups };
	size_t added;

	*better = (struct page_order){ .flags = set->flags };
	if (!lesson.in_set || !lesson.was_dropped || !lesson.was_read || !lesson.was_touched ||
	    !lesson.was_faulted || !lesson.verdicts)
		return false; /* NOLINT(clang-analyzer-unix.Malloc) */
	for (size_t i = 0; i < count; i++)
		bitmap_set(lesson.in_set, set->pages.items[i]);
	for (size_t i = 0; i < set->dropped.count; i++)
		bitmap_set(lesson.was_dropped, set->dropped.items[i]);
	for (size_t i = 0; i < trace->readers.count; i++)
		lesson.is_composed |= trace->readers.items[i].layer != NULL;
	if (trace_each(trace, stack, note_touch, &lesson) < 0 || lesson.is_incomplete)
		return false;
	for (size_t group = 0; group < groups; group++)
		lesson.verdicts[group] = (uint8_t)judge(&lesson, group);
	if (merge(&lesson, may_drop(&lesson, &better->flags), better) < 0 ||
	    better->pages.count == 0)
		return false;

	added = lesson.returned.count + lesson.added.count;
	if (!(set->flags & SET_LEARNT))
		return added > 0;
	if (lesson.probes_faulted == 0 && added < MIN_RESTORE_PAGES)
		return false;
	return added > count / SHARE_ADDED || better->flags != set->flags ||
	       count + added - better->pages.count > count / SHARE_DROPPED;
}
