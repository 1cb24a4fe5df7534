/* What is done to a live VM: the pause of a capture, a reset, a switch. */
#include <string.h>
#include <sys/mman.h>

#include "tests/bench/kvm/plain_vm.h"

#define DEPTH 64
/* What "the same" allows for noise. */
#define SAME 1.25

static void time_fresh_copy(struct samples *samples)
{
	size_t size = sizes[SMALL].bytes;
	uint8_t *from =
		mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	memset(from, 1, size);
	for (int round = 0; round < SLOW_ROUNDS; round++) {
		void *to = mmap(NULL, size, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

		TIME_US(samples, memcpy(to, from, size));
		munmap(to, size);
	}
	munmap(from, size);
}

void measure_pause(void)
{
	struct samples pauses[SIZES] = { 0 }, copy = { 0 };
	struct layerfs_capture *capture;
	struct vmm vmms[SIZES];

	for (int size = 0; size < SIZES; size++)
		clone_of(&vmms[size], sizes[size].tag, &bench_options);
	for (int round = 0; round < QUICK_ROUNDS; round++) {
		for (int size = 0; size < SIZES; size++) {
			call(&vmms[size], 0, scattered(size, DIRTY_PAGES, 0, 2 + round));
			TIME_US(&pauses[size],
				must(layerfs_vm_capture_begin(vmms[size].vm, &capture, &error)));
			must(layerfs_capture_commit(capture, NULL, NULL, &error));
		}
	}
	for (int size = 0; size < SIZES; size++)
		vmm_stop(&vmms[size]);
	time_fresh_copy(&copy);
	emit("capture's pause, 256 MiB", "us", &pauses[SMALL], "copying 256 MiB", &copy, 1.0 / 50);
	emit("capture's pause, 4 GiB", "us", &pauses[LARGE], "at 256 MiB", &pauses[SMALL], 1.5);
}

static void time_reset(struct vmm *vmm, struct guest_request dirty, struct samples *samples)
{
	call(vmm, 0, dirty);
	TIME_US(samples, must(layerfs_vm_reset(vmm->vm, &error)));
}

void measure_reset(void)
{
	struct samples ours[SIZES] = { 0 }, bare[SIZES] = { 0 }, flushing = { 0 };
	struct plain_vm plains[SIZES];
	struct vmm vmms[SIZES], any_guest;

	for (int size = 0; size < SIZES; size++) {
		plain_export(sizes[size].tag);
		plain_start(&plains[size], sizes[size].tag);
		clone_of(&vmms[size], sizes[size].tag, &bench_options);
	}
	clone_of(&any_guest, sizes[SMALL].tag, NULL);
	for (int round = 0; round < QUICK_ROUNDS; round++) {
		for (int size = 0; size < SIZES; size++) {
			struct guest_request dirty = scattered(size, DIRTY_PAGES, 0, 2);

			time_reset(&vmms[size], dirty, &ours[size]);
			plain_call(&plains[size], dirty);
			TIME_US(&bare[size], plain_copy_back(&plains[size]));
		}
		time_reset(&any_guest, scattered(SMALL, DIRTY_PAGES, 0, 2), &flushing);
	}
	for (int size = 0; size < SIZES; size++) {
		assert_filled(&vmms[size], scattered(size, DIRTY_PAGES, 0, 1));
		vmm_stop(&vmms[size]);
		plain_stop(&plains[size]);
	}
	vmm_stop(&any_guest);
	emit("reset, 256 MiB", "us", &ours[SMALL], "memcpy and a ring round", &bare[SMALL], 2);
	emit("reset, 4 GiB", "us", &ours[LARGE], "memcpy and a ring round", &bare[LARGE], 2);
	emit("reset, 4 GiB", "us", &ours[LARGE], "at 256 MiB", &ours[SMALL], SAME);
	emit("reset of a guest that changes its page tables", "us", &flushing,
	     "memcpy and a ring round", &bare[SMALL], 2);
}

/* A VM that goes back and forth between two siblings. */
struct siblings {
	int size, depth;
	uint64_t differing;
	struct vmm vmm;
	struct path paths[2];
	struct samples samples;
};

static void make_siblings(struct siblings *pair, int number)
{
	struct vmm *vmm = &pair->vmm;
	char tag[32];

	clone_of(vmm, sizes[pair->size].tag, &bench_options);
	for (int layer = 1; layer < pair->depth; layer++) {
		fill_from_host(vmm, heap_pages(64 * (uint64_t)layer + 8, 4, 2));
		capture_as(vmm, NULL);
	}
	capture_as(vmm, "trunk");
	for (int side = 0; side < 2; side++) {
		switch_to(vmm, "trunk");
		call(vmm, 0, scattered(pair->size, pair->differing, 0, 3 + side));
		snprintf(tag, sizeof(tag), "sibling-%d-%d", number, side);
		capture_as(vmm, tag);
		pair->paths[side] = path_of(tag, "memory");
	}
}

void measure_switch(void)
{
	static struct siblings pairs[] = {
		{ .size = SMALL, .depth = 1, .differing = DIRTY_PAGES },
		{ .size = LARGE, .depth = 1, .differing = DIRTY_PAGES },
		{ .size = SMALL, .depth = DEPTH, .differing = DIRTY_PAGES },
		{ .size = SMALL, .depth = 1, .differing = DIRTY_PAGES / 16 },
	};

	for (size_t i = 0; i < ARRAY_SIZE(pairs); i++)
		make_siblings(&pairs[i], (int)i);
	for (int round = 0; round < QUICK_ROUNDS; round++) {
		for (struct siblings *pair = pairs; pair < pairs + ARRAY_SIZE(pairs); pair++) {
			const char *path = pair->paths[round % 2].text;

			TIME_US(&pair->samples,
				must(layerfs_vm_restore(pair->vmm.vm, path, &error)));
			assert_filled(&pair->vmm,
				      scattered(pair->size, pair->differing, 0, 3 + round % 2));
		}
	}
	for (size_t i = 0; i < ARRAY_SIZE(pairs); i++)
		vmm_stop(&pairs[i].vmm);
	emit("switch to a sibling, 4 GiB", "us", &pairs[1].samples, "at 256 MiB", &pairs[0].samples,
	     SAME);
	emit("switch to a sibling, 64 captures deep", "us", &pairs[2].samples, "1 layer deep",
	     &pairs[0].samples, SAME);
	emit("switch to a sibling, 16 pages apart", "us", &pairs[3].samples, "256 pages apart",
	     &pairs[0].samples, NO_LIMIT);
}
