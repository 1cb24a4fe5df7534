#include "vmm-glue/shim/table.h"

#include <stdatomic.h>

#include "vmm-glue/compose/anchor.h"
#include "vmm-glue/compose/budget.h"

/* Further mappings stay flat. */
#define MAX_RECORDS 1024

struct record {
	/* Read without the lock. Both are 0 in a free record. */
	_Atomic uint64_t page, end;
	uint64_t origin;   /* where page 0 of the file would be */
	page_set composed; /* what has been neither unmapped nor mapped over */
	char *path;
	void *anchor;
	size_t mappings;
};

static struct record records[MAX_RECORDS];
static atomic_size_t records_used;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void take_lock(void)
{
	pthread_mutex_lock(&lock);
}

static void release_lock(void)
{
	pthread_mutex_unlock(&lock);
}

__attribute__((constructor)) static void keep_lock_across_fork(void)
{
	pthread_atfork(take_lock, release_lock, release_lock);
}

/* The next record after @last, or the first, that overlaps @range; or NULL. */
static struct record *next_overlap(struct record *last, struct page_range range)
{
	for (struct record *at = last ? last + 1 : records; at < records + records_used; at++)
		if (at->page < range_end(&range) && at->end > range.page)
			return at;
	return NULL;
}

static void record_free(struct record *record)
{
	record->end = 0;
	record->page = 0;
	anchor_free(TAKE_PTR(record->anchor));
	budget_account(&record->mappings, 0);
	free(TAKE_PTR(record->path));
	free(record->composed.items);
	record->composed = (page_set){ 0 };
}

/* An anchor that cannot be replaced stays: it still holds the lease. */
static void record_anchor(struct record *record, int fd)
{
	void *anchor = anchor_create(fd, record->page * PAGE_BYTES, record->end * PAGE_BYTES,
				     (record->page - record->origin) * PAGE_BYTES);

	if (anchor) {
		anchor_free(record->anchor);
		record->anchor = anchor;
	}
}

static void record_anchor_anew(struct record *record)
{
	CLEANUP(closep) int fd = open(record->path, O_RDONLY | O_CLOEXEC);

	if (fd >= 0)
		record_anchor(record, fd);
}

/* It has no composed pages and no anchor yet. */
static struct record *record_new(const char *path, struct page_range range, uint64_t origin)
{
	struct record *record = records;

	while (record < records + records_used && record->path)
		record++;
	if (record == records + MAX_RECORDS)
		return NULL;
	record->path = strdup(path);
	if (!record->path)
		return NULL;
	record->origin = origin;
	record->page = range.page;
	record->end = range_end(&range);
	if (record == records + records_used)
		records_used++;
	return record;
}

int table_add(const struct snapshot_file *file, struct page_range range, uint64_t file_page,
	      size_t mappings)
{
	LOCK_SCOPE(&lock);
	struct record *record = record_new(file->path, range, range.page - file_page);

	if (!record)
		return -ENOMEM;
	record_anchor(record, file->fd);
	if (!record->anchor || page_set_add(&record->composed, range.page, range.count) < 0) {
		record_free(record);
		return -ENOMEM;
	}
	budget_account(&record->mappings, mappings);
	return 0;
}

static void cut(struct page_range range, bool unmapped)
{
	if (!next_overlap(NULL, range))
		return;

	LOCK_SCOPE(&lock);
	for (struct record *record = NULL; (record = next_overlap(record, range));) {
		bool at_start = range.page <= record->page,
		     at_end = range_end(&range) >= record->end;

		page_set_subtract(&record->composed, &SINGLE_RUN(range));
		if ((at_start && at_end) || record->composed.count == 0) {
			record_free(record);
		} else if (unmapped && (at_start || at_end)) {
			if (at_start)
				record->page = range_end(&range);
			else
				record->end = range.page;
			record_anchor_anew(record);
		}
	}
}

void table_cover(struct page_range range)
{
	cut(range, false);
}

void table_remove(struct page_range range)
{
	cut(range, true);
}

static void copy_record(const struct record *record, struct page_range range, uint64_t shift)
{
	CLEANUP(array_freep) page_set part = { 0 };
	uint64_t page = MAX(range.page, record->page), end = MIN(range_end(&range), record->end);
	struct record *copy;

	if (page_set_add_part(&part, &record->composed, range) < 0 || part.count == 0)
		return;
	copy = record_new(record->path, (struct page_range){ page + shift, end - page },
			  record->origin + shift);
	if (!copy)
		return;
	for (size_t i = 0; i < part.count; i++)
		part.items[i].page += shift;
	copy->composed = TAKE_VALUE(part, (page_set){ 0 });
	budget_account(&copy->mappings, MIN(record->mappings, end - page));
	record_anchor_anew(copy);
}

void table_copy(struct page_range range, uint64_t page)
{
	LOCK_SCOPE(&lock);

	for (struct record *record = NULL; (record = next_overlap(record, range));)
		copy_record(record, range, page - range.page);
}

int table_find(struct page_range range, page_set *composed)
{
	if (!next_overlap(NULL, range))
		return 0;

	LOCK_SCOPE(&lock);
	for (struct record *record = NULL; (record = next_overlap(record, range));)
		if (page_set_add_part(composed, &record->composed, range) < 0)
			return -ENOMEM;
	return 0;
}

int table_source(uint64_t page, char **path, uint64_t *file_page)
{
	const struct page_range range = { page, 1 };
	LOCK_SCOPE(&lock);

	for (struct record *record = NULL; (record = next_overlap(record, range));) {
		if (page_set_covers(&record->composed, range)) {
			*file_page = page - record->origin;
			*path = strdup(record->path);
			return *path ? 0 : -ENOMEM;
		}
	}
	return -EFAULT;
}
