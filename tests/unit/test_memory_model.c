/*
 * The memory calls in a seeded order, against flat arrays. $LAYERFS_TEST_SEEDS runs more seeds than
 * one, and $LAYERFS_TEST_FIRST_SEED others.
 */
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <layerfs/memory.h>

#include "support/cleanup.h"
#include "support/macros.h"
#include "support/vmas.h"
#include "tests/fixtures/mounted.h"
#include "tests/fixtures/old_kernel.h"

#define PAGES ((size_t)900)
#define SIZE (PAGES * PAGE_BYTES - 1234)
#define STEPS 300
#define KEPT_SNAPSHOTS 4

struct setting {
	uint64_t max_mappings;
	bool tracked, cold;
};

struct model {
	const struct mounted *mounted;
	struct setting setting;
	uint64_t seed;
	struct layerfs_memory *memory;
	uint8_t *ram;

	uint8_t bytes[PAGES * PAGE_BYTES];   /* what the memory must read */
	uint8_t current[PAGES * PAGE_BYTES]; /* the current snapshot */
	uint8_t kept[KEPT_SNAPSHOTS][PAGES * PAGE_BYTES];
	bool has_kept[KEPT_SNAPSHOTS];
	/* What MADV_DONTNEED must bring back, for each page where that is known. */
	uint8_t fallback[PAGES * PAGE_BYTES];
	bool known[PAGES];
	bool ballooned[PAGES]; /* tracking does not look for what the caller has mapped there */

	struct layerfs_capture *capture;
	uint8_t captured[PAGES * PAGE_BYTES];
	struct layerfs_error err;
};

static size_t below(struct model *model, size_t limit)
{
	return seeded_next(&model->seed) % limit;
}

struct span {
	size_t offset, len;
};

static struct span some_pages(struct model *model)
{
	size_t page = below(model, 8) ? below(model, PAGES) : PAGES - 1 - below(model, 3);
	size_t count = 1 + below(model, below(model, 8) ? 3 : 600);

	return (struct span){ page * PAGE_BYTES, MIN(count, PAGES - page) * PAGE_BYTES };
}

static void store_bytes(struct model *model, size_t offset, const void *bytes, size_t len)
{
	memmove(model->bytes + offset, bytes, len);
	memcpy(model->ram + offset, model->bytes + offset, len);
	layerfs_memory_mark(model->memory, offset, len);
}

static void write_noise(struct model *model)
{
	for (size_t writes = 1 + below(model, 12); writes; writes--) {
		uint8_t noise[2 * PAGE_BYTES];
		size_t offset = below(model, sizeof(model->bytes));
		size_t len = 1 + below(model, sizeof(noise));

		seeded_fill(&model->seed, noise, sizeof(noise));
		store_bytes(model, offset, noise, MIN(len, sizeof(model->bytes) - offset));
	}
}

static void write_zeros(struct model *model)
{
	struct span span = some_pages(model);

	memset(model->bytes + span.offset, 0, span.len);
	store_bytes(model, span.offset, model->bytes + span.offset, span.len);
}

static void write_old_bytes(struct model *model)
{
	struct span span = some_pages(model);

	store_bytes(model, span.offset, model->current + span.offset, span.len);
}

static void drop_pages(struct model *model)
{
	struct span span = some_pages(model);

	assert_int_equal(madvise(model->ram + span.offset, span.len, MADV_DONTNEED), 0);
	layerfs_memory_mark(model->memory, span.offset, span.len);
	/* Any other may read as anything, which the next snapshot must then hold. */
	for (size_t at = span.offset; at < span.offset + span.len; at += PAGE_BYTES)
		memcpy(model->bytes + at,
		       (model->known[at / PAGE_BYTES] ? model->fallback : model->ram) + at,
		       PAGE_BYTES);
}

static void note_fallback(struct model *model)
{
	memcpy(model->fallback, model->bytes, sizeof(model->bytes));
	for (size_t page = 0; page < PAGES; page++)
		model->known[page] = !model->ballooned[page];
}

static void note_zeros(struct model *model, struct span span)
{
	memset(model->bytes + span.offset, 0, span.len);
	memset(model->known + span.offset / PAGE_BYTES, false, span.len / PAGE_BYTES);
}

static void inflate_balloon(struct model *model)
{
	struct span span = some_pages(model);

	assert_ptr_equal(mmap(model->ram + span.offset, span.len, PROT_READ | PROT_WRITE,
			      MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
			 model->ram + span.offset);
	layerfs_memory_mark(model->memory, span.offset, span.len);
	note_zeros(model, span);
	memset(model->ballooned + span.offset / PAGE_BYTES, model->setting.tracked,
	       span.len / PAGE_BYTES);
}

static void discard(struct model *model)
{
	struct span span = some_pages(model);

	assert_ok(layerfs_memory_discard(model->memory, span.offset, span.len, &model->err),
		  &model->err);
	note_zeros(model, span);
}

static void compare(struct model *model)
{
	assert_same_pages(model->ram, model->bytes, SIZE);
}

static void fork_and_write(struct model *model)
{
	pid_t child = fork();
	int status;

	if (child == 0) {
		memset(model->ram + below(model, PAGES) * PAGE_BYTES, 0xee, PAGE_BYTES);
		_exit(0);
	}
	assert_int_equal(waitpid(child, &status, 0), child);
	assert_int_equal(status, 0);
}

static const char *const tags[KEPT_SNAPSHOTS] = { "first", "second", "third", "fourth" };

static void note_snapshot(struct model *model, size_t slot, const uint8_t *bytes)
{
	assert_stored(model->mounted, tags[slot], "memory", bytes, SIZE);
	memcpy(model->kept[slot], bytes, SIZE);
	memcpy(model->current, bytes, SIZE);
	model->has_kept[slot] = true;
}

/* After a call that leaves the memory as the current snapshot is. */
static void note_settled(struct model *model)
{
	memcpy(model->bytes, model->current, sizeof(model->bytes));
	note_fallback(model);
	if (!model->setting.tracked && model->setting.max_mappings)
		assert_in_range(count_mappings(model->ram, SIZE), 1, model->setting.max_mappings);
}

static void capture(struct model *model)
{
	size_t slot = below(model, KEPT_SNAPSHOTS);

	if (below(model, 4))
		assert_ok(layerfs_memory_capture(model->memory, tags[slot], NULL, &model->err),
			  &model->err);
	else
		assert_ok(layerfs_memory_park(model->memory, tags[slot], &model->err), &model->err);
	note_snapshot(model, slot, model->bytes);
	note_settled(model);
}

static void reset(struct model *model)
{
	assert_ok(layerfs_memory_reset(model->memory, &model->err), &model->err);
	note_settled(model);
}

static void restore(struct model *model)
{
	size_t slot = below(model, KEPT_SNAPSHOTS);

	if (!model->has_kept[slot])
		return;
	assert_ok(layerfs_memory_restore(model->memory,
					 mounted_path(model->mounted, tags[slot]).text,
					 &model->err),
		  &model->err);
	memcpy(model->current, model->kept[slot], SIZE);
	note_settled(model);
}

static void trim(struct model *model)
{
	assert_ok(layerfs_memory_trim(model->memory, &model->err), &model->err);
	/* After a capture that was given up, a page may go back to the current snapshot's. */
	for (size_t page = 0; page < PAGES; page++)
		model->known[page] &= memcmp(model->fallback + page * PAGE_BYTES,
					     model->current + page * PAGE_BYTES, PAGE_BYTES) == 0;
}

static void begin(struct model *model)
{
	assert_ok(layerfs_capture_begin(model->memory, &model->capture, &model->err), &model->err);
	memcpy(model->captured, model->bytes, SIZE);
	note_fallback(model);
}

static void finish(struct model *model)
{
	size_t slot = below(model, KEPT_SNAPSHOTS), outcome = below(model, 6);

	if (outcome == 0) {
		layerfs_capture_abort(model->capture);
	} else if (outcome == 1) {
		assert_int_equal(layerfs_capture_commit(model->capture, "no tag", NULL, NULL),
				 -EINVAL);
	} else {
		assert_ok(layerfs_capture_commit(model->capture, tags[slot], NULL, &model->err),
			  &model->err);
		note_snapshot(model, slot, model->captured);
	}
	model->capture = NULL;
}

static void collect_garbage(struct model *model)
{
	assert_ok(layerfs_gc(model->mounted->store, NULL, NULL, &model->err), &model->err);
}

static int nothing_to_collect(void *context, struct layerfs_error *err)
{
	return 0;
}

static void toggle_tracking(struct model *model)
{
	bool on = model->setting.tracked && below(model, 4);

	assert_ok(layerfs_memory_track(model->memory, on ? nothing_to_collect : NULL, NULL,
				       &model->err),
		  &model->err);
}

static void step(struct model *model)
{
	static void (*const running[])(struct model *) = {
		write_noise,	 write_noise, write_noise,    write_zeros,
		write_old_bytes, drop_pages,  drop_pages,     discard,
		inflate_balloon, compare,     fork_and_write, collect_garbage,
	};
	static void (*const paused[])(struct model *) = {
		capture, capture, begin, begin, begin, reset, restore, trim, trim, toggle_tracking,
	};

	if (below(model, 3))
		running[below(model, ARRAY_SIZE(running))](model);
	else if (model->capture)
		finish(model);
	else
		paused[below(model, ARRAY_SIZE(paused))](model);
}

static void start(struct model *model)
{
	const struct layerfs_map_options options = { .max_mappings = model->setting.max_mappings };
	int ret;

	if (model->setting.cold) {
		ret = layerfs_memory_create(model->mounted->mount, SIZE, &options, &model->memory,
					    &model->err);
	} else {
		/* With a small hole, and one large enough to be anonymous. */
		seeded_fill(&model->seed, model->bytes, SIZE);
		memset(model->bytes + 20 * PAGE_BYTES, 0, 5 * PAGE_BYTES);
		memset(model->bytes + 200 * PAGE_BYTES, 0, 530 * PAGE_BYTES);
		mounted_import(model->mounted, tags[0], NULL, model->bytes, SIZE);
		note_snapshot(model, 0, model->bytes);
		ret = layerfs_memory_map(mounted_path(model->mounted, tags[0]).text, &options,
					 &model->memory, &model->err);
	}
	assert_ok(ret, &model->err);
	model->ram = layerfs_memory_address(model->memory);
	note_settled(model);
	if (model->setting.tracked)
		assert_ok(
			layerfs_memory_track(model->memory, nothing_to_collect, NULL, &model->err),
			&model->err);
}

static uint64_t number_from(const char *variable, uint64_t otherwise)
{
	const char *text = getenv(variable);

	return text ? strtoull(text, NULL, 10) : otherwise;
}

static void explore(const struct mounted *mounted, struct setting setting)
{
	uint64_t first = number_from("LAYERFS_TEST_FIRST_SEED", 1);

	for (uint64_t seed = first; seed < first + number_from("LAYERFS_TEST_SEEDS", 1); seed++) {
		CLEANUP(freep) struct model *model = calloc(1, sizeof(*model));

		print_message("seed %llu\n", (unsigned long long)seed);
		model->mounted = mounted;
		model->setting = setting;
		model->seed = seed * 100 + setting.max_mappings + setting.cold;
		start(model);
		for (size_t i = 0; i < STEPS || model->capture; i++)
			step(model);
		compare(model);
		capture(model);
		layerfs_memory_unmap(model->memory);
	}
}

static void with_the_default_options(void **state)
{
	explore(*state, (struct setting){ 0 });
}

static void explore_cold(void *mounted)
{
	explore(mounted, (struct setting){ .cold = true });
}

static void from_a_cold_boot_with_what_linux_6_1_has(void **state)
{
	as_on_linux_6_1(explore_cold, *state);
}

static void with_so_few_mappings_that_the_flat_file_serves(void **state)
{
	explore(*state, (struct setting){ .max_mappings = 7 });
}

static void with_tracked_writes(void **state)
{
	explore(*state, (struct setting){ .tracked = true });
}

static void tracked_from_a_cold_boot_with_few_mappings(void **state)
{
	explore(*state, (struct setting){ .tracked = true, .cold = true, .max_mappings = 40 });
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(with_the_default_options),
		cmocka_unit_test(from_a_cold_boot_with_what_linux_6_1_has),
		cmocka_unit_test(with_so_few_mappings_that_the_flat_file_serves),
		cmocka_unit_test(with_tracked_writes),
		cmocka_unit_test(tracked_from_a_cold_boot_with_few_mappings),
	};

	need_fuse();
	return cmocka_run_group_tests(tests, mounted_setup, mounted_teardown);
}
