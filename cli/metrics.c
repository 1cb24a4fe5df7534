/* The format wants all samples of one metric together, so each metric goes through all mounts. */
#include "cli/metrics.h"

#include <inttypes.h>

#include <layerfs/inspect.h>

#include "cli/output.h"
#include "cli/store.h"

#define LATENCY_METRIC "read_latency_seconds"

uint64_t counter_value(const struct layerfs_mount_info *mount, const char *key)
{
	for (size_t i = 0; i < mount->counter_count; i++)
		if (strcmp(mount->counters[i].key, key) == 0)
			return mount->counters[i].value;
	return 0;
}

double sharing_factor(const struct layerfs_usage *usage)
{
	if (usage->proportional_bytes == 0)
		return 1;
	return (double)(usage->shared_bytes + usage->private_bytes) /
	       (double)usage->proportional_bytes;
}

static void declare(const char *name, const char *type, const char *help)
{
	printf("# HELP layerfs_%s %s\n# TYPE layerfs_%s %s\n", name, help, name, type);
}

/* Leaves the list of labels open. */
static void begin_sample(const char *name, const struct layerfs_mount_info *mount)
{
	json_t *path = json_text(mount->path);

	/* Printable text is quoted here as in JSON. */
	printf("layerfs_%s{mount=", name);
	json_dumpf(path, stdout, JSON_ENCODE_ANY);
	json_decref(path);
}

static void print_count(const char *name, const struct layerfs_mount_info *mount, uint64_t value)
{
	begin_sample(name, mount);
	printf("} %" PRIu64 "\n", value);
}

/* Of the mounts from @mount on. All that answer have the same counters. */
static void print_counter(const struct layerfs_mount_info *mount,
			  const struct layerfs_mount_info *end,
			  const struct layerfs_counter *counter)
{
	const bool is_gauge = counter->kind == LAYERFS_COUNTER_GAUGE;
	char name[128], help[128];

	if (!is_gauge && counter->kind != LAYERFS_COUNTER_TOTAL)
		return;
	snprintf(name, sizeof(name), "%s%s", counter->key, is_gauge ? "" : "_total");
	snprintf(help, sizeof(help), "The line %s of the mount's status file.", counter->key);
	declare(name, is_gauge ? "gauge" : "counter", help);
	for (; mount < end; mount++)
		if (!mount->failure.code)
			print_count(name, mount, counter_value(mount, counter->key));
}

static void print_latency(const struct layerfs_mount_info *mount)
{
	if (mount->failure.code)
		return;
	for (size_t i = 0; i < mount->counter_count; i++) {
		const struct layerfs_counter *bucket = &mount->counters[i];

		if (bucket->kind != LAYERFS_COUNTER_LATENCY)
			continue;
		begin_sample(LATENCY_METRIC "_bucket", mount);
		printf(",le=\"%g\"} %" PRIu64 "\n", (double)bucket->bound_us / 1e6, bucket->value);
	}
	begin_sample(LATENCY_METRIC "_bucket", mount);
	printf(",le=\"+Inf\"} %" PRIu64 "\n", counter_value(mount, LATENCY_COUNT));
	begin_sample(LATENCY_METRIC "_sum", mount);
	printf("} %.6f\n", (double)counter_value(mount, LATENCY_SUM) / 1e6);
	print_count(LATENCY_METRIC "_count", mount, counter_value(mount, LATENCY_COUNT));
}

/* Nothing for a store that the caller cannot read. */
static void print_store_size(const struct layerfs_mount_info *mount)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = NULL;
	json_auto_t *path = NULL;
	uint64_t bytes;

	if (find_store(mount->store, MISSING_STORE_FAILS, NULL, &store, NULL) < 0 ||
	    layerfs_store_size(store, &bytes, NULL) < 0)
		return;
	path = json_text(layerfs_store_path(store));
	begin_sample("store_bytes", mount);
	fputs(",store=", stdout);
	json_dumpf(path, stdout, JSON_ENCODE_ANY);
	printf("} %" PRIu64 "\n", bytes);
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

static void print_gauge(enum gauge gauge, const struct layerfs_mount_info *mount,
			const struct layerfs_mapped_snapshot *snapshot)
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

	for (size_t i = 0; i < (gauge == GAUGE_TAG ? snapshot->tag_count : 1); i++) {
		begin_sample(gauges[gauge].name, mount);
		printf(",snapshot=\"%s\"", snapshot->id ? id_digits(snapshot->id).text : "unknown");
		if (gauge == GAUGE_TAG)
			printf(",tag=\"%s\"", snapshot->tags[i]);
		printf("} %.*f\n", gauge == GAUGE_SHARING ? 3 : 0, values[gauge]);
	}
}

void metrics_print(const struct layerfs_mount_info *first, size_t count, const char *store)
{
	const struct layerfs_mount_info *mount, *end = count ? first + count : first;

	declare("up", "gauge", "Whether the mount answers.");
	for (mount = first; mount < end; mount++)
		print_count("up", mount, !mount->failure.code);
	for (mount = first; mount < end && mount->failure.code;)
		mount++;
	for (size_t i = 0; mount < end && i < mount->counter_count; i++)
		print_counter(mount, end, &mount->counters[i]);
	declare(LATENCY_METRIC, "histogram", "How long the mount took to answer a read.");
	for (mount = first; mount < end; mount++)
		print_latency(mount);

	declare("store_bytes", "gauge", "The size of the store's files.");
	for (mount = first; mount < end; mount++)
		if (mount->store && *mount->store)
			print_store_size(mount);
	if (count == 0)
		print_store_size(&(struct layerfs_mount_info){ .path = "", .store = store });

	declare("sharing_factor", "gauge", "The sharing factor over all snapshots of the mount.");
	for (mount = first; mount < end; mount++) {
		begin_sample("sharing_factor", mount);
		printf("} %.3f\n", sharing_factor(&mount->usage));
	}
	for (enum gauge gauge = 0; gauge < GAUGE_COUNT; gauge++) {
		declare(gauges[gauge].name, "gauge", gauges[gauge].help);
		for (mount = first; mount < end; mount++)
			for (size_t i = 0; i < mount->snapshot_count; i++)
				print_gauge(gauge, mount, &mount->snapshots[i]);
	}
}
