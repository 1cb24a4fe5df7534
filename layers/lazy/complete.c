#include "layers/lazy/complete.h"

#include <fcntl.h>

#include "layers/audit.h"
#include "layers/lazy/copy/chunk_writer.h"
#include "layers/lazy/multirange.h"
#include "layers/lazy/origin.h"
#include "support/bytes.h"
#include "support/io.h"
#include "support/parallel.h"
#include "support/pipeline.h"

#define LONGEST_SLICE_BYTES (32 * MIB)
/* A lone stream runs beside guests, which wait for it where they need the same bytes. */
#define SHORTEST_SLICE_BYTES (4 * MIB)
/* Up to these sizes a second round trip would cost more than fetching the bytes in one. */
#define SMALL_LAYER_BYTES MIB
#define TINY_LAYER_BYTES (32 * KIB) /* the same for a lazy pull */
#define SMALL_METADATA_BYTES (4 * MIB)
#define ENTRIES_AT_ONCE ((size_t)1024)
#define COPY_BYTES (MAX_FRAME_PAGES * PAGE_BYTES)
#define UNCHECKED_BYTES (256 * MIB)

struct completion {
	struct fetch *fetch;
	struct partial partial;
	struct reverse_table reverse;
	uint64_t slice_bytes;
	bool is_all_new; /* every frame has been checked just now, as it arrived */
	atomic_int wrong_slice;
	struct layerfs_error wrong;
	bool is_publishing; /* so a whole file that appears may be its own, and not durable */
};

static struct section whole_file(const struct partial *partial)
{
	return (struct section){ 0, partial->header.file_size };
}

enum metadata_extent {
	METADATA_TO_OPEN, /* of a large index, only the leaves */
	METADATA_WHOLE,
	METADATA_AND_FRAMES, /* in one request, of which nothing is kept before its end */
};

/* Sees to it that the copy has its tables and its index. */
static int fetch_metadata(struct fetch *fetch, const struct partial *partial,
			  enum metadata_extent extent, struct layerfs_error *err)
{
	const struct layer_header *header = &partial->header;
	const struct section all =
		extent == METADATA_AND_FRAMES ? whole_file(partial) : layer_metadata(header);
	int ret = 0;

	/* A header could promise terabytes. The leaves prove the index's size, which bounds the
	 * rest. */
	if (all.size > (extent == METADATA_AND_FRAMES ? UNCHECKED_BYTES : SMALL_METADATA_BYTES))
		ret = fetch_keep(fetch, partial, header->leaves, err);
	if (ret == 0 && extent == METADATA_TO_OPEN && all.size > SMALL_METADATA_BYTES)
		return fetch_keep(fetch, partial, header->page_table, err);
	return ret < 0 ? ret : fetch_keep(fetch, partial, all, err);
}

/* Slices begin with a frame, so that no two share one. */
static uint64_t start_of_slice(const struct completion *completion, size_t index)
{
	const struct section frames = completion->partial.header.frames;
	uint64_t skipped = index * completion->slice_bytes;

	return skipped < frames.size
		       ? partial_chunk_at(&completion->partial, frames.offset + skipped).offset
		       : section_end(frames);
}

static struct section slice(const struct completion *completion, size_t index)
{
	uint64_t start = start_of_slice(completion, index),
		 end = start_of_slice(completion, index + 1);

	return (struct section){ start, MAX(start, end) - start };
}

static size_t slice_count(const struct completion *completion)
{
	return div_round_up(completion->partial.header.frames.size, completion->slice_bytes);
}

/* Wrong bytes do not stop the other slices, so that the next round has only those left to fetch. */
static int fetch_slice(void *context, size_t index, struct layerfs_error *err)
{
	struct completion *completion = context;
	struct fetch fetch = *completion->fetch;
	int ret;

	fetch.backoff = backoff_start(&fetch.backoff);
	ret = fetch_keep(&fetch, &completion->partial, slice(completion, index), err);
	if (ret == -EBADMSG && atomic_exchange(&completion->wrong_slice, ret) == 0)
		completion->wrong = *err;
	return ret == -EBADMSG ? 0 : ret;
}

static bool any_ignores_ranges(const struct sources *sources)
{
	for (size_t i = 0; i < sources->count; i++)
		if (sources->items[i].remote->ignores_ranges)
			return true;
	return false;
}

static int fetch_frames(struct completion *completion, size_t streams, bool in_one_request,
			struct layerfs_error *err)
{
	const struct partial *partial = &completion->partial;
	const struct section frames = partial->header.frames;
	CLEANUP(array_freep) section_list gaps = { 0 };
	uint64_t share = streams > 1 ? div_round_up(frames.size, streams) : 0;
	size_t small = 0;
	int ret;

	completion->slice_bytes =
		in_one_request ? partial->header.file_size
			       : MIN(MAX(share, SHORTEST_SLICE_BYTES), LONGEST_SLICE_BYTES);
	if (partial_list_missing(partial, frames, &gaps) < 0)
		return error_no_memory(err);
	for (size_t i = 0; i < gaps.count; i++)
		if (gaps.items[i].size < COPY_BYTES)
			gaps.items[small++] = gaps.items[i];
	/* Lazy reads leave many small gaps, which would each take a round trip. */
	gaps.count = small;
	if (small > 1 && !in_one_request)
		fetch_ranges(completion->fetch, partial, &gaps, NULL);
	ret = parallel_for(slice_count(completion), streams, fetch_slice, completion, err);
	if (ret == 0 && completion->wrong_slice)
		return error_set(err, -EBADMSG, "%s", completion->wrong.message);
	return ret;
}

static int fetch_rest(struct completion *completion, const struct sources *sources, size_t streams,
		      struct layerfs_error *err)
{
	const struct partial *partial = &completion->partial;
	const struct layer_header *header = &partial->header;
	bool in_one_request = any_ignores_ranges(sources) || header->file_size <= SMALL_LAYER_BYTES;
	CLEANUP(array_freep) section_list gaps = { 0 };
	struct fetch *fetch = completion->fetch;
	uint64_t missing = 0;
	int ret = 0;

	/* New bytes are judged by these, so damage to them would pass for the remote's fault. */
	chunks_recheck(partial, NULL, layer_metadata(header));
	if (partial_list_missing(partial, whole_file(partial), &gaps) < 0)
		return error_no_memory(err);
	for (size_t i = 0; i < gaps.count; i++)
		missing += gaps.items[i].size;
	progress_expect(fetch->progress, missing);
	completion->is_all_new = missing == header->file_size - LAYER_HEADER_BYTES;

	if (fetch->anew && partial_has(partial, header->page_table))
		ret = fetch_tables_anew(fetch, partial, err);
	if (ret == 0)
		ret = fetch_metadata(fetch, partial,
				     in_one_request && completion->is_all_new ? METADATA_AND_FRAMES
									      : METADATA_WHOLE,
				     err);
	return ret < 0 ? ret : fetch_frames(completion, streams, in_one_request, err);
}

static int audit_file(const struct fetch *fetch, int fd, uint64_t size, struct layerfs_error *err)
{
	struct blob *blob;

	return blob_open_fd(fd, size, &blob, err)
		       ?: audit_blob(blob, &fetch->layer, fetch->progress, err);
}

/* A stored page was checked against the first data page that it holds. These are the others. */
static int check_equal_pages(struct layer *layer, const struct completion *completion,
			     struct layerfs_error *err)
{
	const struct partial *partial = &completion->partial;
	uint8_t entries[ENTRIES_AT_ONCE][PAGE_ENTRY_BYTES], hashes[2][SHA256_BYTES];
	int ret = 0;

	for (uint64_t page = 0; ret == 0 && page < partial->header.data_pages; page++) {
		size_t at = page % ENTRIES_AT_ONCE;
		uint64_t stored, first;

		if (at == 0)
			ret = partial_read(
				partial, entries,
				MIN(ENTRIES_AT_ONCE, partial->header.data_pages - page) *
					PAGE_ENTRY_BYTES,
				partial->header.page_table.offset + page * PAGE_ENTRY_BYTES, err);
		if (ret < 0)
			return ret;
		stored = load_le(entries[at], PAGE_ENTRY_BYTES);
		first = stored < partial->header.stored_pages
				? completion->reverse.data_pages[stored]
				: NO_DATA_PAGE;
		if (first == page)
			continue;
		ret = layer_page_hashes(layer, page, 1, &hashes[0], BLOB_WAIT, err)
			      ?: layer_page_hashes(layer, first, 1, &hashes[1], BLOB_WAIT, err);
		if (ret == 0 && memcmp(hashes[0], hashes[1], SHA256_BYTES) != 0)
			return error_set(err, -EBADMSG, "layer %s: its page table is wrong",
					 id_hex(&layer->id).text);
	}
	return ret;
}

static int recheck_metadata(const struct completion *completion, struct layerfs_error *err)
{
	const struct partial *partial = &completion->partial;
	CLEANUP(layer_unrefp) struct layer *layer = NULL;
	struct blob *blob;

	chunks_recheck(partial, NULL, layer_metadata(&partial->header));
	return blob_open_fd(partial->fd, partial->header.file_size, &blob, err)
		       ?: layer_open_blob(blob, &partial->id, &layer, err)
		       ?: check_equal_pages(layer, completion, err);
}

/* The first job is all but the frames, and each other a slice of those. */
static int recheck_part(void *context, size_t index, struct layerfs_error *err)
{
	const struct completion *completion = context;

	if (index == 0)
		return recheck_metadata(completion, err);
	chunks_recheck(&completion->partial, NULL, slice(completion, index - 1));
	return 0;
}

/* Pages that were hashed a moment ago are not hashed again: checksums show that they are there. */
static int check_copy(struct completion *completion, struct layerfs_error *err)
{
	const struct partial *partial = &completion->partial;

	if (completion->is_all_new && reverse_table_load(&completion->reverse, partial) &&
	    parallel_for(1 + slice_count(completion), pipeline_threads(), recheck_part, completion,
			 NULL) == 0 &&
	    partial_has(partial, whole_file(partial)))
		return 0;
	return audit_file(completion->fetch, partial->fd, partial->header.file_size, err);
}

static int keep_as_layer(const struct partial *partial, struct staging *staging,
			 const struct staged_file *file, struct layerfs_error *err)
{
	origin_note_fetched(partial->store, &partial->id, file->fd);
	return staging_keep(staging, file, AREA_LAYERS, id_hex(&partial->id).text, err);
}

/* Nobody else has the copy open, so it can become the layer's file itself. */
static int stage_by_moving(struct completion *completion, struct staging *staging,
			   struct layerfs_error *err)
{
	const struct partial *partial = &completion->partial;
	struct staged_file file = { .fd = partial->fd };
	int ret;

	sync_file_range(file.fd, 0, 0, SYNC_FILE_RANGE_WRITE);
	ret = check_copy(completion, err);
	if (ret == 0)
		ret = staging_take(staging, AREA_PARTIAL, partial->name.text, &file, err);
	if (ret == 0 && ftruncate(file.fd, (off_t)partial->header.file_size) < 0)
		ret = staging_failure(staging, negative_errno(), err);
	return ret < 0 ? ret : keep_as_layer(partial, staging, &file, err);
}

static int stage_by_copying(const struct completion *completion, struct staging *staging,
			    struct layerfs_error *err)
{
	const struct partial *partial = &completion->partial;
	CLEANUP(staged_file_close) struct staged_file file = { .fd = -1 };
	CLEANUP(freep) uint8_t *buf = malloc(COPY_BYTES);
	uint64_t size = partial->header.file_size;
	int ret = buf ? staging_create(staging, &file, err) : error_no_memory(err);

	for (uint64_t done = 0; ret == 0 && done < size; done += COPY_BYTES) {
		size_t len = (size_t)MIN(COPY_BYTES, size - done);

		ret = pread_exact(partial->fd, buf, len, done);
		if (ret == 0)
			ret = write_all(file.fd, buf, len);
		ret = ret < 0 ? staging_failure(staging, ret, err)
			      : progress_advance(completion->fetch->progress, 0, err);
	}
	/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
	if (ret == 0)
		ret = audit_file(completion->fetch, file.fd, size, err);
	return ret < 0 ? ret : keep_as_layer(partial, staging, &file, err);
}

static int publish(struct completion *completion, struct layerfs_error *err)
{
	const struct partial *partial = &completion->partial;
	CLEANUP(staging_freep) struct staging *staging = NULL;
	bool alone = partial_try_own(partial);
	int ret = staging_begin(partial->store, &staging, err);

	if (ret < 0)
		return ret;
	ret = alone ? stage_by_moving(completion, staging, err)
		    : stage_by_copying(completion, staging, err);
	if (ret == -EBADMSG)
		chunks_recheck(partial, &completion->reverse, whole_file(partial));
	completion->is_publishing = ret == 0;
	if (ret == 0)
		ret = staging_publish(staging, err);
	if (ret < 0)
		return ret;
	partial_remove(partial->store, &partial->id);
	/* Those who have the copy open now find it empty, and turn to the whole file. */
	if (!alone)
		partial_drop(partial, whole_file(partial));
	return 0;
}

/* Another pull may own the copy while it checks it. That ends in a whole layer or a free copy. */
static int open_copy(struct completion *completion, struct layerfs_error *err)
{
	struct partial *partial = &completion->partial;
	struct fetch *fetch = completion->fetch;
	int ret = fetch_open(fetch, partial, err);

	while (ret == 0 && partial->fd == -EBUSY && !partial_is_superseded(partial)) {
		pause_ns(10 * NS_PER_MS);
		*partial = partial_blob_use(&(struct partial_blob){ .partial = *partial });
		fetch->backoff = backoff_start(&fetch->backoff);
		ret = backoff_check(&fetch->backoff, 0, err);
	}
	if (ret == 0 && partial->fd < 0)
		return error_cause(err, partial->fd, "cannot write to store %s",
				   partial->store->path);
	return ret;
}

static int complete_once(struct fetch *fetch, const struct sources *sources, size_t streams,
			 struct layerfs_error *err)
{
	struct completion completion = { fetch, .partial = PARTIAL_CLOSED,
					 .reverse = REVERSE_TABLE_EMPTY };
	struct partial *partial = &completion.partial;
	int ret = open_copy(&completion, err);

	fetch->reverse = &completion.reverse;
	if (ret == 0)
		ret = fetch_rest(&completion, sources, streams, err);
	if (ret < 0)
		error_prepend(err, "layer %s", id_hex(&fetch->layer).text);
	else
		ret = publish(&completion, err);
	if (ret < 0 && ret != -ECANCELED && !completion.is_publishing && partial->store &&
	    partial_is_superseded(partial)) {
		partial_remove(partial->store, &partial->id);
		ret = 0;
	}
	reverse_table_destroy(TAKE_PTR(fetch->reverse));
	partial_close(partial);
	return ret;
}

struct whole_fetch {
	size_t streams;
	uint64_t most_bytes; /* that an attempt has left in the store */
};

static int attempt_whole_layer(struct fetch *fetch, void *context, struct layerfs_error *err)
{
	struct whole_fetch *whole = context;
	struct sources sources = { 0 };
	uint64_t bytes;
	int ret;

	if (fetch->sources)
		sources = *fetch->sources;
	else
		origin_load(fetch->network, &fetch->layer, &sources, NULL);
	ret = complete_once(fetch, &sources, whole->streams, err);
	bytes = partial_stored_bytes(fetch->network->store, &fetch->layer);
	fetch->got_further = bytes > whole->most_bytes;
	whole->most_bytes = MAX(whole->most_bytes, bytes);
	return ret;
}

int fetch_whole_layer(struct fetch *fetch, size_t streams, struct layerfs_error *err)
{
	struct whole_fetch whole = { .streams = streams };
	int ret;

	fetch->backoff = backoff_start(&fetch->backoff);
	ret = fetch_until_right(fetch, attempt_whole_layer, &whole, err);
	if (ret == -EBADMSG && !partial_exists(fetch->network->store, &fetch->layer))
		partial_remove(fetch->network->store, &fetch->layer);
	return ret;
}

static int open_any_copy(struct fetch *fetch, void *partial, struct layerfs_error *err)
{
	return fetch_open(fetch, partial, err);
}

int fetch_start_of_layer(struct fetch fetch, struct layerfs_error *err)
{
	CLEANUP(partial_close) struct partial partial = PARTIAL_CLOSED;
	CLEANUP(reverse_table_destroy) struct reverse_table reverse = REVERSE_TABLE_EMPTY;
	int ret = fetch_until_right(&fetch, open_any_copy, &partial, err);
	bool is_all = partial.header.file_size <= TINY_LAYER_BYTES ||
		      fetch.sources->items[0].remote->ignores_ranges;

	if (ret < 0 || partial.fd < 0)
		return ret;
	fetch.reverse = &reverse;
	ret = fetch_metadata(&fetch, &partial, is_all ? METADATA_AND_FRAMES : METADATA_TO_OPEN,
			     err);
	/* Opening the layer deals with that, and tries every source. */
	return ret == -EBADMSG ? 0 : ret;
}
