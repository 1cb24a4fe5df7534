#include "layers/control.h"

#include <fcntl.h>
#include <inttypes.h>

#include "support/cleanup.h"
#include "support/error.h"
#include "support/text.h"
#include "verify/id.h"

const char *const gauge_names[GAUGES_IN_USE] = {
	[GAUGE_WORKER_PID] = "worker_pid",
	[GAUGE_SUPERVISOR_PID] = "supervisor_pid",
	[GAUGE_RECORDING] = "recording",
	[GAUGE_FILES_BEING_RECORDED] = "files_being_recorded",
	[GAUGE_WORKING_SETS_UNSAVED] = "working_sets_unsaved",
	[GAUGE_REQUESTS_WAITING] = "requests_waiting",
	[GAUGE_READS_IN_OUTAGE] = "reads_in_outage",
	[GAUGE_PREFETCHES_RUNNING] = "prefetches_running",
};

const char *const counter_names[COUNTERS_IN_USE] = {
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
	[COUNT_READS_WAITED] = "reads_waited",
	[COUNT_PREFETCH_PAUSES] = "prefetch_pauses",
};

const uint64_t latency_bounds[LATENCY_BUCKETS - 1] = {
	25, 50, 100, 250, 500, 1000, 2500, 10000, 100000, 1000000, 10000000,
};

/* On the root of @mount, or on the directory of @snapshot there. */
static int call(const char *mount, const struct layerfs_id *snapshot, unsigned long command,
		void *argument, struct layerfs_error *err)
{
	CLEANUP(freep)
	char *path = snapshot ? string_format("%s/snapshots/%s", mount, id_hex(snapshot).text)
			      : string_format("%s", mount);
	CLEANUP(closep) int fd = path ? open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;

	if (!path)
		return error_no_memory(err);
	if (fd >= 0 && ioctl(fd, command, argument) == 0)
		return 0;
	if (errno == ENOTTY)
		return error_set(err, -ENOTTY,
				 "the daemon of %s is of another release; SIGHUP to the "
				 "supervisor_pid in %s/status upgrades it",
				 mount, mount);
	return error_errno(err, "cannot read %s", path);
}

int control_status(const char *mount, struct control_status *status, struct layerfs_error *err)
{
	int ret = call(mount, NULL, CONTROL_STATUS, status, err);

	status->outage[sizeof(status->outage) - 1] = '\0';
	return ret;
}

int control_warm(const char *mount, const struct layerfs_id *snapshot, struct control_warm *round,
		 struct layerfs_error *err)
{
	return call(mount, snapshot, CONTROL_WARM, round, err);
}

int control_fetch(const char *mount, const struct layerfs_id *snapshot, struct control_fetch pages,
		  struct layerfs_error *err)
{
	return call(mount, snapshot, CONTROL_FETCH, &pages, err);
}

void control_idle(int fd)
{
	ioctl(fd, CONTROL_IDLE);
}

void control_running(int fd)
{
	ioctl(fd, CONTROL_RUNNING);
}

void control_composing(int fd)
{
	ioctl(fd, CONTROL_COMPOSING);
}

void control_status_each(const struct control_status *status,
			 void (*visit)(void *context, const char *key, uint64_t value),
			 void *context)
{
	char key[48];

	for (size_t i = 0; i < GAUGES_IN_USE; i++)
		visit(context, gauge_names[i], status->gauges[i]);
	for (size_t i = 0; i < COUNTERS_IN_USE; i++)
		visit(context, counter_names[i], status->counters[i]);
	for (size_t i = 0; i < ARRAY_SIZE(latency_bounds); i++) {
		snprintf(key, sizeof(key), "read_latency_us_le_%" PRIu64, latency_bounds[i]);
		visit(context, key, status->reads_within[i]);
	}
	visit(context, "read_latency_us_count", status->reads_within[LATENCY_BUCKETS - 1]);
	visit(context, "read_latency_us_sum", status->latency_total_us);
}
