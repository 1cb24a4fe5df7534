#include "fs/report.h"

#include <inttypes.h>

#include "fs/cache/record.h"
#include "fs/daemon/threads.h"
#include "fs/tree/worker.h"

static const char *const counter_names[COUNTERS_IN_USE] = {
	[COUNT_RESTARTS] = "restarts",
	[COUNT_UPGRADES] = "upgrades",
	[COUNT_REQUESTS_REPLAYED] = "requests_replayed",
	[COUNT_OPENS] = "opens",
	[COUNT_READS] = "reads",
	[COUNT_BYTES_READ] = "bytes_read",
	[COUNT_PAGES_VERIFIED] = "pages_verified",
	[COUNT_FRAMES_DECODED] = "frames_decoded",
	[COUNT_STORED_BYTES_READ] = "stored_bytes_read",
	[COUNT_FAILURES] = "failures",
	[COUNT_READAHEADS_DECLINED] = "readaheads_declined",
	[COUNT_SCAN_WINDOWS] = "scan_windows",
	[COUNT_PREFETCHES] = "prefetches",
	[COUNT_PAGES_PREFETCHED] = "pages_prefetched",
	[COUNT_WORKING_SETS_SAVED] = "working_sets_saved",
	[COUNT_READS_DELAYED] = "reads_delayed",
	[COUNT_FETCH_REQUESTS] = "fetch_requests",
	[COUNT_FETCH_BYTES] = "fetch_bytes",
	[COUNT_FETCH_RETRIES] = "fetch_retries",
	[COUNT_FETCH_RANGES_REJECTED] = "fetch_ranges_rejected",
	[COUNT_FETCH_BYTES_NOT_KEPT] = "fetch_bytes_not_kept",
	[COUNT_LAYERS_FILLED] = "layers_filled",
};

/* In microseconds. The last bucket has no bound. */
static const uint64_t latency_bounds[LATENCY_BUCKETS - 1] = {
	25, 50, 100, 250, 500, 1000, 2500, 10000, 100000, 1000000, 10000000,
};

/* Two threads may read through one handle. */
static pthread_mutex_t text_lock = PTHREAD_MUTEX_INITIALIZER;

void report_latency(struct worker *worker, uint64_t nanoseconds)
{
	uint64_t microseconds = nanoseconds / 1000;
	size_t bucket = 0;

	while (bucket < ARRAY_SIZE(latency_bounds) && microseconds > latency_bounds[bucket])
		bucket++;
	worker->state->latency_counts[bucket]++;
	worker->state->latency_total_us += microseconds;
}

uint64_t report_count_fetches(struct worker *worker)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	static struct lazy_counts counted;
	LOCK_SCOPE(&lock);
	const struct lazy_counts now = lazy_counts(worker->lazy);
	struct mount_state *state = worker->state;

	state_count(state, COUNT_FETCH_REQUESTS, now.requests - counted.requests);
	state_count(state, COUNT_FETCH_BYTES, now.bytes_fetched - counted.bytes_fetched);
	state_count(state, COUNT_FETCH_RETRIES, now.retries - counted.retries);
	state_count(state, COUNT_FETCH_RANGES_REJECTED,
		    now.ranges_rejected - counted.ranges_rejected);
	state_count(state, COUNT_FETCH_BYTES_NOT_KEPT, now.bytes_not_kept - counted.bytes_not_kept);
	state_count(state, COUNT_LAYERS_FILLED, now.layers_filled - counted.layers_filled);
	counted = now;
	return now.reads_waiting;
}

static void put(FILE *out, const char *key, uint64_t value)
{
	fprintf(out, "%s %" PRIu64 "\n", key, value);
}

static void write_latency(const struct mount_state *state, FILE *out)
{
	uint64_t count = 0;

	for (size_t i = 0; i < ARRAY_SIZE(latency_bounds); i++) {
		count += state->latency_counts[i];
		fprintf(out, "read_latency_us_le_%" PRIu64 " %" PRIu64 "\n", latency_bounds[i],
			count);
	}
	put(out, "read_latency_us_count", count + state->latency_counts[LATENCY_BUCKETS - 1]);
	put(out, "read_latency_us_sum", state->latency_total_us);
}

static void write_status(struct worker *worker, FILE *out)
{
	const struct mount_state *state = worker->state;
	uint64_t in_outage = report_count_fetches(worker);
	char store[PATH_MAX];

	fprintf(out, "store %s\n", text_printable(store, sizeof(store), state->store));
	put(out, "worker_pid", (uint64_t)getpid());
	put(out, "supervisor_pid", state->supervisor_pid == getppid() ? (uint64_t)getppid() : 0);
	put(out, "recording", state->options.record);
	put(out, "files_being_recorded", record_open_files());
	put(out, "working_sets_unsaved", record_unsaved_sets());
	put(out, "requests_waiting", threads_blocked());
	put(out, "reads_in_outage", in_outage);
	if (in_outage)
		fprintf(out, "outage %s\n", lazy_outage_cause(worker->lazy).message);
	for (size_t i = 0; i < COUNTERS_IN_USE; i++)
		put(out, counter_names[i], state->counters[i]);
	write_latency(state, out);
}

/* An open layer goes on reading the file that it has, after compress has replaced that. */
static struct layer_header stored_now(struct layerfs_store *store, struct layer *layer)
{
	CLEANUP(blob_closep) struct blob *blob = NULL;
	uint8_t bytes[LAYER_HEADER_BYTES];
	struct layer_header header;

	if (blob_open_stored(store, &layer->id, &blob, NULL) == 0 &&
	    blob->ops->read(blob, bytes, sizeof(bytes), 0, BLOB_NO_WAIT, NULL) == 0 &&
	    layer_header_decode(bytes, &header, NULL) == 0)
		return header;
	return layer_stored_header(layer);
}

static int write_info(struct worker *worker, const struct layerfs_id *id, FILE *out,
		      struct layerfs_error *err)
{
	CLEANUP(layer_unrefp) struct layer *layer = NULL;
	struct layer_header stored;
	int ret;

	threads_will_block();
	ret = layer_open(worker->store, id, &layer, err);
	if (ret < 0)
		return ret;
	stored = stored_now(worker->store, layer);

	put(out, "length", layer->index.length);
	put(out, "extents", layer->index.extent_count);
	put(out, "data_pages", layer->index.data_pages);
	put(out, "zero_pages", layer->zero_pages);
	put(out, "copy_pages", layer->copy_pages);
	if (layer->copy_pages)
		fprintf(out, "base %s\n", id_hex(&layer->index.base).text);
	put(out, "stored_bytes", stored.file_size);
	fprintf(out, "compression %s\n", compression_text(stored.compression).text);
	return 0;
}

static int write_report(struct worker *worker, const struct node_key *key, char **text,
			struct layerfs_error *err)
{
	size_t len;
	FILE *out = open_memstream(text, &len);
	int ret = 0;

	if (!out)
		return error_no_memory(err);
	if (key->kind == NODE_STATUS)
		write_status(worker, out);
	else
		ret = write_info(worker, &key->id, out, err);
	return fclose(out) == 0 ? ret : error_no_memory(err);
}

ssize_t report_read(struct worker *worker, struct open_file *file, char *buf, size_t len,
		    uint64_t offset, struct layerfs_error *err)
{
	CLEANUP(freep) char *fresh = NULL;
	bool is_needed;
	int ret;

	pthread_mutex_lock(&text_lock);
	/* A reader that has had the whole text of a dead worker gets no tail of a longer one. */
	is_needed = offset == 0 || (!file->report && offset != file->handle->text_len);
	pthread_mutex_unlock(&text_lock);
	ret = is_needed ? write_report(worker, &file->handle->place.key, &fresh, err) : 0;
	if (ret < 0)
		return ret;

	LOCK_SCOPE(&text_lock);
	if (fresh) {
		free(file->report);
		file->report = TAKE_PTR(fresh);
		file->handle->text_len = strlen(file->report);
	}
	if (!file->report || offset >= file->handle->text_len)
		return 0;
	len = MIN(len, file->handle->text_len - offset);
	memcpy(buf, file->report + offset, len);
	return (ssize_t)len;
}
