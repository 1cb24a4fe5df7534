/* What goes into a VM's snapshots and what comes back out, with each kind of dirty log. */
#include <asm/kvm_para.h>
#include <linux/kvm.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "examples/vmm/boot.h"
#include "support/cleanup.h"
#include "tests/kvm/rig.h"

/* Compares every byte with the snapshot's flat file, which the daemon composes. */
static void assert_memory_is(struct vmm *vmm, const char *tag)
{
	CLEANUP(fclosep) FILE *file = fopen(path_of(tag, "memory").text, "re");
	const uint8_t *memory = layerfs_memory_address(vmm->memory);
	uint8_t page[PAGE_BYTES];

	assert_non_null(file);
	for (size_t offset = 0; offset < RAM_BYTES; offset += PAGE_BYTES)
		if (fread(page, PAGE_BYTES, 1, file) != 1 ||
		    memcmp(page, memory + offset, PAGE_BYTES) != 0)
			fail_msg("the page at %#zx is not that of \"%s\"", offset, tag);
}

static void host_writes_and_discards_reach_the_next_snapshot(void **state)
{
	const uint64_t across = heap_pages(1, 1, 0).address - 4,
		       marked = heap_pages(900, 1, 0).address;
	const uint64_t word = 0x1122334455667788;
	struct vmm vmm;

	clone_of(&vmm, "base", *state);
	must(layerfs_vm_write(vmm.vm, across, &word, sizeof(word), &error));
	*(uint64_t *)layerfs_vm_address(vmm.vm, marked, sizeof(word)) = ~word;
	layerfs_vm_mark(vmm.vm, marked, sizeof(word));
	call(&vmm, 1, heap_pages(12, 2, 2));
	must(layerfs_vm_discard(vmm.vm, heap_pages(10, 1, 0).address, 4 * GUEST_PAGE, &error));
	assert_int_equal(sum_of(&vmm, heap_pages(10, 4, 0)), 0);
	call(&vmm, 1, heap_pages(13, 1, 3));
	capture_as(&vmm, "next");
	vmm_stop(&vmm);

	clone_of(&vmm, "next", *state);
	assert_int_equal(peek(&vmm, across), word);
	assert_int_equal(peek(&vmm, marked), ~word);
	assert_int_equal(sum_of(&vmm, heap_pages(10, 3, 0)), 0);
	assert_filled(&vmm, heap_pages(13, 1, 3));
	assert_filled(&vmm, heap_pages(14, BASE_PAGES - 14, 1));
	vmm_stop(&vmm);
}

/* KVM keeps the clock's page mapped for itself, and must let go of it when that is replaced. */
static void kvms_own_writes_are_tracked(void **state)
{
	const uint64_t clock_page = heap_pages(5, 1, 0).address;
	uint32_t version;
	struct vmm vmm;

	clone_of(&vmm, "base", *state);
	must(layerfs_vm_discard(vmm.vm, clock_page, GUEST_PAGE, &error));
	msr(vmm.cpus[0].fd, KVM_SET_MSRS, MSR_KVM_SYSTEM_TIME_NEW, clock_page | KVM_MSR_ENABLED);
	version = peek(&vmm, clock_page);
	assert_int_not_equal(version, 0);
	capture_as(&vmm, "ticking");
	for (int round = 0; round < 2; round++) {
		must(layerfs_vm_reset(vmm.vm, &error));
		assert_memory_is(&vmm, "ticking");
		assert_true((uint32_t)peek(&vmm, clock_page) > version);
	}
	vmm_stop(&vmm);

	clone_of(&vmm, "ticking", *state);
	assert_true((uint32_t)peek(&vmm, clock_page) > version);
	vmm_stop(&vmm);
}

static void limit_file_size(rlim_t bytes)
{
	struct rlimit limit;

	signal(SIGXFSZ, SIG_IGN);
	assert_int_equal(getrlimit(RLIMIT_FSIZE, &limit), 0);
	limit.rlim_cur = MIN(bytes, limit.rlim_max);
	assert_int_equal(setrlimit(RLIMIT_FSIZE, &limit), 0);
}

static void failed_commit_forgets_no_page(void **state)
{
	struct layerfs_capture *capture;
	int in_two_steps, in_one;
	struct vmm vmm;

	clone_of(&vmm, "base", *state);
	call(&vmm, 0, heap_pages(0, 8, 2));
	must(layerfs_vm_discard(vmm.vm, heap_pages(8, 1, 0).address, GUEST_PAGE, &error));
	must(layerfs_vm_capture_begin(vmm.vm, &capture, &error));
	call(&vmm, 1, heap_pages(100, 8, 3));
	limit_file_size(1024);
	in_two_steps = layerfs_capture_commit(capture, "never", NULL, &error);
	in_one = layerfs_vm_park(vmm.vm, "never", &error);
	limit_file_size(RLIM_INFINITY);
	assert_int_equal(in_two_steps, -EFBIG);
	assert_int_equal(in_one, -EFBIG);
	assert_int_equal(access(path_of("never", "memory").text, F_OK), -1);
	capture_as(&vmm, "next");
	vmm_stop(&vmm);

	clone_of(&vmm, "next", *state);
	assert_filled(&vmm, heap_pages(0, 8, 2));
	assert_int_equal(sum_of(&vmm, heap_pages(8, 1, 0)), 0);
	assert_filled(&vmm, heap_pages(100, 8, 3));
	vmm_stop(&vmm);
}

static void two_step_capture_holds_the_moment_of_its_pause(void **state)
{
	struct layerfs_capture *capture;
	struct vmm vmm;

	clone_of(&vmm, "base", *state);
	call(&vmm, 0, heap_pages(0, 16, 2));
	must(layerfs_vm_capture_begin(vmm.vm, &capture, &error));
	call(&vmm, 0, heap_pages(8, 16, 3));
	assert_int_equal(layerfs_vm_reset(vmm.vm, &error), -EBUSY);
	must(layerfs_capture_commit(capture, "paused", NULL, &error));
	assert_filled(&vmm, heap_pages(8, 16, 3));

	must(layerfs_vm_reset(vmm.vm, &error));
	assert_memory_is(&vmm, "paused");
	assert_filled(&vmm, heap_pages(0, 16, 2));
	assert_filled(&vmm, heap_pages(16, 8, 1));
	vmm_stop(&vmm);
}

static void more_writes_than_the_ring_holds_are_all_kept(void **state)
{
	const struct guest_request many = heap_pages(0, 2500, 2);
	struct layerfs_vm_info info;
	struct vmm vmm;

	clone_of(&vmm, "base", *state);
	layerfs_vm_describe(vmm.vm, &info);
	assert_int_equal(!!(info.flags & LAYERFS_VM_USES_RING), *state == &with_ring);
	call(&vmm, 0, many);
	must(layerfs_vm_reset(vmm.vm, &error));
	assert_memory_is(&vmm, "base");
	call(&vmm, 1, many);
	capture_as(&vmm, "next");
	assert_filled(&vmm, many);
	vmm_stop(&vmm);
}

/* The ring is made to look as KVM's emulator leaves it. A real overrun makes the kernel warn. */
static void overrun_ring_loses_no_write(void **state)
{
	const size_t bytes = with_ring.ring_entries * sizeof(struct kvm_dirty_gfn);
	struct kvm_dirty_gfn *ring;
	struct vmm vmm;

	clone_of(&vmm, "base", &with_ring);
	ring = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, vmm.cpus[1].fd,
		    KVM_DIRTY_LOG_PAGE_OFFSET * PAGE_BYTES);
	assert_true(ring != MAP_FAILED);
	call(&vmm, 1, heap_pages(0, 16, 2));
	for (size_t i = 0; i < with_ring.ring_entries; i++)
		ring[i] = (struct kvm_dirty_gfn){ .flags = KVM_DIRTY_GFN_F_DIRTY };
	munmap(ring, bytes);

	call(&vmm, 1, heap_pages(16, 16, 3));
	capture_as(&vmm, "next");
	assert_memory_is(&vmm, "next");
	assert_filled(&vmm, heap_pages(0, 16, 2));
	call(&vmm, 0, heap_pages(8, 16, 4));
	must(layerfs_vm_reset(vmm.vm, &error));
	assert_memory_is(&vmm, "next");
	vmm_stop(&vmm);
}

static void reset_undoes_the_same_pages_again_and_again(void **state)
{
	struct guest_request churn = heap_pages(BASE_PAGES - 4, 8, 3);
	uint64_t first = 0, answer;
	struct vmm vmm;

	churn.op = GUEST_CHURN;
	clone_of(&vmm, "base", *state);
	for (int round = 0; round < 4; round++) {
		/* The answer depends on the vector registers as well as on the pages. */
		answer = call(&vmm, 1, churn);
		first = round ? first : answer;
		assert_int_equal(answer, first);
		must(layerfs_vm_write(vmm.vm, GUEST_HEAP, "host", 4, &error));
		must(layerfs_vm_discard(vmm.vm, GUEST_HEAP + GUEST_PAGE, GUEST_PAGE, &error));
		must(layerfs_vm_reset(vmm.vm, &error));
		assert_memory_is(&vmm, "base");
	}
	vmm_stop(&vmm);
}

static void switch_takes_on_a_sibling_and_tracks_from_there(void **state)
{
	struct vmm vmm;

	clone_of(&vmm, "base", *state);
	call(&vmm, 0, heap_pages(0, 16, 2));
	capture_as(&vmm, "left");
	switch_to(&vmm, "base");
	call(&vmm, 0, heap_pages(8, 100, 3));
	capture_as(&vmm, "right");

	call(&vmm, 0, heap_pages(200, 4, 4));
	switch_to(&vmm, "left");
	assert_memory_is(&vmm, "left");
	assert_filled(&vmm, heap_pages(0, 16, 2));
	call(&vmm, 1, heap_pages(4, 200, 5));
	switch_to(&vmm, "right");
	assert_filled(&vmm, heap_pages(0, 8, 1));
	assert_filled(&vmm, heap_pages(8, 100, 3));
	call(&vmm, 1, heap_pages(4, 200, 6));
	must(layerfs_vm_reset(vmm.vm, &error));
	assert_memory_is(&vmm, "right");
	vmm_stop(&vmm);
}

static void park_and_trim_give_pages_back_and_change_no_byte(void **state)
{
	const uint64_t slack = 8 * PAGE_BYTES;
	struct layerfs_capture *capture;
	struct layerfs_usage usage;
	struct vmm vmm;

	clone_of(&vmm, "base", *state);
	call(&vmm, 0, heap_pages(0, 256, 2));
	must(layerfs_vm_capture_begin(vmm.vm, &capture, &error));
	must(layerfs_capture_commit(capture, NULL, NULL, &error));
	call(&vmm, 0, heap_pages(0, 32, 3));
	must(layerfs_memory_usage(vmm.memory, &usage, &error));
	assert_true(usage.private_bytes >= 256 * PAGE_BYTES);
	must(layerfs_vm_trim(vmm.vm, &error));
	must(layerfs_memory_usage(vmm.memory, &usage, &error));
	assert_in_range(usage.private_bytes, 32 * PAGE_BYTES, 32 * PAGE_BYTES + slack);

	must(layerfs_vm_park(vmm.vm, "parked", &error));
	assert_int_equal(smaps_bytes(&vmm, "Anonymous:"), 0);
	assert_filled(&vmm, heap_pages(0, 32, 3));
	assert_filled(&vmm, heap_pages(32, 224, 2));
	call(&vmm, 1, (struct guest_request){ .op = GUEST_SLEEP, .value = 1 });
	vmm_stop(&vmm);
}

/* KVM does not see the host put a page table back, and would keep what it made of the old one. */
static void reset_forgets_the_guests_page_tables(void **state)
{
	const uint64_t window = 1 * GIB, entry = BOOT_DIRECTORIES + GUEST_PAGE;
	const uint64_t large_page = 0xe7, first = 4 * MIB, second = 6 * MIB;
	struct vmm vmm;

	clone_of(&vmm, "base", *state);
	poke(&vmm, first, 111);
	poke(&vmm, second, 222);
	poke(&vmm, entry, first | large_page);
	capture_as(&vmm, "window");
	poke(&vmm, entry, second | large_page);
	assert_int_equal(peek(&vmm, window), 222);
	must(layerfs_vm_reset(vmm.vm, &error));
	assert_int_equal(peek(&vmm, window), 111);
	vmm_stop(&vmm);
}

static void regions_keep_their_hole_and_their_rom(void **state)
{
	const uint64_t rom = 0xffc00000, high = 4 * GIB, signature = 0xaa55;
	const struct layerfs_region regions[] = {
		{ .address = 0, .size = 8 * MIB },
		{ .address = high, .size = 23 * MIB, .offset = 8 * MIB },
		{ .address = rom,
		  .size = MIB,
		  .offset = 31 * MIB,
		  .flags = LAYERFS_REGION_READ_ONLY },
	};
	struct layerfs_vm_options options = *(struct layerfs_vm_options *)*state;
	const struct guest_request above = { GUEST_FILL, high, 4, 1, 2 };
	struct vmm vmm;

	options.regions = regions;
	options.region_count = ARRAY_SIZE(regions);
	options.first_slot = 5;
	boot(&vmm, RAM_BYTES, 1, &options);
	must(layerfs_vm_write(vmm.vm, rom, &signature, sizeof(signature), &error));
	capture_as(&vmm, "holed");
	call(&vmm, 0, above);
	capture_as(&vmm, "holed");
	assert_memory_is(&vmm, "holed");
	vmm_stop(&vmm);

	clone_of(&vmm, "holed", *state);
	assert_filled(&vmm, above);
	assert_int_equal(peek(&vmm, rom), signature);
	assert_null(layerfs_vm_address(vmm.vm, 8 * MIB - 1, 2));
	refused(layerfs_vm_write(vmm.vm, 8 * MIB - 1, "ab", 2, &error), -EFAULT, "0x800000 is not");
	refused(layerfs_vm_discard(vmm.vm, rom, GUEST_PAGE, &error), -EROFS, "read-only");

	assert_int_equal(vmm_call(&vmm, 0,
				  (struct guest_request){ .op = GUEST_POKE, .address = rom }, NULL,
				  &error),
			 -EPROTO);
	assert_int_equal(layerfs_vcpu_kvm_run(vmm.cpus[0].vcpu)->exit_reason, KVM_EXIT_MMIO);
	must(vmm_wait(&vmm, 0, NULL, &error));
	assert_int_equal(peek(&vmm, rom), signature);
	vmm_stop(&vmm);
}

static void large_guest_gets_the_hole_of_a_pc(void **state)
{
	const struct guest_request last = { GUEST_FILL, 5 * GIB - GUEST_PAGE, 1, 1, 2 };
	const uint64_t *end_of_memory;
	struct vmm vmm;

	boot(&vmm, 4 * GIB, 1, *state);
	assert_null(layerfs_vm_address(vmm.vm, 3 * GIB, 1));
	call(&vmm, 0, last);
	capture_as(&vmm, "large");
	end_of_memory = (uint64_t *)((char *)layerfs_memory_address(vmm.memory) + 4 * GIB);
	assert_int_equal(end_of_memory[-1], guest_word(2, 5 * GIB - 8));
	assert_filled(&vmm, last);
	vmm_stop(&vmm);
}

static int run_group(void)
{
	const struct CMUnitTest tests[] = {
		TEST_WITH_RING_AND_BITMAP(host_writes_and_discards_reach_the_next_snapshot),
		TEST_WITH_RING_AND_BITMAP(kvms_own_writes_are_tracked),
		TEST_WITH_RING_AND_BITMAP(failed_commit_forgets_no_page),
		TEST_WITH_RING_AND_BITMAP(two_step_capture_holds_the_moment_of_its_pause),
		TEST_WITH_RING_AND_BITMAP(more_writes_than_the_ring_holds_are_all_kept),
		cmocka_unit_test(overrun_ring_loses_no_write),
		TEST_WITH_RING_AND_BITMAP(reset_undoes_the_same_pages_again_and_again),
		TEST_WITH_RING_AND_BITMAP(switch_takes_on_a_sibling_and_tracks_from_there),
		TEST_WITH_RING_AND_BITMAP(park_and_trim_give_pages_back_and_change_no_byte),
		TEST_WITH_RING_AND_BITMAP(reset_forgets_the_guests_page_tables),
		TEST_WITH_RING_AND_BITMAP(regions_keep_their_hole_and_their_rom),
		TEST_WITH_RING_AND_BITMAP(large_guest_gets_the_hole_of_a_pc),
	};

	return cmocka_run_group_tests(tests, make_base, NULL);
}

int main(void)
{
	return rig_main(run_group);
}
