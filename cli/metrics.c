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

/* Number @number of the gauges, or of the counters. */
static void print_number(struct mounts mounts, bool is_gauge, size_t number)
{
	const char *key = is_gauge ? gauge_names[number] : counter_names[number];
	char name[128], help[128];
	bool is_declared = false;

	snprintf(name, sizeof(name), "%s%s", key, is_gauge ? "" : "_total");
	snprintf(help, sizeof(help), "The line %s of the mount's status file.", key);
	for (const struct census *mount = mounts.first; mount < mounts.end; mount++) {
		if (!mount->answers)
			continue;
		if (!TAKE_VALUE(is_declared, true))
			declare(name, is_gauge ? "gauge" : "counter", help);
		print_count(name, mount,
			    (is_gauge ? mount->status.gauges : mount->status.counters)[number]);
	}
}

static void print_latency(const struct census *mount)
{
	const uint64_t *within = mount->status.reads_within, count = within[LATENCY_BUCKETS - 1];

	if (!mount->answers)
		return;
	for (size_t i = 0; i < ARRAY_SIZE(latency_bounds); i++) {
		begin_sample(LATENCY_METRIC "_bucket", mount);
		printf(",le=\"%g\"} %" PRIu64 "\n", (double)latency_bounds[i] / 1e6, within[i]);
	}
	begin_sample(LATENCY_METRIC "_bucket", mount);
	printf(",le=\"+Inf\"} %" PRIu64 "\n", count);
	begin_sample(LATENCY_METRIC "_sum", mount);
	printf("} %.6f\n", (double)mount->status.latency_total_us / 1e6);
	print_count(LATENCY_METRIC "_count", mount, count);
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
		printf(",snapshot=\"%s\"", snapshot->id ? id_digits(snapshot->id).text : "unknown");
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
	for (size_t i = GAUGE_RECORDING; i < GAUGES_IN_USE; i++)
		print_number(mounts, true, i);
	for (size_t i = 0; i < COUNTERS_IN_USE; i++)
		print_number(mounts, false, i);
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
