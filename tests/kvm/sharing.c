/* Clones of different snapshots hold their common base in RAM once. */
#include <stdio.h>

#include "tests/kvm/rig.h"

#define CLONES 16
#define SHARED_PAGES 2048
#define OWN_PAGES 128

static struct guest_request own_pages(int sibling)
{
	return heap_pages(SHARED_PAGES + 200 * (uint64_t)sibling, OWN_PAGES, 2 + sibling);
}

static struct path sibling_tag(int sibling)
{
	struct path tag;

	snprintf(tag.text, sizeof(tag.text), "sibling-%d", sibling);
	return tag;
}

static int make_siblings(void **state)
{
	struct vmm vmm;

	boot(&vmm, RAM_BYTES, 1, NULL);
	call(&vmm, 0, heap_pages(0, SHARED_PAGES, 1));
	capture_as(&vmm, "base");
	for (int i = 0; i < CLONES; i++) {
		call(&vmm, 0, own_pages(i));
		capture_as(&vmm, sibling_tag(i).text);
		switch_to(&vmm, "base");
	}
	vmm_stop(&vmm);
	return 0;
}

static void assert_near_ideal(const char *by, uint64_t bytes)
{
	double seen = CLONES * (SHARED_PAGES + OWN_PAGES);
	double ideal = seen / (SHARED_PAGES + CLONES * OWN_PAGES);
	double sharing = seen * PAGE_BYTES / (double)bytes;

	print_message("sharing by %s: %.2f of an ideal %.2f\n", by, sharing, ideal);
	assert_true(sharing >= 0.95 * ideal);
	assert_true(sharing <= ideal);
}

static void sixteen_siblings_share_their_base(void **state)
{
	uint64_t proportional = 0, private = 0;
	struct vmm clones[CLONES];

	/* A prefetch may still be under way. */
	for (int i = 0; i < 100 && mount_cached_bytes() > 0; i++)
		evict_caches();
	evict_caches();
	assert_int_equal(mount_cached_bytes(), 0);
	for (int i = 0; i < CLONES; i++) {
		clone_of(&clones[i], sibling_tag(i).text, i % 2 ? &with_ring : &with_bitmap);
		assert_filled(&clones[i], heap_pages(0, SHARED_PAGES, 1));
		assert_filled(&clones[i], own_pages(i));
	}
	for (int i = 0; i < CLONES; i++) {
		proportional += smaps_bytes(&clones[i], "Pss:");
		private += smaps_bytes(&clones[i], "Anonymous:");
	}
	assert_near_ideal("PSS", proportional);
	assert_near_ideal("page cache", mount_cached_bytes() + private);
	for (int i = 0; i < CLONES; i++)
		vmm_stop(&clones[i]);
}

/* Interrupts are on and the irqchip is KVM's, which is when KVM would fault for writing. */
static void cold_reads_make_no_page_private(void **state)
{
	struct vmm vmm;

	evict_caches();
	clone_of(&vmm, sibling_tag(0).text, *state);
	assert_filled(&vmm, heap_pages(0, SHARED_PAGES, 1));
	assert_filled(&vmm, own_pages(0));
	assert_int_equal(sum_of(&vmm, own_pages(1)), 0);
	/* Its stack; and four page tables, where the CPU's walk of those counts as a write. */
	assert_in_range(smaps_bytes(&vmm, "Anonymous:"), PAGE_BYTES, 5 * PAGE_BYTES);
	vmm_stop(&vmm);
}

static int run_group(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(sixteen_siblings_share_their_base),
		TEST_WITH_RING_AND_BITMAP(cold_reads_make_no_page_private),
	};

	return cmocka_run_group_tests(tests, make_siblings, NULL);
}

int main(void)
{
	return rig_main(run_group);
}
