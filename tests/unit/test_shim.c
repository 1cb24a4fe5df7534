/*
 * Under `layerfs run`, each script runs twice: through libc, and so composed, and straight on the
 * kernel, and so flat. Every result and every byte must be the same.
 */
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include "support/cleanup.h"
#include "tests/fixtures/mounted.h"
#include "vmm-glue/compose/kernel.h"
#include "vmm-glue/process/ranges.h"

#define P PAGE_BYTES
#define FILE_PAGES ((size_t)1200)
#define FILE_BYTES (FILE_PAGES * P - 99)
#define ZEROS_AT ((size_t)100) /* a zero run of 1,030 pages, which holds a huge page anywhere */
#define ARENA_PAGES ((size_t)3000)
#define RW (PROT_READ | PROT_WRITE)

struct side {
	bool composed;
	int fd;
	uint8_t *arena; /* free addresses */
	FILE *log;
};

static void note(struct side *side, const char *call, bool failed)
{
	fprintf(side->log, "%s: %s\n", call, failed ? strerror(errno) : "done");
}

/* These take pages of the arena. */
static void map_with(struct side *side, size_t page, size_t len, int prot, int flags, int fd,
		     size_t offset)
{
	void *at = side->arena + page * P;

	flags |= MAP_FIXED;
	note(side, "mmap",
	     (side->composed ? mmap(at, len, prot, flags, fd, (off_t)offset)
			     : kernel_mmap(at, len, prot, flags, fd, offset)) != at);
}

static void map(struct side *side, size_t page, size_t count, size_t file_page)
{
	map_with(side, page, count * P, RW, MAP_PRIVATE, side->fd, file_page * P);
}

static void unmap(struct side *side, size_t page, size_t count)
{
	note(side, "munmap",
	     (side->composed ? munmap : kernel_munmap)(side->arena + page * P, count * P));
}

static void advise(struct side *side, size_t page, size_t count, int advice)
{
	note(side, "madvise",
	     (side->composed ? madvise : kernel_madvise)(side->arena + page * P, count * P,
							 advice));
}

static uint8_t *remap(struct side *side, size_t page, size_t count, size_t new_count, int flags,
		      size_t to)
{
	uint8_t *old = side->arena + page * P, *at = side->arena + to * P;
	uint8_t *result = side->composed ? mremap(old, count * P, new_count * P, flags, at)
					 : kernel_mremap(old, count * P, new_count * P, flags, at);

	note(side, result == old ? "mremap in place" : "mremap", result == MAP_FAILED);
	return result;
}

static void scribble(struct side *side, size_t page, size_t count)
{
	for (size_t i = 0; i < count; i += 3)
		side->arena[(page + i) * P + i] ^= 0x5a;
}

/* A digest of each page that can be read. */
static void look_at(struct side *side, uint8_t *start, size_t count)
{
	for (size_t page = 0; page < count; page++) {
		uint64_t words[P / sizeof(uint64_t)], digest = 0;
		struct iovec local = { words, P }, remote = { start + page * P, P };

		if (process_vm_readv(getpid(), &local, 1, &remote, 1, 0) != P)
			continue;
		for (size_t i = 0; i < ARRAY_SIZE(words); i++)
			digest = digest * 1000003 + words[i];
		fprintf(side->log, "page %zu: %llx\n", page, (unsigned long long)digest);
	}
}

static void look(struct side *side)
{
	look_at(side, side->arena, ARENA_PAGES);
}

/* The range as `layerfs capture` and `layerfs status` find it. */
static void note_ranges(struct side *side)
{
	CLEANUP(range_list_free) range_list ranges = { 0 };
	struct layerfs_error err;

	assert_ok(ranges_find(0, &ranges, &err), &err);
	for (size_t i = 0; i < ranges.count; i++) {
		const struct mapped_range *range = &ranges.items[i];

		assert_int_equal(range->composed, side->composed);
		fprintf(side->log, "range %#zx-%#zx at %#zx\n",
			(size_t)(range->start - (uintptr_t)side->arena),
			(size_t)(range->end - (uintptr_t)side->arena), (size_t)range->offset);
	}
}

static void any_offset_and_length(struct side *side)
{
	map(side, 0, FILE_PAGES, 0);
	map(side, 1300, 7, 11);
	map(side, 1400, 200, ZEROS_AT + 5);
	map_with(side, 1700, 3 * P + 1, PROT_READ, MAP_PRIVATE, side->fd, 20 * P);
	map_with(side, 1800, 40 * P, RW, MAP_PRIVATE | MAP_POPULATE, side->fd, 0);
	look(side);
	note_ranges(side);
	map(side, 2000, 20, FILE_PAGES - 10);
	map(side, 2100, 2, FILE_PAGES + 5);
	look(side);
}

static void bad_arguments(struct side *side)
{
	char path[64];

	map_with(side, 0, P, RW, MAP_PRIVATE, side->fd, 1);
	map_with(side, 0, 0, RW, MAP_PRIVATE, side->fd, 0);
	map_with(side, 0, P, RW, MAP_PRIVATE, -1, 0);
	map_with(side, 0, P, RW, MAP_SHARED, side->fd, 0);
	snprintf(path, sizeof(path), "/proc/self/fd/%d", side->fd);
	for (int i = 0; i < 2; i++) {
		CLEANUP(closep) int fd = open(path, i ? O_WRONLY : O_PATH);

		map_with(side, 0, P, PROT_READ, MAP_PRIVATE, fd, 0);
	}
	map(side, 0, 50, 0);
	note(side, "munmap", (side->composed ? munmap : kernel_munmap)(side->arena + 1, P));
	remap(side, 0, 50, 0, 0, 0);
	remap(side, 0, 50, 50, MREMAP_FIXED, 100);
	remap(side, 0, 50, 50, MREMAP_MAYMOVE | MREMAP_FIXED, 10);
	remap(side, 0, 60, 70, MREMAP_MAYMOVE, 0);
	look(side);
	note_ranges(side);
}

static void unmapping_parts(struct side *side)
{
	map(side, 0, FILE_PAGES, 0);
	scribble(side, 0, FILE_PAGES);
	unmap(side, 30, 5);
	unmap(side, 0, 7);
	unmap(side, 600, 2000);
	look(side);
	note_ranges(side);
	unmap(side, 0, 32);
	unmap(side, 32, 1000);
	note_ranges(side);
}

static void mapping_over_it(struct side *side)
{
	map(side, 0, FILE_PAGES, 0);
	scribble(side, 0, FILE_PAGES);
	map_with(side, 10, 20 * P, RW, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	advise(side, 10, 20, MADV_FREE);
	map(side, 50, 100, 50);
	look(side);
	note_ranges(side);
	map_with(side, 0, FILE_PAGES * P, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	note_ranges(side);
}

static void protection_and_advice(struct side *side)
{
	static const int advice[] = { MADV_FREE,     MADV_REMOVE,   MADV_WIPEONFORK, MADV_DONTFORK,
				      MADV_DONTDUMP, MADV_WILLNEED, MADV_DONTNEED };

	map_with(side, 0, FILE_PAGES * P, PROT_NONE, MAP_PRIVATE, side->fd, 0);
	look(side);
	note(side, "mprotect", mprotect(side->arena + 5 * P, 1000 * P, RW));
	scribble(side, 5, 1000);
	for (size_t i = 0; i < ARRAY_SIZE(advice); i++) {
		advise(side, 10, 50, advice[i]);
		advise(side, ZEROS_AT + 10, 50, advice[i]);
	}
	look(side);
}

static void growing_and_shrinking(struct side *side)
{
	uint8_t *moved;

	map(side, 0, 40, 3);
	scribble(side, 0, 40);
	remap(side, 0, 40, 21, 0, 0);
	remap(side, 0, 21, 300, 0, 0);
	look(side);
	note_ranges(side);

	map_with(side, 300, P, RW, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	remap(side, 0, 300, 400, 0, 0);
	moved = remap(side, 0, 300, 1300, MREMAP_MAYMOVE, 0);
	look(side);
	look_at(side, moved, 1300);
	(side->composed ? munmap : kernel_munmap)(moved, 1300 * P);
	note_ranges(side);
}

static void moving(struct side *side)
{
	map(side, 0, 200, 0);
	scribble(side, 0, 200);
	remap(side, 0, 200, 200, MREMAP_MAYMOVE | MREMAP_FIXED, 500);
	remap(side, 500, 200, 150, MREMAP_MAYMOVE | MREMAP_FIXED, 1000);
	remap(side, 1000, 60, 90, MREMAP_MAYMOVE | MREMAP_FIXED, 2000);
	look(side);
	note_ranges(side);
	remap(side, 2000, 90, 90, MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP, 2500);
	look(side);
	note_ranges(side);
}

/* Out of the way: the kernel gives out the top of a gap first. */
static uint8_t *find_arena(void)
{
	uint8_t *gap = kernel_mmap(NULL, 4 * GIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	assert_int_equal(kernel_munmap(gap, 4 * GIB), 0);
	return gap + GIB;
}

static char *transcript(const struct mounted *mounted, void (*script)(struct side *), bool composed)
{
	CLEANUP(closep) int fd = open(mounted_path(mounted, "delta").text, O_RDONLY | O_CLOEXEC);
	struct side side = { composed, fd, find_arena(), NULL };
	char *text;
	size_t len;

	side.log = open_memstream(&text, &len);
	script(&side);
	munmap(side.arena, ARENA_PAGES * P);
	fclose(side.log);
	return text;
}

static void compare(const struct mounted *mounted, void (*script)(struct side *))
{
	CLEANUP(freep) char *flat = transcript(mounted, script, false);
	CLEANUP(freep) char *composed = transcript(mounted, script, true);

	for (char *ours = composed, *theirs = flat; ours || theirs;) {
		assert_true(ours && theirs);
		assert_string_equal(strsep(&ours, "\n"), strsep(&theirs, "\n"));
	}
}

#define SAME_AS_FLAT(script)                                                                       \
	static void script##_as_on_the_flat_file(void **state)                                     \
	{                                                                                          \
		compare(*state, script);                                                           \
	}

SAME_AS_FLAT(any_offset_and_length)
SAME_AS_FLAT(bad_arguments)
SAME_AS_FLAT(unmapping_parts)
SAME_AS_FLAT(mapping_over_it)
SAME_AS_FLAT(protection_and_advice)
SAME_AS_FLAT(growing_and_shrinking)
SAME_AS_FLAT(moving)

static struct layerfs_usage only_usage(void)
{
	CLEANUP(range_list_free) range_list ranges = { 0 };
	struct layerfs_error err;

	assert_ok(ranges_find(0, &ranges, &err), &err);
	assert_ok(ranges_measure(0, &ranges, &err), &err);
	assert_int_equal(ranges.count, 1);
	return ranges.items[0].usage;
}

static void zero_runs_do_not_turn_into_huge_pages(void **state)
{
	CLEANUP(closep) int fd = open(mounted_path(*state, "delta").text, O_RDWR | O_CLOEXEC);
	uint8_t *ram = mmap(NULL, FILE_BYTES, RW, MAP_PRIVATE, fd, 0);

	assert_true(count_mappings(ram, FILE_BYTES) > 20);
	madvise(ram, FILE_BYTES, MADV_HUGEPAGE);
	ram[(ZEROS_AT + 515) * P] = 1;
	assert_int_equal(only_usage().private_bytes, P);
	munmap(ram, FILE_BYTES);
}

static void writable_descriptor_does_not_drop_the_cache(void **state)
{
	CLEANUP(closep) int fd = open(mounted_path(*state, "delta").text, O_RDWR | O_CLOEXEC);
	uint8_t *first = mmap(NULL, FILE_BYTES, RW, MAP_PRIVATE, fd, 0);
	uint64_t resident;

	assert_int_equal(madvise(first, FILE_BYTES, MADV_POPULATE_READ), 0);
	resident = only_usage().shared_bytes;
	assert_true(resident >= 100 * P);
	errno = EDOM;
	munmap(mmap(NULL, FILE_BYTES, RW, MAP_PRIVATE, fd, 0), FILE_BYTES);
	assert_int_equal(errno, EDOM);
	assert_int_equal(only_usage().shared_bytes, resident);
	munmap(first, FILE_BYTES);
}

static void other_mappings_are_left_alone(void **state)
{
	const struct mounted *mounted = *state;
	CLEANUP(closep) int fd = open(mounted_path(mounted, "delta").text, O_RDONLY | O_CLOEXEC);
	uint8_t *shared = mmap(NULL, FILE_BYTES, PROT_READ, MAP_SHARED, fd, 0);

	assert_int_equal(count_mappings(shared, FILE_BYTES), 1);
	munmap(shared, FILE_BYTES);
}

/* A program may find free addresses by mapping and unmapping them, and then fill them in parts. */
static void addresses_that_the_program_has_freed_stay_free(void **state)
{
	CLEANUP(closep) int fd = open(mounted_path(*state, "delta").text, O_RDONLY | O_CLOEXEC);
	const int anonymous = MAP_PRIVATE | MAP_ANONYMOUS;
	uint8_t *room = mmap(NULL, 20 * P, PROT_NONE, anonymous, -1, 0), *rest = room + 10 * P;

	/* Fill the gaps that the kernel would hand out before this one. */
	for (int i = 0; i < 10000; i++)
		if ((uintptr_t)mmap(NULL, P, PROT_NONE, anonymous, -1, 0) < (uintptr_t)room)
			break;
	munmap(room, 20 * P);
	assert_ptr_equal(mmap(room, 10 * P, RW, MAP_PRIVATE | MAP_FIXED, fd, 0), room);
	assert_ptr_equal(mmap(rest, 10 * P, RW, anonymous | MAP_FIXED_NOREPLACE, -1, 0), rest);
	munmap(room, 20 * P);
}

static int setup(void **state)
{
	CLEANUP(freep) uint8_t *bytes = malloc(FILE_BYTES);
	uint64_t seed = 1;

	if (!bytes || mounted_setup(state) < 0)
		/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
		return -1;
	seeded_fill(&seed, bytes, FILE_BYTES);
	mounted_import(*state, "base", NULL, bytes, FILE_BYTES);
	for (size_t page = 1; page < ZEROS_AT; page += 4)
		seeded_fill(&seed, bytes + page * P, 2 * P);
	memset(bytes + 12 * P, 0, 2 * P);
	memset(bytes + ZEROS_AT * P, 0, 1030 * P);
	mounted_import(*state, "delta", "base", bytes, FILE_BYTES);
	return 0;
}

int main(int argc, char **argv)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(any_offset_and_length_as_on_the_flat_file),
		cmocka_unit_test(bad_arguments_as_on_the_flat_file),
		cmocka_unit_test(unmapping_parts_as_on_the_flat_file),
		cmocka_unit_test(mapping_over_it_as_on_the_flat_file),
		cmocka_unit_test(protection_and_advice_as_on_the_flat_file),
		cmocka_unit_test(growing_and_shrinking_as_on_the_flat_file),
		cmocka_unit_test(moving_as_on_the_flat_file),
		cmocka_unit_test(zero_runs_do_not_turn_into_huge_pages),
		cmocka_unit_test(writable_descriptor_does_not_drop_the_cache),
		cmocka_unit_test(other_mappings_are_left_alone),
		cmocka_unit_test(addresses_that_the_program_has_freed_stay_free),
	};

	need_fuse();
	if (argc == 1) {
		/*
		 * AddressSanitizer would insist on being loaded first, and would map room for stack
		 * traces at addresses that a test has just freed.
		 */
		setenv("ASAN_OPTIONS", "verify_asan_link_order=0:malloc_context_size=0", 1);
		execl(program_path().text, "layerfs", "run", "--", argv[0], "preloaded", NULL);
		perror("cannot run layerfs");
		return 1;
	}
	unsetenv("LD_PRELOAD");
	return cmocka_run_group_tests(tests, setup, mounted_teardown);
}
