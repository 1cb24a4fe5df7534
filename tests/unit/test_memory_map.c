/* Mapping, switching and checking a memory, and what each refuses. */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "layers/read/snapshot.h"
#include "support/io.h"
#include "support/vmas.h"
#include "tests/fixtures/mapped.h"
#include "tests/fixtures/old_kernel.h"
#include "vmm-glue/compose/kernel.h"
#include "vmm-glue/process/ranges.h"

#define SIZE (256 * PAGE_BYTES)

static void what_is_no_snapshots_file_is_refused(void **state)
{
	static const struct {
		const char *path;
		int code;
		const char *words;
	} cases[] = {
		{ "tags/missing/memory", -ENOENT, "cannot open" },
		{ "tags/refused", -EINVAL, "not a snapshot's file" },
		{ "tags/refused/MANIFEST", -EINVAL, "not a snapshot's file" },
		{ "tags/refused/MAPS/memory", -EINVAL, "not a snapshot's file" },
		{ "status", -EINVAL, "not a snapshot's file" },
		{ "../fifo", -EINVAL, "not a snapshot's file" },
	};
	CLEANUP(guest_stop) struct guest guest = guest_start(*state, "refused", SIZE, NULL);
	struct layerfs_memory *memory = NULL;
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s/fifo", guest.mounted->folder);
	assert_int_equal(mkfifo(path, 0600), 0);
	guest_write(&guest, 0, 1);
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		snprintf(path, sizeof(path), "%s/%s", guest.mounted->mount, cases[i].path);
		assert_refused(layerfs_memory_map(path, NULL, &memory, &guest.err), cases[i].code,
			       &guest.err, cases[i].words);
		assert_int_equal(layerfs_memory_restore(guest.memory, path, NULL), cases[i].code);
	}
	assert_refused(
		layerfs_memory_create(guest.mounted->folder, SIZE, NULL, &memory, &guest.err),
		-ENOENT, &guest.err, "a layerfs mount?");
	assert_null(memory);

	mounted_import(*state, "shorter", NULL, guest.bytes, SIZE - 1);
	assert_refused(layerfs_memory_restore(guest.memory, mounted_path(*state, "shorter").text,
					      &guest.err),
		       -EINVAL, &guest.err, "has 1048575 bytes, but this memory has 1048576");
	assert_same_pages(guest.ram, guest.bytes, SIZE);
}

static void limits_and_unknown_options_are_refused(void **state)
{
	static const struct {
		struct layerfs_map_options options;
		int code;
		const char *words;
	} cases[] = {
		{ { .max_size = SIZE - 1 }, -EFBIG, "limit" },
		{ { .flags = 1 << 9 }, -EINVAL, "options" },
		{ { .reserved[7] = 1 }, -EINVAL, "options" },
	};
	CLEANUP(guest_stop) struct guest guest = guest_start(*state, "limits", SIZE, NULL);
	const char *mount = guest.mounted->mount;
	struct layerfs_error *err = &guest.err;
	struct layerfs_memory *memory;

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		assert_refused(layerfs_memory_map(mounted_path(*state, "limits").text,
						  &cases[i].options, &memory, err),
			       cases[i].code, err, cases[i].words);
		assert_refused(layerfs_memory_create(mount, SIZE, &cases[i].options, &memory, err),
			       cases[i].code, err, cases[i].words);
	}
	assert_int_equal(layerfs_memory_create(mount, SIZE_MAX, NULL, &memory, NULL), -EFBIG);
	assert_refused(layerfs_memory_discard(guest.memory, 1, PAGE_BYTES, err), -EINVAL, err,
		       "whole pages");
	assert_refused(layerfs_memory_discard(guest.memory, PAGE_BYTES, SIZE_MAX, err), -ERANGE,
		       err, "end");
}

static void huge_cold_memory_costs_what_was_written(void **state)
{
	const struct mounted *mounted = *state;
	const size_t size = 64 * GIB;
	struct layerfs_memory *memory;
	struct layerfs_usage usage;
	struct layerfs_error err;
	struct layerfs_id id;
	uint8_t *ram;

	assert_ok(layerfs_memory_create(mounted->mount, size, NULL, &memory, &err), &err);
	assert_int_equal(layerfs_memory_snapshot(memory, &id, NULL), -ENOENT);
	ram = layerfs_memory_address(memory);
	assert_int_equal((uintptr_t)ram % (2 * MIB), 0);
	ram[size - 1] = 7;
	assert_ok(layerfs_memory_usage(memory, &usage, &err), &err);
	assert_int_equal(usage.private_bytes, PAGE_BYTES);

	assert_ok(layerfs_memory_capture(memory, "huge", NULL, &err), &err);
	assert_ok(layerfs_memory_snapshot(memory, &id, &err), &err);
	assert_int_equal(ram[size - 1], 7);
	assert_int_equal(ram[size / 2], 0);
	layerfs_memory_unmap(memory);
}

static void copies_and_a_grown_file_are_composed(void **state)
{
	CLEANUP(guest_stop) struct guest guest = guest_start(*state, "grown", SIZE - 100, NULL);
	const struct layerfs_import_options options = { .parent = "grown",
							.flags = LAYERFS_IMPORT_DEDUP };
	CLEANUP(freep) uint8_t *bytes = calloc(3, SIZE);
	CLEANUP(closep) int fd = memfd_create("grown", MFD_CLOEXEC);
	struct layerfs_memory *memory;
	char path[64];

	memcpy(bytes, guest.bytes, guest.size);
	memcpy(bytes + 4 * PAGE_BYTES, guest.bytes + 100 * PAGE_BYTES, 8 * PAGE_BYTES);
	memcpy(bytes + 2 * SIZE, guest.bytes, 8 * PAGE_BYTES);
	assert_int_equal(write_all(fd, bytes, 3 * SIZE), 0);
	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	assert_ok(layerfs_import(guest.mounted->store, path, "copies", &options, NULL, &guest.err),
		  &guest.err);

	assert_ok(
		layerfs_memory_map(mounted_path(*state, "copies").text, NULL, &memory, &guest.err),
		&guest.err);
	assert_same_pages(layerfs_memory_address(memory), bytes, 3 * SIZE);
	/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
	layerfs_memory_unmap(memory);
}

static long faults_of_reading(const struct guest *guest)
{
	struct rusage before, after;

	getrusage(RUSAGE_THREAD, &before);
	assert_int_equal(kernel_madvise(guest->ram, guest->size, MADV_POPULATE_READ), 0);
	getrusage(RUSAGE_THREAD, &after);
	return after.ru_minflt + after.ru_majflt - before.ru_minflt - before.ru_majflt;
}

static void switch_to_a_sibling_leaves_common_pages_mapped(void **state)
{
	for (int tracked = 0; tracked < 2; tracked++) {
		CLEANUP(guest_stop)
		struct guest guest = guest_start(*state, "siblings", 16 * SIZE, NULL);

		guest.bytes[40 * PAGE_BYTES]++;
		mounted_import(*state, "sibling", "siblings", guest.bytes, guest.size);
		if (tracked)
			guest_track(&guest);
		guest.ram[3000 * PAGE_BYTES]++;
		layerfs_memory_mark(guest.memory, 3000 * PAGE_BYTES, 1);
		assert_true(faults_of_reading(&guest) > 16);

		assert_ok(layerfs_memory_restore(guest.memory, mounted_path(*state, "sibling").text,
						 &guest.err),
			  &guest.err);
		assert_in_range(faults_of_reading(&guest), 1, 4);
		assert_same_pages(guest.ram, guest.bytes, guest.size);
	}
}

static void tracked_reset_copies_and_so_leaves_no_fault(void **state)
{
	CLEANUP(guest_stop) struct guest guest = guest_start(*state, "copied", SIZE, NULL);

	/* Written before the tracking began, and never marked. */
	memset(guest.ram, 1, SIZE);
	guest_track(&guest);
	assert_ok(layerfs_memory_reset(guest.memory, &guest.err), &guest.err);
	assert_int_equal(guest_usage(&guest).private_bytes, SIZE);
	assert_same_pages(guest.ram, guest.bytes, SIZE);
}

/* Flips a bit of the stored copy of @page, which does not compress and so is there as it is. */
static void damage(const struct mounted *mounted, const char *tag, const uint8_t *page)
{
	CLEANUP(layerfs_snapshot_closep) struct layerfs_snapshot *snapshot = NULL;
	CLEANUP(freep) char *stored = NULL;
	CLEANUP(closep) int fd = -1;
	struct layerfs_error err;
	struct id_hex layer;
	char *found;
	size_t len;

	assert_ok(layerfs_snapshot_open(mounted->store, tag, &snapshot, &err), &err);
	layer = id_hex(&snapshot_manifest(snapshot)->layers[0]);
	assert_int_equal(fchmodat(mounted->store->area_fds[AREA_LAYERS], layer.text, 0600, 0), 0);
	fd = openat(mounted->store->area_fds[AREA_LAYERS], layer.text, O_RDWR | O_CLOEXEC);
	assert_int_equal(read_to_end(fd, 2 * SIZE, &stored, &len), 0);
	found = memmem(stored, len, page, PAGE_BYTES);
	assert_non_null(found);
	*found ^= 1;
	assert_int_equal(pwrite_all(fd, found, 1, found - stored), 0);
}

static void damaged_page_is_named_and_raises_no_signal(void **state)
{
	CLEANUP(guest_stop) struct guest guest = guest_start(*state, "damaged", SIZE, NULL);
	const size_t offset = 77 * PAGE_BYTES;
	size_t bad = 0;

	damage(*state, "damaged", guest.bytes + offset);
	assert_ok(layerfs_memory_check(guest.memory, 0, offset, &bad, &guest.err), &guest.err);
	assert_refused(layerfs_memory_check(guest.memory, 0, SIZE, &bad, &guest.err), -EBADMSG,
		       &guest.err, "the page at offset 0x4d000 from layers/");
	assert_int_equal(bad, offset);

	/* A reset that would copy it back leaves it to the guest to stumble over. */
	guest_track(&guest);
	guest_write(&guest, 3, 1);
	layerfs_memory_mark(guest.memory, offset, 1);
	assert_ok(layerfs_memory_reset(guest.memory, &guest.err), &guest.err);
	assert_int_equal(guest_usage(&guest).private_bytes, 0);
}

static int map_with_few_mappings_left(const struct guest *guest, size_t limit)
{
	uint8_t *filler = kernel_mmap(NULL, 2 * limit * PAGE_BYTES, PROT_NONE,
				      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	struct layerfs_memory *memory;
	size_t used = 0;

	while (mprotect(filler + (2 * used + 1) * PAGE_BYTES, PAGE_BYTES, PROT_READ) == 0)
		used++;
	kernel_munmap(filler, 120 * PAGE_BYTES);
	if (layerfs_memory_map(mounted_path(guest->mounted, "scattered").text, NULL, &memory,
			       NULL) < 0)
		return 1;
	kernel_munmap(filler + 120 * PAGE_BYTES, (2 * used - 120) * PAGE_BYTES);
	if (count_mappings(layerfs_memory_address(memory), guest->size) != 1)
		return 2;
	return memcmp(layerfs_memory_address(memory), guest->bytes, guest->size) == 0 ? 0 : 3;
}

static void flat_file_serves_a_process_that_is_out_of_mappings(void **state)
{
	CLEANUP(guest_stop) struct guest guest = guest_start(*state, "crowded", SIZE, NULL);
	CLEANUP(closep) int fd = open("/proc/sys/vm/max_map_count", O_RDONLY | O_CLOEXEC);
	char limit[32] = "";
	int status;
	pid_t child;

	for (size_t page = 0; page < SIZE / PAGE_BYTES; page += 2)
		guest_write(&guest, page, 1);
	guest_capture(&guest, "scattered");
	assert_true(read(fd, limit, sizeof(limit) - 1) > 0);
	child = fork();
	if (child == 0)
		_exit(map_with_few_mappings_left(&guest, strtoul(limit, NULL, 10)));
	assert_int_equal(waitpid(child, &status, 0), child);
	assert_int_equal(status, 0);
}

static void assert_anchored(void *argument)
{
	CLEANUP(range_list_free) range_list ranges = { 0 };
	struct guest *guest = argument;
	struct layerfs_id id;

	assert_ok(layerfs_memory_snapshot(guest->memory, &id, &guest->err), &guest->err);
	assert_ok(ranges_find(getpid(), &ranges, &guest->err), &guest->err);
	assert_int_equal(ranges.count, 1);
	assert_true(ranges.items[0].composed);
	assert_int_equal(ranges.items[0].start, (uintptr_t)guest->ram);
	assert_int_equal(ranges.items[0].end, (uintptr_t)guest->ram + SIZE);
	assert_memory_equal(&ranges.items[0].id, &id, sizeof(id));
	assert_int_equal(access(ranges.items[0].path, R_OK), 0);
}

static void anchor_tells_the_range_and_follows_the_snapshot(void **state)
{
	CLEANUP(guest_stop) struct guest guest = guest_start(*state, "anchored", SIZE, NULL);
	struct layerfs_id id;

	/* Both ends become zero runs, which name no file. */
	assert_ok(layerfs_memory_discard(guest.memory, 0, PAGE_BYTES, &guest.err), &guest.err);
	assert_ok(layerfs_memory_discard(guest.memory, SIZE - PAGE_BYTES, PAGE_BYTES, &guest.err),
		  &guest.err);
	assert_ok(layerfs_memory_capture(guest.memory, "anchored", &id, &guest.err), &guest.err);
	assert_anchored(&guest);
	as_on_linux_6_1(assert_anchored, &guest);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(what_is_no_snapshots_file_is_refused),
		cmocka_unit_test(limits_and_unknown_options_are_refused),
		cmocka_unit_test(huge_cold_memory_costs_what_was_written),
		cmocka_unit_test(copies_and_a_grown_file_are_composed),
		cmocka_unit_test(switch_to_a_sibling_leaves_common_pages_mapped),
		cmocka_unit_test(tracked_reset_copies_and_so_leaves_no_fault),
		cmocka_unit_test(damaged_page_is_named_and_raises_no_signal),
		cmocka_unit_test(flat_file_serves_a_process_that_is_out_of_mappings),
		cmocka_unit_test(anchor_tells_the_range_and_follows_the_snapshot),
	};

	need_fuse();
	return cmocka_run_group_tests(tests, mounted_setup, mounted_teardown);
}
