/* What memories hold of RAM, by PSS and by the page cache, and how they give it back. */
#include <fcntl.h>
#include <glob.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "tests/fixtures/mapped.h"

#define PAGES ((size_t)4096)
#define SIZE (PAGES * PAGE_BYTES)

static size_t cached_pages_of(const char *path)
{
	CLEANUP(closep) int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
	unsigned char resident[PAGES];
	size_t count = 0;
	struct stat st;
	void *view;

	assert_int_equal(fstat(fd, &st), 0);
	assert_in_range(st.st_size, 1, SIZE);
	view = mmap(NULL, st.st_size, PROT_READ, MAP_SHARED, fd, 0);
	assert_int_equal(mincore(view, st.st_size, resident), 0);
	munmap(view, st.st_size);
	for (size_t page = 0; page < pages_in(st.st_size); page++)
		count += resident[page] & 1;
	return count;
}

/* Over every file of the mount that can hold guest pages, each inode once. */
static size_t cached_pages(const struct mounted *mounted)
{
	static const char *const patterns[] = { "layers/*/flat", "layers/*/pages",
						"snapshots/*/memory" };
	glob_t files = { 0 };
	ino_t seen[128];
	size_t count = 0;

	for (size_t i = 0; i < ARRAY_SIZE(patterns); i++) {
		char pattern[PATH_MAX];

		snprintf(pattern, sizeof(pattern), "%s/%s", mounted->mount, patterns[i]);
		assert_int_equal(glob(pattern, i ? GLOB_APPEND : 0, NULL, &files), 0);
	}
	assert_in_range(files.gl_pathc, 1, ARRAY_SIZE(seen));
	for (size_t i = 0; i < files.gl_pathc; i++) {
		bool is_new = true;
		struct stat st;

		assert_int_equal(stat(files.gl_pathv[i], &st), 0);
		seen[i] = st.st_ino;
		for (size_t earlier = 0; earlier < i; earlier++)
			is_new &= seen[earlier] != st.st_ino;
		count += is_new && st.st_size ? cached_pages_of(files.gl_pathv[i]) : 0;
	}
	globfree(&files);
	return count;
}

static void read_all(const void *ram)
{
	for (size_t page = 0; page < PAGES; page++)
		(void)((const volatile uint8_t *)ram)[page * PAGE_BYTES];
}

static void sixteen_siblings_share_their_base(void **state)
{
	enum {
		CLONES = 16,
		DELTA_PAGES = 64
	};
	const size_t ideal = PAGES + CLONES * (size_t)DELTA_PAGES;
	CLEANUP(guest_stop) struct guest guest = guest_start(*state, "base", SIZE, NULL);
	struct layerfs_memory *clones[CLONES];
	struct layerfs_usage host;

	for (size_t i = 0; i < CLONES; i++) {
		for (size_t page = i; page < PAGES; page += PAGES / DELTA_PAGES)
			guest_write(&guest, page, 1);
		assert_ok(layerfs_memory_capture(guest.memory, "sibling", NULL, &guest.err),
			  &guest.err);
		assert_ok(layerfs_memory_map(mounted_path(*state, "sibling").text, NULL, &clones[i],
					     &guest.err),
			  &guest.err);
		read_all(layerfs_memory_address(clones[i]));
		assert_ok(layerfs_memory_restore(guest.memory, mounted_path(*state, "base").text,
						 &guest.err),
			  &guest.err);
	}

	assert_ok(layerfs_host_usage(guest.mounted->mount, &host, &guest.err), &guest.err);
	print_message("ideal %zu pages; PSS %zu, page cache %zu\n", ideal,
		      (size_t)host.proportional_bytes / PAGE_BYTES, cached_pages(*state));
	assert_int_equal(host.memories, CLONES + 1);
	assert_int_equal(host.private_bytes, 0);
	assert_in_range(host.shared_bytes, CLONES * SIZE, (CLONES + 1) * SIZE);
	assert_in_range(host.proportional_bytes / PAGE_BYTES, ideal * 98 / 100, ideal * 100 / 95);
	assert_in_range(cached_pages(*state), ideal, ideal * 100 / 95);
	for (size_t i = 0; i < CLONES; i++)
		layerfs_memory_unmap(clones[i]);
}

static void park_leaves_neither_private_pages_nor_cached_ones(void **state)
{
	CLEANUP(guest_stop) struct guest guest = guest_start(*state, "base", SIZE, NULL);
	struct layerfs_usage usage;

	read_all(guest.ram);
	guest_write(&guest, 0, 100);
	guest_capture(&guest, "earlier");
	guest_write(&guest, 1000, 1000);
	usage = guest_usage(&guest);
	assert_int_equal(usage.private_bytes, 1000 * PAGE_BYTES);
	assert_int_equal(usage.shared_bytes, SIZE - 1000 * PAGE_BYTES);
	assert_int_equal(cached_pages(*state), PAGES + 100);

	assert_ok(layerfs_memory_park(guest.memory, "parked", &guest.err), &guest.err);
	assert_int_equal(guest_usage(&guest).proportional_bytes, 0);
	assert_int_equal(cached_pages(*state), PAGES);
	assert_same_pages(guest.ram, guest.bytes, SIZE);
}

/* A VM makes a base by starting on zeros, or by writing over all of the base that it had. */
static void park_evicts_a_base_that_the_vm_made(void **state)
{
	CLEANUP(guest_stop) struct guest guest = guest_start(*state, "base", SIZE, NULL);

	for (int from_zeros = 0; from_zeros < 2; from_zeros++) {
		if (from_zeros) {
			memset(guest.bytes, 0, SIZE);
			mounted_import(*state, "zeros", NULL, guest.bytes, SIZE);
			assert_ok(layerfs_memory_restore(guest.memory,
							 mounted_path(*state, "zeros").text,
							 &guest.err),
				  &guest.err);
		}
		guest_write(&guest, 0, from_zeros ? 100 : PAGES);
		guest_capture(&guest, "own");
		assert_ok(layerfs_memory_park(guest.memory, "own", &guest.err), &guest.err);
		assert_int_equal(cached_pages_of(mounted_path(*state, "own").text), 0);
	}
}

static void trim_keeps_just_the_pages_written_lately(void **state)
{
	CLEANUP(guest_stop) struct guest guest = guest_start(*state, "base", SIZE, NULL);
	struct layerfs_capture *capture;

	read_all(guest.ram);
	for (int tracked = 0; tracked < 2; tracked++) {
		if (tracked)
			guest_track(&guest);
		guest_write(&guest, 0, 1000);
		assert_ok(layerfs_capture_begin(guest.memory, &capture, &guest.err), &guest.err);
		guest_write(&guest, 500, 5);
		assert_ok(layerfs_capture_commit(capture, "live", NULL, &guest.err), &guest.err);
		guest_write(&guest, 2000, 5);

		assert_ok(layerfs_memory_trim(guest.memory, &guest.err), &guest.err);
		assert_int_equal(guest_usage(&guest).private_bytes, 10 * PAGE_BYTES);
		assert_in_range(cached_pages(*state), 0, PAGES + (tracked ? 1010 : 10));
		assert_int_equal(madvise(guest.ram, 500 * PAGE_BYTES, MADV_DONTNEED), 0);
		assert_same_pages(guest.ram, guest.bytes, SIZE);
		guest_capture(&guest, "next");
	}
}

static void commit_in_two_steps(struct guest *guest, const char *tag)
{
	struct layerfs_capture *capture;

	assert_ok(layerfs_capture_begin(guest->memory, &capture, &guest->err), &guest->err);
	assert_ok(layerfs_capture_commit(capture, tag, NULL, &guest->err), &guest->err);
}

/* How many captures' copies the process still holds, up to two. */
static size_t count_copies(void)
{
	CLEANUP(fclosep) FILE *maps = fopen("/proc/self/maps", "re");
	char line[PATH_MAX], first[32] = "", inode[32];

	while (fgets(line, sizeof(line), maps)) {
		if (!strstr(line, "layerfs-capture") ||
		    sscanf(line, "%*s %*s %*s %*s %31s", inode) != 1)
			continue;
		if (*first && strcmp(first, inode) != 0)
			return 2;
		memcpy(first, inode, sizeof(first));
	}
	return *first != '\0';
}

static void dropped_page_reads_as_committed_and_no_older_copy_stays(void **state)
{
	for (int tracked = 0; tracked < 2; tracked++) {
		CLEANUP(guest_stop) struct guest guest = guest_start(*state, "base", MIB, NULL);

		if (tracked)
			guest_track(&guest);
		for (size_t generation = 0; generation < 4; generation++) {
			guest_write(&guest, 3 * generation, 5);
			commit_in_two_steps(&guest, "live");
			guest.ram[3 * generation * PAGE_BYTES]++;
			layerfs_memory_mark(guest.memory, 3 * generation * PAGE_BYTES, 1);
			if (generation == 3)
				assert_ok(layerfs_memory_trim(guest.memory, &guest.err),
					  &guest.err);
			assert_int_equal(madvise(guest.ram, MIB, MADV_DONTNEED), 0);
			assert_same_pages(guest.ram, guest.bytes, MIB);
			assert_int_equal(count_copies(), generation < 3);
		}
	}
}

/* More runs than a process can map one by one, after a commit and after an abort. */
static void scattered_pages_read_as_captured_too(void **state)
{
	const struct mounted *mounted = *state;
	const size_t pages = 40000;
	struct layerfs_capture *capture;
	struct layerfs_memory *memory;
	struct layerfs_id first, now;
	struct layerfs_error err;
	uint8_t *ram;

	assert_ok(layerfs_memory_create(mounted->mount, pages * PAGE_BYTES, NULL, &memory, &err),
		  &err);
	ram = layerfs_memory_address(memory);
	for (uint8_t round = 1; round <= 2; round++) {
		for (size_t page = 0; page < pages; page += 2)
			ram[page * PAGE_BYTES] = round;
		assert_ok(layerfs_capture_begin(memory, &capture, &err), &err);
		ram[PAGE_BYTES] = 9;
		if (round == 1)
			assert_ok(layerfs_capture_commit(capture, "wide", &first, &err), &err);
		else
			layerfs_capture_abort(capture);
		assert_int_equal(madvise(ram, pages * PAGE_BYTES, MADV_DONTNEED), 0);
		for (size_t page = 1; page < pages; page += 997)
			assert_int_equal(ram[page * PAGE_BYTES], page % 2 ? 0 : round);
	}
	assert_ok(layerfs_memory_snapshot(memory, &now, &err), &err);
	assert_memory_equal(&now, &first, sizeof(now));
	assert_ok(layerfs_memory_reset(memory, &err), &err);
	for (size_t page = 1; page < pages; page += 997)
		assert_int_equal(ram[page * PAGE_BYTES], page % 2 == 0);
	layerfs_memory_unmap(memory);
}

static void discarded_pages_are_freed_and_never_become_huge(void **state)
{
	CLEANUP(guest_stop) struct guest guest = guest_start(*state, "base", SIZE, NULL);

	guest_write(&guest, 0, 2048);
	assert_ok(layerfs_memory_discard(guest.memory, 0, 8 * MIB, &guest.err), &guest.err);
	memset(guest.bytes, 0, 8 * MIB);
	assert_same_pages(guest.ram, guest.bytes, SIZE);
	assert_int_equal(guest_usage(&guest).private_bytes, 0);
	guest_capture(&guest, "deflated");
	guest_write(&guest, 600, 1);
	assert_int_equal(guest_usage(&guest).private_bytes, PAGE_BYTES);
}

static void scattered_discards_outlast_the_budget_of_mappings(void **state)
{
	const struct mounted *mounted = *state;
	const size_t pages = 32000;
	struct layerfs_memory *memory;
	struct layerfs_error err;
	uint8_t *ram;

	/* One small layer is under every page, so that no two discards merge. */
	assert_ok(layerfs_memory_create(mounted->mount, pages * PAGE_BYTES, NULL, &memory, &err),
		  &err);
	ram = layerfs_memory_address(memory);
	for (size_t page = 0; page < pages; page += 400)
		ram[page * PAGE_BYTES] = 1;
	assert_ok(layerfs_memory_capture(memory, "wide", NULL, &err), &err);
	for (size_t page = 0; page < 26000; page += 2)
		assert_ok(layerfs_memory_discard(memory, page * PAGE_BYTES, PAGE_BYTES, &err),
			  &err);
	assert_in_range(count_mappings(ram, pages * PAGE_BYTES), 20000, 32768);
	for (size_t page = 0; page < pages; page += 400)
		assert_int_equal(ram[page * PAGE_BYTES], page >= 26000);
	layerfs_memory_unmap(memory);
}

/* How many of the memory's mappings have the flag @flag in smaps. */
static size_t count_flagged(const struct guest *guest, const char *flag)
{
	CLEANUP(fclosep) FILE *smaps = fopen("/proc/self/smaps", "re");
	char line[PATH_MAX], *end;
	bool inside = false;
	size_t count = 0;

	while (fgets(line, sizeof(line), smaps)) {
		uintptr_t start = strtoull(line, &end, 16);

		if (*end == '-')
			inside = start - (uintptr_t)guest->ram < guest->size;
		count += inside && strncmp(line, "VmFlags:", 8) == 0 && strstr(line, flag);
	}
	return count;
}

static void ksm_is_off_unless_asked_for_and_then_outlasts_a_capture(void **state)
{
	const struct layerfs_map_options options = { .flags = LAYERFS_MAP_MERGEABLE };
	bool has_ksm = access("/sys/kernel/mm/ksm", F_OK) == 0;
	CLEANUP(guest_stop) struct guest guest = guest_start(*state, "base", MIB, NULL);

	assert_int_equal(count_flagged(&guest, " mg"), 0);
	layerfs_memory_unmap(TAKE_PTR(guest.memory));
	assert_int_equal(layerfs_memory_map(mounted_path(*state, "base").text, &options,
					    &guest.memory, NULL),
			 has_ksm ? 0 : -EOPNOTSUPP);
	if (!has_ksm)
		skip_optional("this kernel has no KSM");
	guest.ram = layerfs_memory_address(guest.memory);
	guest_write(&guest, 5, 1);
	guest_capture(&guest, "merged");
	assert_ok(layerfs_memory_discard(guest.memory, 0, PAGE_BYTES, &guest.err), &guest.err);
	assert_int_equal(count_flagged(&guest, " mg"), 4);
	assert_int_equal(count_mappings(guest.ram, MIB), 4);
}

#define ON_ITS_OWN_MOUNT(test)                                                                     \
	cmocka_unit_test_setup_teardown(test, mounted_setup, mounted_teardown)

int main(void)
{
	const struct CMUnitTest tests[] = {
		ON_ITS_OWN_MOUNT(sixteen_siblings_share_their_base),
		ON_ITS_OWN_MOUNT(park_leaves_neither_private_pages_nor_cached_ones),
		ON_ITS_OWN_MOUNT(park_evicts_a_base_that_the_vm_made),
		ON_ITS_OWN_MOUNT(trim_keeps_just_the_pages_written_lately),
		ON_ITS_OWN_MOUNT(dropped_page_reads_as_committed_and_no_older_copy_stays),
		ON_ITS_OWN_MOUNT(scattered_pages_read_as_captured_too),
		ON_ITS_OWN_MOUNT(discarded_pages_are_freed_and_never_become_huge),
		ON_ITS_OWN_MOUNT(scattered_discards_outlast_the_budget_of_mappings),
		ON_ITS_OWN_MOUNT(ksm_is_off_unless_asked_for_and_then_outlasts_a_capture),
	};

	need_fuse();
	return cmocka_run_group_tests(tests, NULL, NULL);
}
