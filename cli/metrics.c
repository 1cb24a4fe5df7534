/* The format wants all samples of one metric together, so each function here walks all mounts. */
#include "cli/metrics.h"

#include <inttypes.h>

#include "cli/output.h"

#define LATENCY_METRIC "read_latency_seconds"

struct mounts {
	const struct census *first, *end;
};

static void declare(const char *name, const char *type, const char *help)
{
	printf("# HELP layerfs_%s %s\n# TYPE layerfs_%s %s\n", name, help, name, type);
}

/* Leaves the list of labels open. */
static void begin_sample(const char *name, const struct census *mount)
{
	json_t *path = json_text(mount->path);

	/* Printable text is quoted here as in JSON. */
	printf("layerfs_%s{mount=", name);
	json_dumpf(path, stdout, JSON_ENCODE_ANY);
	json_decref(path);
}

static void print_count(const char *name, const struct census *mount, uint64_t value)
{
	begin_sample(name, mount);
	printf("} %" PRIu64 "\n", value);
}

static bool ends_with(const char *text, const char *end)
{
	size_t len = strlen(text);

	return len >= strlen(end) && strcmp(text + len - strlen(end), end) == 0;
}

/* Every other number of the status file only grows. */
static bool is_gauge(const char *key)
{
	static const char *const keys[] = { "recording", "files_being_recorded",
					    "working_sets_unsaved", "requests_waiting",
					    "reads_in_outage" };

	for (size_t i = 0; i < ARRAY_SIZE(keys); i++)
		if (strcmp(key, keys[i]) == 0)
			return true;
	return false;
}

static void print_counter(struct mounts mounts, const char *key)
{
	bool gauge = is_gauge(key);
	char name[128], help[128];

	if (ends_with(key, "_pid") || string_starts(key, LATENCY_KEYS))
		return;
	snprintf(name, sizeof(name), "%s%s", key, gauge ? "" : "_total");
	snprintf(help, sizeof(help), "The line %s of the mount's status file.", key);
	declare(name, gauge ? "gauge" : "counter", help);
	for (const struct census *mount = mounts.first; mount < mounts.end; mount++) {
		const struct counter_value *counter = census_counter(mount, key);

		if (counter)
			print_count(name, mount, counter->value);
	}
}

/* Daemons of different releases may have different counters. */
static void print_counters(struct mounts mounts)
{
	for (const struct census *mount = mounts.first; mount < mounts.end; mount++) {
		for (size_t i = 0; i < mount->counters.count; i++) {
			const char *key = mount->counters.items[i].key;
			const struct census *earlier = mounts.first;

			while (earlier < mount && !census_counter(earlier, key))
				earlier++;
			if (earlier == mount)
				print_counter(mounts, key);
		}
	}
}

static void print_latency(const struct census *mount)
{
	const struct counter_value *count = census_counter(mount, LATENCY_COUNT);
	const struct counter_value *sum = census_counter(mount, LATENCY_SUM);

	if (!count || !sum)
		return;
	for (size_t i = 0; i < mount->counters.count; i++) {
		const struct counter_value *bucket = &mount->counters.items[i];

		if (!latency_bound(bucket))
			continue;
		begin_sample(LATENCY_METRIC "_bucket", mount);
		printf(",le=\"%g\"} %" PRIu64 "\n", (double)latency_bound(bucket) / 1e6,
		       bucket->value);
	}
	begin_sample(LATENCY_METRIC "_bucket", mount);
	printf(",le=\"+Inf\"} %" PRIu64 "\n", count->value);
	begin_sample(LATENCY_METRIC "_sum", mount);
	printf("} %.6f\n", (double)sum->value / 1e6);
	print_count(LATENCY_METRIC "_count", mount, count->value);
}

enum gauge {
	GAUGE_PROCESSES,
	GAUGE_SHARED,
	GAUGE_PRIVATE,
	GAUGE_SWAPPED,
	GAUGE_PROPORTIONAL,
	GAUGE_SHARING,
	GAUGE_TAG,
	GAUGE_COUNT,
};

static const struct {
	const char *name, *help;
} gauges[GAUGE_COUNT] = {
	[GAUGE_PROCESSES] = { "snapshot_processes", "Processes that map the snapshot privately." },
	[GAUGE_SHARED] = { "snapshot_shared_bytes",
			   "Resident pages of the snapshot, counted in each process." },
	[GAUGE_PRIVATE] = { "snapshot_private_bytes", "Resident pages that its processes wrote." },
	[GAUGE_SWAPPED] = { "snapshot_swapped_bytes", "Written pages that are in swap." },
	[GAUGE_PROPORTIONAL] = { "snapshot_proportional_bytes",
				 "Resident pages, each divided among its users." },
	[GAUGE_SHARING] = { "snapshot_sharing_factor",
			    "Shared and private bytes over proportional bytes." },
	[GAUGE_TAG] = { "snapshot_tag_info", "The tags of a mapped snapshot." },
};

static void print_gauge(enum gauge gauge, const struct census *mount,
			const struct mapped_snapshot *snapshot)
{
	const double values[GAUGE_COUNT] = {
		[GAUGE_PROCESSES] = (double)snapshot->mapper_count,
		[GAUGE_SHARED] = (double)snapshot->usage.shared_bytes,
		[GAUGE_PRIVATE] = (double)snapshot->usage.private_bytes,
		[GAUGE_SWAPPED] = (double)snapshot->usage.swapped_bytes,
		[GAUGE_PROPORTIONAL] = (double)snapshot->usage.proportional_bytes,
		[GAUGE_SHARING] = sharing_factor(&snapshot->usage),
		[GAUGE_TAG] = 1,
	};

	for (size_t i = 0; i < (gauge == GAUGE_TAG ? snapshot->tags.count : 1); i++) {
		begin_sample(gauges[gauge].name, mount);
		printf(",snapshot=\"%s\"", snapshot->id ? id_hex(snapshot->id).text : "unknown");
		if (gauge == GAUGE_TAG)
			printf(",tag=\"%s\"", snapshot->tags.items[i]);
		printf("} %.*f\n", gauge == GAUGE_SHARING ? 3 : 0, values[gauge]);
	}
}

void metrics_print(const struct census *first, size_t count)
{
	const struct mounts mounts = { first, count ? first + count : first };
	const struct census *mount;

	declare("up", "gauge", "Whether the mount answers.");
	for (mount = first; mount < mounts.end; mount++)
		print_count("up", mount, mount->answers);
	print_counters(mounts);
	declare(LATENCY_METRIC, "histogram", "How long the mount took to answer a read.");
	for (mount = first; mount < mounts.end; mount++)
		print_latency(mount);

	declare("sharing_factor", "gauge", "The sharing factor over all snapshots of the mount.");
	for (mount = first; mount < mounts.end; mount++) {
		begin_sample("sharing_factor", mount);
		printf("} %.3f\n", sharing_factor(&mount->usage));
	}
	for (enum gauge gauge = 0; gauge < GAUGE_COUNT; gauge++) {
		declare(gauges[gauge].name, "gauge", gauges[gauge].help);
		for (mount = first; mount < mounts.end; mount++)
			for (size_t i = 0; i < mount->snapshots.count; i++)
				print_gauge(gauge, mount, &mount->snapshots.items[i]);
	}
}
