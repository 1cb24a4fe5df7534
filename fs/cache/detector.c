#include "fs/cache/detector.h"

#include "support/io.h"

/* The most that the kernel asks for at once, but for a large read(2) or after MADV_HUGEPAGE. */
#define USUAL_REQUEST_BYTES (128 * KIB)
/* A reader that has taken so much without a gap is scanning. */
#define SCAN_BYTES (512 * KIB)
#define MAX_WINDOW_BYTES (64 * MIB)
/* The reader waits until all of such a window is here. */
#define MAX_FETCHED_WINDOW_BYTES (8 * MIB)
/* So many scattered reads of one file within a second are random access. */
#define RANDOM_READS 32
#define RANDOM_NS 1000000000ULL

bool is_huge_readahead(size_t len)
{
	return len > USUAL_REQUEST_BYTES;
}

static bool is_random(struct open_file *file, uint64_t offset, size_t len)
{
	const uint64_t start = file->sequence_start, end = file->sequence_end, now = now_ns();
	struct content *content = file->content;

	if (len >= USUAL_REQUEST_BYTES || (end - start >= USUAL_REQUEST_BYTES && offset >= start &&
					   offset <= end + USUAL_REQUEST_BYTES))
		return false;
	if (now - content->scattered_since > RANDOM_NS) {
		content->scattered_since = now;
		content->scattered_reads = 0;
	}
	return content->scattered_reads++ >= RANDOM_READS;
}

/* The window doubles for as long as the scan goes on. */
static struct page_range extend_sequence(struct open_file *file, uint64_t slack, uint64_t offset,
					 size_t len)
{
	const uint64_t limit = file->has_used_remote ? MAX_FETCHED_WINDOW_BYTES : MAX_WINDOW_BYTES;
	uint64_t start = file->sequence_start, end = file->sequence_end, ahead = 0;

	/* Such readahead looks like a scan, and so do its pieces between cached pages. */
	if (is_huge_readahead(len))
		file->has_huge_readahead = true;
	if ((file->has_huge_readahead && len > PAGE_BYTES) ||
	    (offset + len <= end && offset >= start && end - offset <= MAX_WINDOW_BYTES))
		return (struct page_range){ 0 };

	/* Two threads may note their requests in either order. */
	if (offset < start || offset > end + slack || offset + len < end)
		file->sequence_start = start = offset;
	end = offset + len;
	if (end - start >= SCAN_BYTES)
		ahead = MIN(MIN(end - start, limit), file->content->measures.size - end);
	file->sequence_end = end + ahead;
	return (struct page_range){ end / PAGE_BYTES, pages_in(ahead) };
}

/* With no window to leap over, a scan is the reads that follow each other. */
static uint64_t extend_without_window(struct open_file *file, uint64_t offset, size_t len)
{
	const uint64_t end = atomic_exchange(&file->sequence_end, offset + len);
	uint64_t behind;

	if (offset > end + SCAN_BYTES || offset + SCAN_BYTES < end || offset < file->sequence_start)
		file->sequence_start = offset;
	behind = offset - MIN(offset, file->sequence_start);
	return behind < SCAN_BYTES ? 0 : MIN(behind, MAX_FETCHED_WINDOW_BYTES) / PAGE_BYTES;
}

struct pattern detect_pattern(struct open_file *file, const struct mount_options *options,
			      uint64_t offset, size_t len, bool fills_cache)
{
	const bool is_prefetched = fills_cache && !options->record;
	struct pattern pattern = { .is_random = is_prefetched && is_random(file, offset, len) };
	uint64_t end;

	if (!is_prefetched || !options->readahead) {
		pattern.ahead = extend_without_window(file, offset, len);
		return pattern;
	}
	pattern.window = extend_sequence(file, options->readahead, offset, len);
	/* A reader that overtakes the prefetch of its window fetches the rest of that itself. */
	end = file->sequence_end;
	if (offset >= file->sequence_start && offset + len < end &&
	    end - (offset + len) <= MAX_FETCHED_WINDOW_BYTES)
		pattern.ahead = (end - (offset + len)) / PAGE_BYTES;
	return pattern;
}
