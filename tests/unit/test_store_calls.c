/* A snapshot's life through public headers alone, as a program outside the tree leads it. */
#include "support/macros.h"
#include "tests/fixtures/fixture.h"

#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#include <layerfs/inspect.h>

static struct layerfs_error err;
static struct layerfs_store *store;
static struct layerfs_snapshot *snapshot;
static struct layerfs_id id;

static void write_file(const char *path, const char *text)
{
	FILE *file = fopen(path, "we");

	assert_non_null(file);
	assert_true(fputs(text, file) >= 0);
	assert_int_equal(fclose(file), 0);
}

static int set_up(void **state)
{
	const struct layerfs_import_file added[] = { { "state", "vm.state" },
						     { "devices/rtc", "vm.state" } };
	const struct layerfs_import_options options = { .files = added, .file_count = 2 };

	*state = scratch_create();
	assert_int_equal(chdir(*state), 0);
	write_file("vm.mem", "guest memory");
	write_file("vm.state", "registers");
	assert_ok(layerfs_store_open("store", &store, &err), &err);
	assert_ok(layerfs_import(store, "vm.mem", "base", &options, &id, &err), &err);
	return layerfs_snapshot_open(store, "base", &snapshot, &err);
}

static int tear_down(void **state)
{
	layerfs_snapshot_close(snapshot);
	layerfs_store_close(store);
	scratch_remove(*state);
	return 0;
}

static uint64_t collected_snapshots(void)
{
	struct layerfs_gc_report report;

	assert_ok(layerfs_gc(store, NULL, &report, &err), &err);
	return report.snapshots;
}

static void close_snapshot(void)
{
	layerfs_snapshot_close(snapshot);
	snapshot = NULL;
}

static void files_are_listed_by_name_without_their_directories(void **state)
{
	assert_string_equal(layerfs_snapshot_file_name(snapshot, 0), "devices/rtc");
	assert_string_equal(layerfs_snapshot_file_name(snapshot, 1), "memory");
	assert_string_equal(layerfs_snapshot_file_name(snapshot, 2), "state");
	assert_null(layerfs_snapshot_file_name(snapshot, 3));
}

static void reads_stay_within_their_file(void **state)
{
	char bytes[8] = "";
	uint64_t size;

	assert_ok(layerfs_snapshot_file_size(snapshot, "memory", &size, &err), &err);
	assert_int_equal(size, 12);
	assert_ok(layerfs_snapshot_read(snapshot, "memory", bytes, 6, 6, &err), &err);
	assert_string_equal(bytes, "memory");
	assert_int_equal(layerfs_snapshot_read(snapshot, "memory", bytes, 7, 6, NULL), -ERANGE);
	assert_int_equal(layerfs_snapshot_read(snapshot, "memory", bytes, 2, UINT64_MAX, NULL),
			 -ERANGE);
	assert_refused(layerfs_snapshot_read(snapshot, "disk", bytes, 1, 0, &err), -ENOENT, &err,
		       "no file 'disk'");
}

static void an_open_snapshot_outlives_its_tag_and_takes_another(void **state)
{
	assert_ok(layerfs_tag_remove(store, "base", &err), &err);
	assert_int_equal(collected_snapshots(), 0);
	assert_refused(layerfs_tag_set(snapshot, "../up", &err), -EINVAL, &err, "../up");
	assert_ok(layerfs_tag_set(snapshot, "kept", &err), &err);
	close_snapshot();
	assert_int_equal(collected_snapshots(), 0);

	assert_ok(layerfs_snapshot_open(store, "kept", &snapshot, &err), &err);
	assert_memory_equal(layerfs_snapshot_id(snapshot), &id, sizeof(id));
	close_snapshot();
	assert_ok(layerfs_tag_remove(store, "kept", &err), &err);
	assert_int_equal(collected_snapshots(), 1);
}

static void gc_deletes_nothing_in_a_dry_run_or_with_an_unknown_option(void **state)
{
	const struct layerfs_gc_options unknown[] = { { .flags = 1 << 1 }, { .reserved[7] = 1 } };
	const struct layerfs_gc_options dry_run = { .flags = LAYERFS_GC_DRY_RUN };

	close_snapshot();
	assert_ok(layerfs_tag_remove(store, "base", &err), &err);
	for (size_t i = 0; i < ARRAY_SIZE(unknown); i++)
		assert_refused(layerfs_gc(store, &unknown[i], NULL, &err), -EINVAL, &err, "newer");
	assert_ok(layerfs_gc(store, &dry_run, NULL, &err), &err);
	assert_int_equal(collected_snapshots(), 1);
}

static void a_tag_moves_on_a_condition_and_goes_by_its_label(void **state)
{
	const char *const labels[] = { "tenant=a", NULL }, *const none[] = { NULL };
	const struct layerfs_tag_options is_new = { labels, .flags = LAYERFS_TAG_IF_NONE };
	const struct layerfs_import_options over = { .tagging = &(struct layerfs_tag_options){
							     labels, .if_tag = &id } };
	const struct layerfs_selector tenant = { .labels = labels }, empty = { .labels = none };
	struct layerfs_measure_report usage;
	struct layerfs_gc_report freed;

	assert_ok(layerfs_tag_set_with(snapshot, "vm", &is_new, &err), &err);
	assert_refused(layerfs_tag_set_with(snapshot, "vm", &is_new, &err), -ESTALE, &err,
		       "not to");
	assert_ok(layerfs_import(store, "vm.state", "vm", &over, NULL, &err), &err);
	assert_refused(layerfs_import(store, "vm.mem", "vm", &over, NULL, &err), -ESTALE, &err,
		       "expected");
	assert_refused(layerfs_import(store, "vm.mem", NULL, &over, NULL, &err), -EINVAL, &err,
		       "need a tag");
	assert_ok(layerfs_gc(store, NULL, NULL, &err), &err);

	assert_refused(layerfs_tag_remove_selected(store, NULL, NULL, NULL, &err), -EINVAL, &err,
		       "needs a label");
	assert_refused(layerfs_tag_remove_selected(store, &empty, NULL, NULL, &err), -EINVAL, &err,
		       "needs a label");
	assert_ok(layerfs_measure(store, &(struct layerfs_measure_options){ .selector = &tenant },
				  &usage, &err),
		  &err);
	assert_ok(layerfs_tag_remove_selected(store, &tenant, NULL, NULL, &err), &err);
	assert_ok(layerfs_gc(store, NULL, &freed, &err), &err);
	assert_int_equal(freed.snapshots, 1);
	assert_int_equal(freed.bytes, usage.own_bytes);
}

#define with_snapshot(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
	const struct CMUnitTest tests[] = {
		with_snapshot(files_are_listed_by_name_without_their_directories),
		with_snapshot(reads_stay_within_their_file),
		with_snapshot(an_open_snapshot_outlives_its_tag_and_takes_another),
		with_snapshot(gc_deletes_nothing_in_a_dry_run_or_with_an_unknown_option),
		with_snapshot(a_tag_moves_on_a_condition_and_goes_by_its_label),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
