#include "fs/report.h"

#include <inttypes.h>

#include "fs/cache/prefetch.h"
#include "fs/cache/saver.h"
#include "fs/daemon/threads.h"
#include "fs/tree/worker.h"
#include "layers/lazy/copy/partial.h"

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

void report_status(struct worker *worker, struct control_status *status)
{
	const struct mount_state *state = worker->state;
	uint64_t reads = 0;

	*status = (struct control_status){
		.gauges = {
			[GAUGE_WORKER_PID] = (uint64_t)getpid(),
			[GAUGE_SUPERVISOR_PID] = state->supervisor_pid == getppid() ? (uint64_t)getppid() : 0,
			[GAUGE_RECORDING] = state->options.record,
			[GAUGE_FILES_BEING_RECORDED] = state->options.record ? restores_unfinished() + saver_pending() : 0,
			[GAUGE_WORKING_SETS_UNSAVED] = saver_pending() + saver_failed(),
			[GAUGE_REQUESTS_WAITING] = threads_blocked(),
			[GAUGE_READS_IN_OUTAGE] = report_count_fetches(worker),
			[GAUGE_PREFETCHES_RUNNING] = prefetch_running(),
		},
		.latency_total_us = state->latency_total_us,
	};
	for (size_t i = 0; i < COUNTERS_IN_USE; i++)
		status->counters[i] = state->counters[i];
	for (size_t i = 0; i < LATENCY_BUCKETS; i++)
		status->reads_within[i] = reads += state->latency_counts[i];
	if (status->gauges[GAUGE_READS_IN_OUTAGE])
		snprintf(status->outage, sizeof(status->outage), "%s",
			 lazy_outage_cause(worker->lazy).message);
}

static void put(void *out, const char *key, uint64_t value)
{
	fprintf(out, "%s %" PRIu64 "\n", key, value);
}

static void write_status(struct worker *worker, FILE *out)
{
	struct control_status status;
	char store[PATH_MAX];

	report_status(worker, &status);
	fprintf(out, "store %s\n", text_printable(store, sizeof(store), worker->state->store));
	if (status.outage[0])
		fprintf(out, "outage %s\n", status.outage);
	control_status_each(&status, put, out);
}

/* An open layer goes on reading the file that it has, after compress has replaced that. */
static struct layer_header stored_now(struct layerfs_store *store, struct layer *layer)
{
	CLEANUP(blob_closep) struct blob *blob = NULL;
	uint8_t bytes[LAYER_HEADER_BYTES];
	struct layer_header header;

	if (partial_open_any(store, &layer->id, &blob, NULL) == 0 &&
	    blob->ops->read(blob, bytes, sizeof(bytes), 0, BLOB_NO_WAIT, NULL) == 0 &&
	    layer_header_decode(bytes, &header, NULL) == 0)
		return header;
	return layer_stored_header(layer);
}

static int write_info(struct worker *worker, const struct layerfs_id *id, FILE *out,
		      const struct read_mode *mode, struct layerfs_error *err)
{
	CLEANUP(layer_unrefp) struct layer *layer = NULL;
	struct layer_header stored;
	int ret;

	ret = layer_open(worker->store, id, &layer, mode, err);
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
			const struct read_mode *mode, struct layerfs_error *err)
{
	size_t len;
	FILE *out = open_memstream(text, &len);
	int ret = 0;

	if (!out)
		return error_no_memory(err);
	if (key->kind == NODE_STATUS)
		write_status(worker, out);
	else
		ret = write_info(worker, &key->id, out, mode, err);
	return fclose(out) == 0 ? ret : error_no_memory(err);
}

ssize_t report_read(struct worker *worker, struct open_file *file, char *buf, size_t len,
		    uint64_t offset, const struct read_mode *mode, struct layerfs_error *err)
{
	CLEANUP(freep) char *fresh = NULL;
	bool is_needed;
	int ret;

	pthread_mutex_lock(&text_lock);
	/* A reader that has had the whole text of a dead worker gets no tail of a longer one. */
	is_needed = offset == 0 || (!file->report && offset != file->handle->text_len);
	pthread_mutex_unlock(&text_lock);
	ret = is_needed ? write_report(worker, &file->handle->locator.key, &fresh, mode, err) : 0;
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
