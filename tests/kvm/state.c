/* The state that the example guest does not use survives too: the test sets it through KVM. */
#include <linux/kvm.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>
#include <x86intrin.h>

#include "support/io.h"
#include "tests/kvm/rig.h"

#define MSR_TSC 0x10
#define MSR_MTRR_BASE 0x200
#define MSR_KERNEL_GS_BASE 0xc0000102
#define APIC_ERROR_VECTOR 0x370

#define kvm(fd, request, argument) assert_true(ioctl(fd, request, argument) >= 0)

struct everything {
	struct kvm_debugregs debug;
	struct kvm_vcpu_events events;
	struct kvm_lapic_state lapic;
	struct kvm_mp_state mp;
	struct kvm_sregs sregs;
	struct kvm_irqchip chips[3];
	struct kvm_pit_state2 pit;
};

static void get_everything(const struct vmm *vmm, struct everything *all)
{
	int fd = vmm->cpus[1].fd;

	kvm(fd, KVM_GET_DEBUGREGS, &all->debug);
	kvm(fd, KVM_GET_VCPU_EVENTS, &all->events);
	kvm(fd, KVM_GET_LAPIC, &all->lapic);
	kvm(fd, KVM_GET_MP_STATE, &all->mp);
	kvm(fd, KVM_GET_SREGS, &all->sregs);
	for (uint32_t i = 0; i < ARRAY_SIZE(all->chips); i++) {
		all->chips[i].chip_id = i;
		kvm(vmm->vm_fd, KVM_GET_IRQCHIP, &all->chips[i]);
	}
	kvm(vmm->vm_fd, KVM_GET_PIT2, &all->pit);
}

/* Puts @mark into a field of each part of the state. */
static void stamp(const struct vmm *vmm, uint8_t mark)
{
	int fd = vmm->cpus[1].fd;
	struct everything all = { 0 };

	get_everything(vmm, &all);
	all.debug.db[2] = all.sregs.cr2 = all.pit.channels[2].count = mark;
	all.events.nmi.masked = mark & 1;
	all.lapic.regs[APIC_ERROR_VECTOR] = (char)mark;
	all.mp.mp_state = mark & 1 ? KVM_MP_STATE_HALTED : KVM_MP_STATE_RUNNABLE;
	all.chips[0].chip.pic.imr = all.chips[1].chip.pic.imr = mark;
	all.chips[2].chip.ioapic.redirtbl[5].fields.vector = mark;

	kvm(fd, KVM_SET_DEBUGREGS, &all.debug);
	kvm(fd, KVM_SET_VCPU_EVENTS, &all.events);
	kvm(fd, KVM_SET_LAPIC, &all.lapic);
	kvm(fd, KVM_SET_MP_STATE, &all.mp);
	kvm(fd, KVM_SET_SREGS, &all.sregs);
	for (size_t i = 0; i < ARRAY_SIZE(all.chips); i++)
		kvm(vmm->vm_fd, KVM_SET_IRQCHIP, &all.chips[i]);
	kvm(vmm->vm_fd, KVM_SET_PIT2, &all.pit);
	msr(fd, KVM_SET_MSRS, MSR_KERNEL_GS_BASE, mark);
	msr(fd, KVM_SET_MSRS, MSR_MTRR_BASE, mark * PAGE_BYTES);
}

static void assert_stamped(const struct vmm *vmm, uint8_t mark)
{
	struct everything all = { 0 };

	get_everything(vmm, &all);
	assert_int_equal(all.debug.db[2], mark);
	assert_int_equal(all.sregs.cr2, mark);
	assert_int_equal(all.pit.channels[2].count, mark);
	assert_int_equal(all.events.nmi.masked, mark & 1);
	assert_int_equal(all.lapic.regs[APIC_ERROR_VECTOR], mark);
	assert_int_equal(all.mp.mp_state == KVM_MP_STATE_HALTED, mark & 1);
	assert_int_equal(all.chips[0].chip.pic.imr, mark);
	assert_int_equal(all.chips[1].chip.pic.imr, mark);
	assert_int_equal(all.chips[2].chip.ioapic.redirtbl[5].fields.vector, mark);
	assert_int_equal(msr(vmm->cpus[1].fd, KVM_GET_MSRS, MSR_KERNEL_GS_BASE, 0), mark);
	assert_int_equal(msr(vmm->cpus[1].fd, KVM_GET_MSRS, MSR_MTRR_BASE, 0), mark * PAGE_BYTES);
}

static void every_part_of_the_state_is_cloned_and_reset(void **state)
{
	struct vmm vmm;

	clone_of(&vmm, "base", NULL);
	stamp(&vmm, 0x35);
	capture_as(&vmm, "stamped");
	stamp(&vmm, 0x42);
	assert_stamped(&vmm, 0x42);
	must(layerfs_vm_reset(vmm.vm, &error));
	assert_stamped(&vmm, 0x35);
	vmm_stop(&vmm);

	clone_of(&vmm, "stamped", NULL);
	assert_stamped(&vmm, 0x35);
	vmm_stop(&vmm);
}

/* The guest's two clocks, and the host's beside them. */
struct clocks {
	uint64_t tsc, ns, host_tsc, host_ns;
};

static struct clocks read_clocks(const struct vmm *vmm)
{
	struct clocks now = { .host_tsc = __rdtsc(), .host_ns = now_ns() };
	struct kvm_clock_data clock;

	kvm(vmm->vm_fd, KVM_GET_CLOCK, &clock);
	now.ns = clock.clock;
	now.tsc = msr(vmm->cpus[1].fd, KVM_GET_MSRS, MSR_TSC, 0);
	return now;
}

static void capture_between(struct vmm *vmm, const char *tag, struct clocks around[2])
{
	const struct guest_request sleep = { .op = GUEST_SLEEP, .value = 12 };

	call(vmm, 1, sleep);
	around[0] = read_clocks(vmm);
	/* Where the host's TSC is unstable, KVM's readings jitter until the guest runs again. */
	call(vmm, 1, sleep);
	capture_as(vmm, tag);
	around[1] = read_clocks(vmm);
}

/* The clocks may run during the capture and during the switch, but not in between. */
static void assert_switch_resumes(struct vmm *vmm, const char *tag, const struct clocks around[2])
{
	const struct clocks before = read_clocks(vmm);
	struct clocks after;

	switch_to(vmm, tag);
	after = read_clocks(vmm);
	assert_true(after.tsc >= around[0].tsc);
	/* Without hardware virtualisation a host may give guests its own TSC, whatever is set. */
	if (before.tsc - before.host_tsc > __rdtsc() - before.host_tsc)
		assert_true(after.tsc <= around[1].tsc + __rdtsc() - before.host_tsc);
	else
		note_skipped("the TSC's upper bound", "this host gives guests its own TSC");
	assert_in_range(after.ns, around[0].ns, around[1].ns + now_ns() - before.host_ns);
}

/* The two are less than a second apart, where KVM would ignore a write to the TSC. */
static void clocks_go_on_from_where_they_stopped(void **state)
{
	struct clocks early[2], late[2];
	struct vmm vmm;

	clone_of(&vmm, "base", NULL);
	capture_between(&vmm, "early", early);
	capture_between(&vmm, "late", late);
	assert_switch_resumes(&vmm, "early", early);
	assert_switch_resumes(&vmm, "late", late);
	vmm_stop(&vmm);
}

static void each_restore_is_a_new_generation(void **state)
{
	const struct layerfs_vm_options options = { .generation_address = GUEST_GENERATION };
	uint64_t ids[4][2];
	struct vmm vmm;

	clone_of(&vmm, "base", &options);
	for (size_t i = 0; i < ARRAY_SIZE(ids); i++) {
		layerfs_vm_generation(vmm.vm, (uint8_t *)ids[i]);
		assert_int_equal(peek(&vmm, GUEST_GENERATION), ids[i][0]);
		assert_int_equal(peek(&vmm, GUEST_GENERATION + 8), ids[i][1]);
		for (size_t j = 0; j < i; j++)
			assert_memory_not_equal(ids[i], ids[j], sizeof(ids[i]));
		capture_as(&vmm, "told");
		if (i == 0) {
			must(layerfs_vm_reset(vmm.vm, &error));
		} else if (i == 1) {
			switch_to(&vmm, "told");
		} else {
			vmm_stop(&vmm);
			clone_of(&vmm, "told", &options);
		}
	}
	vmm_stop(&vmm);
}

static void vmm_may_keep_the_state_itself(void **state)
{
	const struct layerfs_vm_options options = { .flags = LAYERFS_VM_OWN_STATE };
	struct vmm vmm;

	boot(&vmm, RAM_BYTES, 2, &options);
	poke(&vmm, GUEST_HEAP, 1);
	capture_as(&vmm, "bare");
	assert_int_equal(access(path_of("bare", LAYERFS_VM_STATE_FILE).text, F_OK), -1);
	poke(&vmm, GUEST_HEAP, 2);
	stamp(&vmm, 0x42);
	must(layerfs_vm_reset(vmm.vm, &error));
	assert_stamped(&vmm, 0x42);
	assert_int_equal(peek(&vmm, GUEST_HEAP), 1);
	vmm_stop(&vmm);
}

/* A read across two pages of a device exits twice, and KVM holds the first half meanwhile. */
static void capture_finishes_the_instruction_behind_an_exit(void **state)
{
	const struct guest_request split = { .op = GUEST_PEEK, .address = GIB - 4 };
	struct kvm_run *run;
	uint64_t answer;
	struct vmm vmm;

	clone_of(&vmm, "base", NULL);
	run = layerfs_vcpu_kvm_run(vmm.cpus[0].vcpu);
	must(vmm_submit(&vmm, 0, split, &error));
	must(layerfs_vcpu_run(vmm.cpus[0].vcpu, &error));
	assert_int_equal(run->mmio.phys_addr, GIB - 4);
	memcpy(run->mmio.data, "half", 4);
	for (int attempt = 0; attempt < 2; attempt++)
		refused(layerfs_vm_park(vmm.vm, "mid", &error), -EAGAIN,
			"vCPU 0 has a further exit");

	must(layerfs_vcpu_run(vmm.cpus[0].vcpu, &error));
	assert_int_equal(run->mmio.phys_addr, GIB);
	memcpy(run->mmio.data, "done", 4);
	capture_as(&vmm, "mid");

	for (int round = 0; round < 2; round++) {
		must(vmm_wait(&vmm, 0, &answer, &error));
		assert_memory_equal(&answer, "halfdone", 8);
		/* A reset drops an exit that was left half done. */
		must(vmm_submit(&vmm, 0, split, &error));
		must(layerfs_vcpu_run(vmm.cpus[0].vcpu, &error));
		must(layerfs_vm_reset(vmm.vm, &error));
	}
	vmm_stop(&vmm);
}

static void reset_that_must_wait_for_a_commit_drops_no_exit(void **state)
{
	const struct guest_request split = { .op = GUEST_PEEK, .address = GIB - 4 };
	struct layerfs_capture *capture;
	struct kvm_run *run;
	struct vmm vmm;

	clone_of(&vmm, "base", NULL);
	run = layerfs_vcpu_kvm_run(vmm.cpus[0].vcpu);
	must(layerfs_vm_capture_begin(vmm.vm, &capture, &error));
	must(vmm_submit(&vmm, 0, split, &error));
	must(layerfs_vcpu_run(vmm.cpus[0].vcpu, &error));
	refused(layerfs_vm_reset(vmm.vm, &error), -EBUSY, "commit or abort");
	refused(layerfs_vm_restore(vmm.vm, path_of("base", "memory").text, &error), -EBUSY,
		"commit or abort");

	must(layerfs_vcpu_run(vmm.cpus[0].vcpu, &error));
	assert_int_equal(run->exit_reason, KVM_EXIT_MMIO);
	assert_int_equal(run->mmio.phys_addr, GIB);
	refused(layerfs_vm_load(vmm.vm, &error), -EBUSY, "commit or abort");
	layerfs_capture_abort(capture);
	vmm_stop(&vmm);
}

static int run_group(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(every_part_of_the_state_is_cloned_and_reset),
		cmocka_unit_test(clocks_go_on_from_where_they_stopped),
		cmocka_unit_test(each_restore_is_a_new_generation),
		cmocka_unit_test(capture_finishes_the_instruction_behind_an_exit),
		cmocka_unit_test(reset_that_must_wait_for_a_commit_drops_no_exit),
		cmocka_unit_test(vmm_may_keep_the_state_itself),
	};

	return cmocka_run_group_tests(tests, make_base, NULL);
}

int main(void)
{
	return rig_main(run_group);
}
