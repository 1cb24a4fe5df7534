#include <inttypes.h>

#include "cli/listing.h"
#include "cli/metrics.h"
#include "cli/values.h"

#define LABEL_WIDTH 36

DEFINE_CLEANUP(struct layerfs_status *, layerfs_status_free)

/* Adds the members of @usage to @json, and returns that. */
static json_t *with_usage(json_t *json, const struct layerfs_usage *usage)
{
	json_put(&json, "shared_bytes", json_integer((json_int_t)usage->shared_bytes));
	json_put(&json, "private_bytes", json_integer((json_int_t)usage->private_bytes));
	json_put(&json, "swapped_bytes", json_integer((json_int_t)usage->swapped_bytes));
	json_put(&json, "proportional_bytes", json_integer((json_int_t)usage->proportional_bytes));
	json_put(&json, "sharing_factor",
		 json_real((double)(uint64_t)(sharing_factor(usage) * 1000 + 0.5) / 1000));
	return json;
}

static json_t *json_mapped(const struct layerfs_mapped_snapshot *snapshot)
{
	json_t *tags = json_texts(snapshot->tags, snapshot->tag_count), *processes = json_array();

	for (size_t i = 0; i < snapshot->mapper_count; i++) {
		const struct layerfs_mapper *mapper = &snapshot->mappers[i];
		json_t *json = json_pack("{si so sb}", "pid", mapper->pid, "program",
					 json_text(mapper->program), "composed", mapper->composed);

		json_append(&processes, with_usage(json, &mapper->usage));
	}
	return with_usage(json_pack("{so so so}", "id", json_id(snapshot->id), "tags", tags,
				    "processes", processes),
			  &snapshot->usage);
}

static json_t *json_mount(const struct layerfs_mount_info *mount)
{
	json_t *counters = json_object(), *snapshots = json_array();

	for (size_t i = 0; i < mount->counter_count; i++)
		json_put(&counters, mount->counters[i].key,
			 json_integer((json_int_t)MIN(mount->counters[i].value, INT64_MAX)));
	for (size_t i = 0; i < mount->snapshot_count; i++)
		json_append(&snapshots, json_mapped(&mount->snapshots[i]));
	return with_usage(json_pack("{so sb so so so so}", "path", json_text(mount->path), "up",
				    !mount->failure.code, "store", json_text(mount->store),
				    "outage", json_text(mount->outage), "counters", counters,
				    "snapshots", snapshots),
			  &mount->usage);
}

static json_t *json_mounts(const struct layerfs_status *status)
{
	json_t *mounts = json_array();

	for (size_t i = 0; i < status->mount_count; i++)
		json_append(&mounts, json_mount(&status->mounts[i]));
	return json_pack("{so}", "mounts", mounts);
}

static void print_duration(uint64_t us)
{
	if (us < 1000)
		printf("%" PRIu64 " us", us);
	else
		printf("%.3g %s", (double)us / (us < 999500 ? 1e3 : 1e6), us < 999500 ? "ms" : "s");
}

static void print_percentile(const struct layerfs_mount_info *mount, unsigned percent)
{
	uint64_t wanted = div_round_up(counter_value(mount, LATENCY_COUNT) * percent, 100);

	for (size_t i = 0; i < mount->counter_count; i++) {
		if (mount->counters[i].kind == LAYERFS_COUNTER_LATENCY &&
		    mount->counters[i].value >= wanted) {
			printf(", %u%% within ", percent);
			print_duration(mount->counters[i].bound_us);
			return;
		}
	}
}

static void print_counters(const struct layerfs_mount_info *mount)
{
	const uint64_t timed = counter_value(mount, LATENCY_COUNT),
		       failures = counter_value(mount, "failures");

	printf("store:    %s\nworker:   pid %" PRIu64 ", %s\n", printable(mount->store ?: "?").text,
	       counter_value(mount, "worker_pid"),
	       counted(counter_value(mount, "restarts"), "restart").text);
	printf("faults:   %s for %s, %s verified, %" PRIu64 " prefetched\n",
	       counted(counter_value(mount, "reads"), "read").text,
	       size_text(counter_value(mount, "bytes_read")).text,
	       counted(counter_value(mount, "pages_verified"), "page").text,
	       counter_value(mount, "pages_prefetched"));
	if (timed > 0) {
		printf("latency:  mean ");
		print_duration(counter_value(mount, LATENCY_SUM) / timed);
		print_percentile(mount, 50);
		print_percentile(mount, 99);
		putchar('\n');
	}
	if (counter_value(mount, "fetch_requests") > 0)
		printf("remote:   %s for %s, %" PRIu64 " retried, %s in an outage now\n",
		       counted(counter_value(mount, "fetch_requests"), "request").text,
		       size_text(counter_value(mount, "fetch_bytes")).text,
		       counter_value(mount, "fetch_retries"),
		       counted(counter_value(mount, "reads_in_outage"), "read").text);
	if (mount->outage)
		printf("outage:   %s\n", printable(mount->outage).text);
	printf("failures: %" PRIu64 "%s\n", failures,
	       failures ? " (the log names them; try 'layerfs verify')" : "");
}

/* Ends a row of which @used columns are printed. A long label gets a line of its own. */
static void print_usage(int used, const struct layerfs_usage *usage)
{
	if (used > LABEL_WIDTH) {
		putchar('\n');
		used = 0;
	}
	printf("%*s  %8s  %8s  %8s  %6.2fx\n", LABEL_WIDTH - used, "",
	       size_text(usage->shared_bytes).text, size_text(usage->private_bytes).text,
	       size_text(usage->proportional_bytes).text, sharing_factor(usage));
}

static void print_snapshot(const struct layerfs_mapped_snapshot *snapshot)
{
	int used = printf("%s", snapshot->id ? shown_id(snapshot->id).text : "(unknown)");

	for (size_t i = 0; i < snapshot->tag_count; i++)
		used += printf("%s%s", i ? ", " : " ", snapshot->tags[i]);
	print_usage(used, &snapshot->usage);
	for (size_t i = 0; i < snapshot->mapper_count; i++) {
		const struct layerfs_mapper *mapper = &snapshot->mappers[i];

		used = printf("  %7d %-15s %s", mapper->pid, printable(mapper->program).text,
			      mapper->composed ? "composed" : "flat");
		print_usage(used, &mapper->usage);
	}
}

static void print_mount(const struct layerfs_mount_info *mount)
{
	printf("mount:    %s%s\n", printable(mount->path).text,
	       !mount->failure.code ? "" : " (no answer)");
	if (!mount->failure.code)
		print_counters(mount);
	if (mount->snapshot_count == 0) {
		if (!mount->failure.code)
			puts("mapped:   nothing");
		return;
	}
	printf("\n%-*s  %8s  %8s  %8s  %7s\n", LABEL_WIDTH, "SNAPSHOT, PROCESSES", "SHARED",
	       "PRIVATE", "RAM", "SHARING");
	for (size_t i = 0; i < mount->snapshot_count; i++)
		print_snapshot(&mount->snapshots[i]);
	print_usage(printf("total"), &mount->usage);
}

static void print_text(const struct invocation *call, const struct layerfs_status *status)
{
	if (status->mount_count == 0)
		print_note(call,
			   "nothing is mounted for this user; 'layerfs mount MNT' serves a store");
	for (size_t i = 0; i < status->mount_count; i++) {
		if (i > 0)
			putchar('\n');
		print_mount(&status->mounts[i]);
	}
}

static int run_status(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(layerfs_status_freep) struct layerfs_status *status = NULL;
	const bool prometheus = option_given(call, "prometheus");
	const char *named = call->operands[0];
	char path[PATH_MAX];
	uint64_t timeout_ms = 0;
	int ret = parse_timeout(call, &timeout_ms, err);

	if (ret < 0)
		return ret;
	if (prometheus && call->json)
		return usage_error(err, "--prometheus and --json exclude each other");
	ret = layerfs_status_read(named, timeout_ms, &status, err);
	/* A collector must get to see layerfs_up at 0. */
	if (ret < 0 && prometheus && named) {
		print_error(err->message);
		metrics_print(&(struct layerfs_mount_info){ .path = realpath(named, path) ?: named,
							    .failure = *err },
			      1, NULL);
		return 0;
	}
	if (ret != 0)
		return ret;
	for (size_t i = 0; i < status->mount_count; i++) {
		if (status->mounts[i].failure.code) {
			print_error(status->mounts[i].failure.message);
			ret = status->mounts[i].failure.code;
		}
	}
	if (prometheus)
		metrics_print(status->mounts, status->mount_count, call->store);
	else if (call->json)
		print_json(json_mounts(status));
	else
		print_text(call, status);
	return prometheus ? 0 : ret;
}

static const struct command_option status_options[] = {
	{ .name = "prometheus", .help = "print metrics for the node exporter's text collector" },
	{ .name = "timeout",
	  .value = "SECONDS",
	  .help = "count a mount as down after so long without an answer (10; 0: never)" },
	{ 0 },
};

const struct command status_command = {
	.name = "status",
	.group = GROUP_SERVE,
	.summary = "show who maps what, the RAM shared, faults and failures",
	.usage = "[MNT] [OPTION]...",
	.description =
		"Reports on the mount at MNT, or on all mounts: the faults served, their latency "
		"and the failures, then each snapshot with the processes that map it privately. "
		"Root sees all processes, others their own.\n"
		"SHARED is the resident pages that a process has only read, counted again in each "
		"one. PRIVATE is those that it wrote. RAM divides each page among its users, so "
		"its total counts every page once. SHARING is SHARED plus PRIVATE, over RAM.",
	.example = "layerfs status /mnt/snapshots\n"
		   "layerfs status --prometheus >layerfs.tmp && mv layerfs.tmp layerfs.prom",
	.options = status_options,
	.max_operands = 1,
	.completes = { COMPLETE_DIRECTORY },
	.run = run_status,
};
