#include "fs/cache/detector.h"

#include <sys/utsname.h>

#include "support/io.h"

#define USUAL_REQUEST_PAGES 32
#define HUGE_READAHEAD_PAGES 1024
/* A reader that has taken so many pages in a row is scanning: by single faults, and at all. */
#define SCAN_FAULTS 16
#define SCAN_PAGES 128
/* Cached pages make gaps in a scan, and two threads may note their requests in either order. */
#define MAX_GAP_PAGES 64
#define MAX_WINDOW_PAGES (64 * MIB / PAGE_BYTES)
/* The reader waits until all of such a window is here. */
#define MAX_FETCHED_WINDOW_PAGES (8 * MIB / PAGE_BYTES)
/* So many scattered reads of one file within a second are random access. */
#define RANDOM_READS 32
#define RANDOM_NS 1000000000ULL

/* Linux 6 asks for more than usual only after MADV_HUGEPAGE. Linux 7 does for a large read(2). */
static bool is_huge_readahead(uint64_t pages)
{
	struct utsname system;

	return pages > USUAL_REQUEST_PAGES && uname(&system) == 0 &&
	       string_starts(system.release, "6.");
}

static bool is_one_of_many(struct content *content)
{
	const uint64_t now = now_ns();

	if (now - content->scattered_since > RANDOM_NS) {
		content->scattered_since = now;
		content->scattered_reads = 0;
	}
	return content->scattered_reads++ >= RANDOM_READS;
}

struct pattern detect_pattern(struct open_file *file, const struct mount_options *options,
			      struct page_range read, bool fills_cache)
{
	const uint64_t end = read.page + read.count;
	const uint64_t limit = file->has_used_remote ? MAX_FETCHED_WINDOW_PAGES : MAX_WINDOW_PAGES;
	const uint64_t reached = file->sequence_end;
	uint64_t start = file->sequence_start;
	const uint64_t covered = MAX(reached, file->window_end),
		       behind = reached - MIN(start, reached);
	/* Faults that ascend with gaps may as well be a guest's, which wants nothing between. */
	const uint64_t gap = read.count > 1 || !fills_cache || options->record ? MAX_GAP_PAGES : 0;
	struct pattern pattern = { .is_fault = read.count <= MAX(pages_in(options->readahead), 1),
				   .touched = read };

	/* Its pieces between cached pages are short. It is of use only to a scan. */
	if (fills_cache && is_huge_readahead(read.count))
		file->has_huge_readahead = true;
	if (file->has_huge_readahead && fills_cache && read.count > 1) {
		pattern.is_fault = false;
		pattern.is_unwanted = behind < SCAN_PAGES || end < start ||
				      read.page > covered + HUGE_READAHEAD_PAGES;
		if (!pattern.is_unwanted)
			file->window_end = MAX(covered, end);
		return pattern;
	}

	if (read.page < start || read.page > covered + gap || end + MAX_GAP_PAGES < reached) {
		file->sequence_start = start = read.page;
		file->window_end = 0;
	} else if (end <= reached) {
		return pattern;
	} else if (covered > reached && !options->record) {
		pattern.touched = (struct page_range){ reached, end - reached };
	}
	file->sequence_end = end;

	if (end <= file->window_end) {
		/* A reader that overtakes its window fetches the rest of that itself. */
		pattern.ahead = MIN(covered - end, MAX_FETCHED_WINDOW_PAGES);
	} else if (end - start < (read.count == 1 && fills_cache ? SCAN_FAULTS : SCAN_PAGES)) {
		pattern.is_random = fills_cache && read.count < USUAL_REQUEST_PAGES &&
				    is_one_of_many(file->content);
	} else if (fills_cache && options->readahead && !options->record) {
		pattern.window.page = end;
		pattern.window.count =
			MIN(MIN(end - start, limit), pages_in(file->content->measures.size) - end);
		file->window_end = end + pattern.window.count;
	} else if (end - start >= SCAN_PAGES) {
		pattern.ahead = MIN(end - start, MAX_FETCHED_WINDOW_PAGES);
	}
	return pattern;
}
