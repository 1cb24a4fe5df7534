#include <inttypes.h>

#include "cli/census.h"
#include "cli/listing.h"
#include "cli/metrics.h"
#include "cli/output.h"
#include "cli/values.h"
#include "fs/daemon/mountpoint.h"
#include "support/mount_table.h"

#define LABEL_WIDTH 36
#define DEFAULT_TIMEOUT_MS 10000

struct survey {
	/* What the paths of the mounts point into. */
	struct mount_table table;
	char path[PATH_MAX];
	ARRAY(struct census) mounts;
};

static void survey_free(struct survey *survey)
{
	for (size_t i = 0; i < survey->mounts.count; i++)
		census_free(&survey->mounts.items[i]);
	free(survey->mounts.items);
	mount_table_free(&survey->table);
}

/* A mount that is bound to several places counts once. */
static int add_mount(struct survey *survey, const char *path, dev_t device,
		     struct layerfs_error *err)
{
	for (size_t i = 0; i < survey->mounts.count; i++)
		if (survey->mounts.items[i].device == device)
			return 0;
	if (array_push(&survey->mounts, (struct census){ .path = path, .device = device }) < 0)
		return error_no_memory(err);
	return 0;
}

static int find_mount(struct survey *survey, const char *path, struct layerfs_error *err)
{
	int ret = mountpoint_resolve(path, survey->path, err);
	dev_t device = 0;

	if (ret == 0)
		ret = mountpoint_device(survey->path, &device, err);
	return ret < 0 ? ret : add_mount(survey, survey->path, device, err);
}

static int find_all_mounts(struct survey *survey, struct layerfs_error *err)
{
	int ret = mount_table_read(0, &survey->table, err);

	FOR_EACH_MOUNT (mount, &survey->table)
		if (ret == 0 && mount->is_layerfs && strcmp(mount->root, "/") == 0)
			ret = add_mount(survey, mount->path, mount->device, err);
	return ret;
}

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

static json_t *json_mapped(const struct mapped_snapshot *snapshot)
{
	json_t *tags = json_array(), *processes = json_array();

	for (size_t i = 0; i < snapshot->tags.count; i++)
		json_append(&tags, json_text(snapshot->tags.items[i]));
	for (size_t i = 0; i < snapshot->mapper_count; i++) {
		const struct mapper *mapper = &snapshot->mappers[i];
		json_t *json = json_pack("{si so sb}", "pid", mapper->pid, "program",
					 json_text(mapper->program), "composed", mapper->composed);

		json_append(&processes, with_usage(json, &mapper->usage));
	}
	return with_usage(json_pack("{so so so}", "id", json_id(snapshot->id), "tags", tags,
				    "processes", processes),
			  &snapshot->usage);
}

static void put_counter(void *counters, const char *key, uint64_t value)
{
	json_put(counters, key, json_integer((json_int_t)MIN(value, INT64_MAX)));
}

static json_t *json_mount(const struct census *mount)
{
	json_t *counters = json_object(), *snapshots = json_array();

	if (mount->answers)
		control_status_each(&mount->status, put_counter, &counters);
	for (size_t i = 0; i < mount->snapshots.count; i++)
		json_append(&snapshots, json_mapped(&mount->snapshots.items[i]));
	return with_usage(
		json_pack("{so sb so so so so}", "path", json_text(mount->path), "up",
			  mount->answers, "store", json_text(mount->store), "outage",
			  json_text(mount->status.outage[0] ? mount->status.outage : NULL),
			  "counters", counters, "snapshots", snapshots),
		&mount->usage);
}

static json_t *json_mounts(const struct survey *survey)
{
	json_t *mounts = json_array();

	for (size_t i = 0; i < survey->mounts.count; i++)
		json_append(&mounts, json_mount(&survey->mounts.items[i]));
	return json_pack("{so}", "mounts", mounts);
}

static void print_duration(uint64_t us)
{
	if (us < 1000)
		printf("%" PRIu64 " us", us);
	else
		printf("%.3g %s", (double)us / (us < 999500 ? 1e3 : 1e6), us < 999500 ? "ms" : "s");
}

static void print_percentile(const struct control_status *status, unsigned percent)
{
	uint64_t wanted = div_round_up(status->reads_within[LATENCY_BUCKETS - 1] * percent, 100);

	for (size_t i = 0; i < ARRAY_SIZE(latency_bounds); i++) {
		if (status->reads_within[i] >= wanted) {
			printf(", %u%% within ", percent);
			print_duration(latency_bounds[i]);
			return;
		}
	}
}

static void print_counters(const struct census *mount)
{
	const struct control_status *status = &mount->status;
	const uint64_t *counts = status->counters,
		       timed = status->reads_within[LATENCY_BUCKETS - 1];

	printf("store:    %s\nworker:   pid %" PRIu64 ", %s\n", printable(mount->store ?: "?").text,
	       status->gauges[GAUGE_WORKER_PID], counted(counts[COUNT_RESTARTS], "restart").text);
	printf("faults:   %s for %s, %s verified, %" PRIu64 " prefetched\n",
	       counted(counts[COUNT_READS], "read").text, size_text(counts[COUNT_BYTES_READ]).text,
	       counted(counts[COUNT_PAGES_VERIFIED], "page").text, counts[COUNT_PAGES_PREFETCHED]);
	if (timed > 0) {
		printf("latency:  mean ");
		print_duration(status->latency_total_us / timed);
		print_percentile(status, 50);
		print_percentile(status, 99);
		putchar('\n');
	}
	if (counts[COUNT_FETCH_REQUESTS] > 0)
		printf("remote:   %s for %s, %" PRIu64 " retried, %s in an outage now\n",
		       counted(counts[COUNT_FETCH_REQUESTS], "request").text,
		       size_text(counts[COUNT_FETCH_BYTES]).text, counts[COUNT_FETCH_RETRIES],
		       counted(status->gauges[GAUGE_READS_IN_OUTAGE], "read").text);
	if (status->outage[0])
		printf("outage:   %s\n", printable(status->outage).text);
	printf("failures: %" PRIu64 "%s\n", counts[COUNT_FAILURES],
	       counts[COUNT_FAILURES] ? " (the log names them; try 'layerfs verify')" : "");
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

static void print_snapshot(const struct mapped_snapshot *snapshot)
{
	int used = printf("%s", snapshot->id ? shown_id(snapshot->id).text : "(unknown)");

	for (size_t i = 0; i < snapshot->tags.count; i++)
		used += printf("%s%s", i ? ", " : " ", snapshot->tags.items[i]);
	print_usage(used, &snapshot->usage);
	for (size_t i = 0; i < snapshot->mapper_count; i++) {
		const struct mapper *mapper = &snapshot->mappers[i];

		used = printf("  %7d %-15s %s", mapper->pid, printable(mapper->program).text,
			      mapper->composed ? "composed" : "flat");
		print_usage(used, &mapper->usage);
	}
}

static void print_mount(const struct census *mount)
{
	printf("mount:    %s%s\n", printable(mount->path).text,
	       mount->answers ? "" : " (no answer)");
	if (mount->answers)
		print_counters(mount);
	if (mount->snapshots.count == 0) {
		if (mount->answers)
			puts("mapped:   nothing");
		return;
	}
	printf("\n%-*s  %8s  %8s  %8s  %7s\n", LABEL_WIDTH, "SNAPSHOT, PROCESSES", "SHARED",
	       "PRIVATE", "RAM", "SHARING");
	for (size_t i = 0; i < mount->snapshots.count; i++)
		print_snapshot(&mount->snapshots.items[i]);
	print_usage(printf("total"), &mount->usage);
}

static void print_text(const struct invocation *call, const struct survey *survey)
{
	if (survey->mounts.count == 0)
		print_note(call,
			   "nothing is mounted for this user; 'layerfs mount MNT' serves a store");
	for (size_t i = 0; i < survey->mounts.count; i++) {
		if (i > 0)
			putchar('\n');
		print_mount(&survey->mounts.items[i]);
	}
}

/*
 * One dead mount must not hide the others. With @reachable_only, those are dropped that are
 * covered, just unmounted, or another user's, which FUSE keeps even root out of.
 */
static int take_all(struct survey *survey, bool reachable_only, uint64_t timeout_ms)
{
	size_t kept = 0;
	int failure = 0;

	for (size_t i = 0; i < survey->mounts.count; i++) {
		struct census *mount = &survey->mounts.items[i];
		struct layerfs_error cause;
		int ret = census_take(mount, timeout_ms, &cause);

		if (reachable_only && (ret == -ENOENT || ret == -EACCES)) {
			census_free(mount);
			continue;
		}
		if (ret == -ENOTCONN)
			error_format(&cause, ret, 0,
				     "the daemon of %s is gone; 'layerfs mount' there recovers it",
				     mount->path);
		if (ret < 0) {
			print_error(cause.message);
			failure = ret;
		}
		survey->mounts.items[kept++] = *mount;
	}
	survey->mounts.count = kept;
	return failure;
}

static int run_status(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(survey_free) struct survey survey = { 0 };
	bool prometheus = option_given(call, "prometheus");
	uint64_t timeout_ms = DEFAULT_TIMEOUT_MS;
	int ret = parse_timeout(call, &timeout_ms, err);

	if (ret < 0)
		return ret;
	if (prometheus && call->json)
		return usage_error(err, "--prometheus and --json exclude each other");
	ret = call->operands[0] ? find_mount(&survey, call->operands[0], err)
				: find_all_mounts(&survey, err);
	if (ret < 0 && prometheus && call->operands[0]) {
		const char *path = survey.path[0] ? survey.path : call->operands[0];

		print_error(err->message);
		metrics_print(&(struct census){ .path = path }, 1);
		return 0;
	}
	if (ret < 0)
		return ret;
	ret = take_all(&survey, !call->operands[0],
		       timeout_ms == LAYERFS_NO_TIMEOUT ? 0 : timeout_ms);
	if (prometheus) {
		/* A collector must get to see layerfs_up at 0. */
		metrics_print(survey.mounts.items, survey.mounts.count);
		return 0;
	}
	if (call->json)
		print_json(json_mounts(&survey));
	else
		print_text(call, &survey);
	return ret;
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
