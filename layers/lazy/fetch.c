#include "layers/lazy/fetch.h"

#include "layers/lazy/copy/chunk_writer.h"
#include "layers/lazy/origin.h"
#include "support/io.h"

/* An answer that broke off after so much got somewhere. */
#define PROGRESS_BYTES (4 * KIB)
#define MAX_AHEAD_BYTES (4 * MIB)
/* Another's claim is honoured for so long without progress; its process may be stopped. */
#define CLAIM_PATIENCE_NS (2000 * NS_PER_MS)
/* What has just been fetched may be evicted or rejected by another, but not again and again. */
#define MAX_LOSSES 16
/* Servers close an idle connection after a minute or so. */
#define STAYS_CONNECTED_NS (30000 * NS_PER_MS)
#define CONNECT_TIMEOUT_MS 2000
#define SHORTEST_CLAIM_POLL_NS ((uint64_t)100000)
#define LONGEST_CLAIM_POLL_NS (50 * NS_PER_MS)

/* Requests for one purpose, and where their bytes go. */
struct download {
	struct fetch *fetch;
	const struct partial *partial;
	const struct section *ranges;
	size_t count;
	uint8_t *buf; /* gets the bytes of @wanted. If it is NULL, they must all be kept. */
	struct section wanted;
	struct chunk_writer
		writer;	      /* outlasts a request, so that the next goes on within a chunk */
	uint64_t reached;     /* the furthest that any answer got */
	bool has_same_header; /* as was found after the last failure */
};

static int ask_sources(struct fetch *fetch, source_question *ask, void *context,
		       struct layerfs_error *err)
{
	int ret = fetch_round(fetch, ask, context, err);

	if (ret == -ENOENT)
		return error_context(err, REMOTE_AWAY, "it is missing");
	return ret == OTHER_ENCODING ? -EBADMSG : ret;
}

struct header_request {
	struct fetch *fetch;
	uint8_t bytes[LAYER_HEADER_BYTES];
};

static int ask_header(const struct source *source, void *context, struct layerfs_error *err)
{
	struct header_request *request = context;
	struct fetch *fetch = request->fetch;
	struct remote_object object = source_object(source, &fetch->layer);

	return remote_read_header(source->remote, &object, &fetch->layer, request->bytes,
				  &fetch->backoff, err);
}

static bool has_no_frames(const struct fetch *fetch)
{
	CLEANUP(partial_close) struct partial partial = PARTIAL_CLOSED;

	return partial_open(fetch->network->store, &fetch->layer, &partial, NULL) == 0 &&
	       partial_next_missing(&partial, partial.header.frames).size >=
		       partial.header.frames.size;
}

void fetch_connect(struct fetch *fetch)
{
	struct header_request request = { .fetch = fetch };
	struct layerfs_error err;
	struct sources sources;
	struct remote *remote;

	if (!has_no_frames(fetch) ||
	    origin_load(fetch->network, &fetch->layer, &sources, &err) < 0 || sources.count == 0)
		return;
	remote = sources.items[0].remote;
	if (remote->kind == REMOTE_DIRECTORY || remote->failed_at_ns ||
	    (remote->used_at_ns && now_ns() - remote->used_at_ns < STAYS_CONNECTED_NS))
		return;
	remote->used_at_ns = now_ns();
	fetch->backoff.timeout_ms = CONNECT_TIMEOUT_MS;
	ask_header(&sources.items[0], &request, &err);
}

int fetch_open(struct fetch *fetch, struct partial *partial, struct layerfs_error *err)
{
	const struct partial before = partial_closed(fetch->network->store, &fetch->layer);
	struct header_request request = { .fetch = fetch };
	int ret;

	do
		ret = partial_is_superseded(&before)
			      ? error_set(err, -EBADMSG, "its file has been replaced")
			      : ask_sources(fetch, ask_header, &request, err);
	while (fetch_retry(fetch, &ret, err));
	if (ret < 0)
		return ret;
	return partial_open_encoding(fetch->network->store, &fetch->layer, request.bytes, partial,
				     err);
}

static struct download download_begin(struct fetch *fetch, const struct partial *partial)
{
	return (struct download){ fetch, partial,
				  .writer = { partial, .reverse = fetch->reverse } };
}

static void download_end(struct download *download)
{
	struct traffic *traffic = download->fetch->backoff.traffic;

	chunk_writer_destroy(&download->writer);
	traffic->rejections += download->writer.wrong_chunks;
	traffic->bytes_not_kept += download->buf ? download->writer.bytes_not_kept : 0;
}

static int cannot_keep(const struct partial *partial, int code, struct layerfs_error *err)
{
	return error_cause(err, code, "cannot write to store %s", partial->store->path);
}

static int check_kept(const struct download *download, struct layerfs_error *err)
{
	int code = download->buf ? 0 : download->writer.failure;

	return code < 0 ? cannot_keep(download->partial, code, err) : 0;
}

static void copy_wanted(const struct download *download, uint64_t offset, const uint8_t *bytes,
			size_t len)
{
	uint64_t from = MAX(offset, download->wanted.offset);
	uint64_t to = MIN(offset + len, section_end(download->wanted));

	if (download->buf && from < to)
		memcpy(download->buf + (from - download->wanted.offset), bytes + (from - offset),
		       (size_t)(to - from));
}

static int take(void *context, uint64_t offset, const uint8_t *bytes, size_t len,
		struct layerfs_error *err)
{
	struct download *download = context;

	download->fetch->backoff.traffic->bytes_fetched += len;
	download->reached = MAX(download->reached, offset + len);
	copy_wanted(download, offset, bytes, len);
	chunk_writer_add(&download->writer, bytes, (struct section){ offset, len },
			 section_end(download->ranges[download->count - 1]));
	return check_kept(download, err) ?: progress_advance(download->fetch->progress, len, err);
}

/* Not twice in a row: a server that takes only every other request would get to no range. */
static bool has_other_encoding(struct download *download, const struct source *source)
{
	struct header_request request = { .fetch = download->fetch };

	if (TAKE_VALUE(download->has_same_header, false) || ask_header(source, &request, NULL) < 0)
		return false;
	download->has_same_header =
		memcmp(request.bytes, download->partial->header_bytes, LAYER_HEADER_BYTES) == 0;
	return !download->has_same_header;
}

static int ask_ranges(const struct source *source, void *context, struct layerfs_error *err)
{
	struct download *download = context;
	struct remote *remote = source->remote;
	const struct remote_object object = source_object(source, &download->fetch->layer);
	struct range_read read = { download->ranges, download->count,
				   download->partial->header.file_size, take, .context = download };
	uint64_t began_ns = now_ns();
	int ret;

	if (read.count > 1 && remote->one_range_only)
		return error_set(err, ONE_RANGE_ONLY, "the server takes one range at a time");
	ret = remote_read(remote, &object, &read, &download->fetch->backoff, err);
	/* A store that takes no more is not the source's failure. The caller sees to it. */
	if (check_kept(download, NULL) < 0)
		return 0;
	if (ret == -EPROTO && read.count > 1) {
		remote->one_range_only = true;
		return ONE_RANGE_ONLY;
	}
	/* Servers refuse a range past the end of a file in many ways, but not by silence. */
	if (ret != -ENOENT && fetch_needs_fresh_look(download->fetch, ret) &&
	    (ret != REMOTE_AWAY || now_ns() - began_ns < SILENCE_NS) &&
	    has_other_encoding(download, source))
		return error_set(err, OTHER_ENCODING, "it is now stored in another way");
	/* Some refuse several ranges with 416. */
	return ret == -EBADMSG && read.count > 1 ? ONE_RANGE_ONLY : ret;
}

static int run_download(struct download *download, const struct section *ranges, size_t count,
			struct layerfs_error *err)
{
	int ret;

	download->ranges = ranges;
	download->count = count;
	ret = ask_sources(download->fetch, ask_ranges, download, err);
	download->ranges = NULL;
	if (ret < 0)
		return ret;
	chunk_writer_flush(&download->writer);
	return check_kept(download, err);
}

/* From the first byte that is missing of @range to the last. */
static struct section missing_span(const struct partial *partial, struct section range)
{
	struct section span = partial_next_missing(partial, range);
	const uint64_t end = section_end(range);

	for (struct section run = span; run.size && section_end(run) < end;) {
		run = partial_next_missing(
			partial, (struct section){ section_end(run), end - section_end(run) });
		if (run.size)
			span.size = section_end(run) - span.offset;
	}
	return span;
}

int fetch_once(struct fetch *fetch, const struct partial *partial, const struct section *ranges,
	       size_t count, struct layerfs_error *err)
{
	CLEANUP(network_end_turn) struct network *turn = NULL;
	int ret = network_take_turn(fetch->network, &fetch->backoff, &turn, err);
	CLEANUP(closep) int claimant = ret < 0 ? -1 : partial_claimant(partial);
	struct section claimed[MAX_REQUEST_RANGES];
	CLEANUP(download_end) struct download download = download_begin(fetch, partial);
	size_t ours = 0;

	if (ret < 0)
		return ret;
	/* What is missing is only certain under the claim. */
	for (size_t i = 0; i < count; i++) {
		if (!partial_try_claim(claimant, ranges[i]))
			continue;
		claimed[ours] = missing_span(partial, ranges[i]);
		ours += claimed[ours].size > 0;
	}
	return ours ? run_download(&download, claimed, ours, err) : 0;
}

/* With as much more as it takes to check its chunks, if the store has room for them. */
static struct section widen(const struct download *download, struct section span)
{
	const struct partial *partial = download->partial;
	const struct layer_header *header = &partial->header;
	uint64_t start = partial_chunk_at(partial, span.offset).offset;
	uint64_t end = section_end(partial_chunk_at(partial, section_end(span) - 1));

	span = (struct section){ start, end - start };
	if (download->buf && start >= section_end(header->frames) &&
	    partial_reserve(partial, span) < 0)
		return download->wanted;
	return span;
}

/* What to ask for next. For a buffer, all that is missing at once, since none may be kept. */
static struct section next_span(const struct download *download)
{
	const struct partial *partial = download->partial;
	const struct layer_header *header = &partial->header;
	struct section span = download->buf ? missing_span(partial, download->wanted)
					    : partial_next_missing(partial, download->wanted);
	struct section ahead = { section_end(span), 0 };

	if (span.size == 0)
		return span;
	if (download->buf && ahead.offset < section_end(header->frames)) {
		ahead.size =
			download->fetch->ahead_pages * header->frames.size / header->stored_pages;
		ahead.size = MIN(MIN(ahead.size, MAX_AHEAD_BYTES),
				 section_end(header->frames) - ahead.offset);
		ahead = partial_next_missing(partial, ahead);
		span.size += ahead.offset == section_end(span) ? ahead.size : 0;
	}
	return widen(download, span);
}

/* Waits while another fetches what is missing. Sets *@span to what is left to do, if anything. */
static int claim_next_span(const struct download *download, int claimant, struct section *span,
			   struct layerfs_error *err)
{
	struct backoff *backoff = &download->fetch->backoff;
	uint64_t since = now_ns();

	for (*span = next_span(download); span->size;) {
		const struct section asked = *span;
		uint64_t waited = now_ns() - since;
		bool ours = partial_try_claim(claimant, asked) || waited > CLAIM_PATIENCE_NS;
		int ret = ours ? 0 : backoff_check(backoff, 0, err);

		if (ret < 0)
			return ret;
		if (!ours)
			pause_ns(MIN(SHORTEST_CLAIM_POLL_NS + waited / 8, LONGEST_CLAIM_POLL_NS));
		*span = next_span(download);
		if (ours && span->offset >= asked.offset &&
		    section_end(*span) <= section_end(asked))
			break;
		partial_release_claims(claimant);
		if (span->offset > asked.offset)
			since = backoff->since_ns = now_ns();
	}
	return 0;
}

/* Goes on from where the last answer broke off, if the writer still holds the start of @span. */
static int download_span(struct download *download, struct section span, struct layerfs_error *err)
{
	const struct section held = download->writer.held;
	struct backoff *backoff = &download->fetch->backoff;
	uint64_t before;
	int ret;

	if (held.offset <= span.offset && span.offset < section_end(held) &&
	    section_end(held) < section_end(span))
		span = (struct section){ section_end(held), section_end(span) - section_end(held) };
	before = MAX(download->reached, span.offset);
	ret = run_download(download, &span, 1, err);
	/* An answer that broke off, but got somewhere, is no reason to slow down or to give up. */
	if (ret == REMOTE_AWAY && download->reached >= before + PROGRESS_BYTES)
		*backoff = backoff_start(backoff);
	return ret;
}

/* Fetches the next span. Its size is 0 if there was none. */
static int download_next(struct download *download, struct section *span, struct layerfs_error *err)
{
	struct backoff *backoff = &download->fetch->backoff;
	CLEANUP(network_end_turn) struct network *turn = NULL;
	int ret = network_take_turn(download->fetch->network, backoff, &turn, err);
	CLEANUP(closep) int claimant = ret < 0 ? -1 : partial_claimant(download->partial);

	if (ret >= 0)
		ret = claim_next_span(download, claimant, span, err);
	return ret < 0 || span->size == 0 ? ret : download_span(download, *span, err);
}

static int wrong_bytes(const struct partial *partial, struct section range,
		       struct layerfs_error *err)
{
	const struct layer_header *header = &partial->header;
	const char *what = "a frame does not match its hashes";

	if (section_end(range) > header->index.offset && range.offset < header->page_table.offset &&
	    !partial_has(partial, header->index))
		what = "its index does not match its ID";
	else if (!partial_has(partial, header->page_table))
		what = "its tables are damaged";
	return error_set(err, -EBADMSG, "%s", what);
}

/* @prerequisites outlasts the call, so that the next goes on within a chunk that broke off. */
static int download_prerequisites(struct download *prerequisites, struct section range,
				  struct layerfs_error *err)
{
	const struct partial *partial = prerequisites->partial;

	for (unsigned lost = 0; lost <= MAX_LOSSES;) {
		const struct section need =
			chunk_check_next_need(prerequisites->fetch->reverse, partial, range);
		uint64_t wrong_before = prerequisites->writer.wrong_chunks;
		struct section span;
		int ret;

		if (need.size == 0)
			break;
		if (need.offset != prerequisites->wanted.offset)
			prerequisites->reached = 0;
		prerequisites->wanted = need;
		prerequisites->writer.failure = 0;
		ret = partial_reserve(partial, need);
		if (ret < 0)
			return cannot_keep(partial, ret, err);
		ret = download_next(prerequisites, &span, err);
		if (ret < 0)
			return ret;
		if (prerequisites->writer.wrong_chunks > wrong_before)
			return wrong_bytes(partial, span, err);
		lost += span.size == 0 || !partial_has(partial, span);
	}
	return 0;
}

int fetch_prerequisites(struct fetch *fetch, const struct partial *partial, struct section range,
			struct layerfs_error *err)
{
	CLEANUP(download_end) struct download prerequisites = download_begin(fetch, partial);

	return download_prerequisites(&prerequisites, range, err);
}

/* Reads what lies before and after @span, which was here when that was chosen. */
static int read_around(const struct download *download, struct section span,
		       struct layerfs_error *err)
{
	uint64_t start = download->wanted.offset, end = section_end(download->wanted);
	int ret = 0;

	if (span.offset > start)
		ret = partial_read(download->partial, download->buf, span.offset - start, start,
				   err);
	if (ret == 0 && section_end(span) < end)
		ret = partial_read(download->partial, download->buf + (section_end(span) - start),
				   end - section_end(span), section_end(span), err);
	return ret;
}

static int read_once(struct download *download, struct download *prerequisites,
		     struct layerfs_error *err)
{
	struct section range = download->wanted, span = { 0 };
	int ret = partial_read(download->partial, download->buf, range.size, range.offset, err);

	if (download->fetch->anew && ret != -EBADMSG)
		return download_span(download, widen(download, range), err);
	if (ret != -EREMOTE)
		return ret;
	/* What cannot be checked here is served without being kept. */
	span = next_span(download);
	ret = span.size ? download_prerequisites(prerequisites, span, err) : 0;
	if (ret == REMOTE_AWAY || backoff_gave_up(ret))
		return ret;
	ret = download_next(download, &span, err);
	return ret < 0 ? ret : read_around(download, span, err);
}

int fetch_read(struct fetch *fetch, const struct partial *partial, void *buf, struct section range,
	       struct layerfs_error *err)
{
	CLEANUP(download_end) struct download download = download_begin(fetch, partial);
	CLEANUP(download_end) struct download prerequisites = download_begin(fetch, partial);
	int ret;

	download.buf = buf;
	download.wanted = range;
	/* -EREMOTE: what was here has been dropped meanwhile. */
	do
		ret = read_once(&download, &prerequisites, err);
	while (ret == -EREMOTE || fetch_retry(fetch, &ret, err));
	return ret;
}

int fetch_keep(struct fetch *fetch, const struct partial *partial, struct section range,
	       struct layerfs_error *err)
{
	CLEANUP(download_end) struct download download = download_begin(fetch, partial);
	CLEANUP(download_end) struct download prerequisites = download_begin(fetch, partial);
	struct section span = { 0 };
	unsigned lost = 0;
	int ret;

	download.wanted = range;
	do {
		if (partial_is_superseded(partial))
			return error_set(err, -EBADMSG, "its partial copy has been replaced");
		span = next_span(&download);
		ret = span.size ? download_prerequisites(&prerequisites, span, err) : 0;
		if (ret == 0)
			ret = download_next(&download, &span, err);
		if ((ret == 0 || ret == REMOTE_AWAY) && download.writer.wrong_chunks)
			return wrong_bytes(partial, span, err);
		if (ret == 0 && !partial_has(partial, span) && ++lost > MAX_LOSSES)
			return error_set(err, -EIO, "store %s does not keep what is written to it",
					 partial->store->path);
	} while ((ret == 0 && span.size) || fetch_retry(fetch, &ret, err));
	return ret;
}

int fetch_tables_anew(struct fetch *fetch, const struct partial *partial, struct layerfs_error *err)
{
	CLEANUP(download_end) struct download download = download_begin(fetch, partial);
	const struct section span = layer_tables(&partial->header);
	int ret;

	do
		ret = span.size ? download_span(&download, span, err) : 0;
	while (fetch_retry(fetch, &ret, err));
	return ret;
}
