/*
 * What other kernels and processors do. The linker passes every ioctl through here, and each test
 * changes the real KVM's behaviour in one such way.
 */
#include <asm/kvm_para.h>
#include <fcntl.h>
#include <linux/kvm.h>
#include <stdarg.h>
#include <string.h>
#include <sys/ioctl.h>

#include "examples/vmm/boot.h"
#include "support/cleanup.h"
#include "tests/kvm/rig.h"
#include "vmm-glue/compose/kernel.h"
#include "vmm-glue/kvm/vm.h"

#define CAP_PRE_FAULT_MEMORY 236
#define REGISTER_SSP 0x2030000300000000
#define CPUID_TSC_DEADLINE (1U << 24)
#define MSR_TSC_DEADLINE 0x6e0
#define APIC_TIMER 0x320
#define APIC_TIMER_DEADLINE_MODE (2 << 17)
#define APIC_REQUESTS 0x200
#define IDLE_VECTOR 0xe0

static struct kernel {
	bool no_irqchip, two_level_paging, narrow, pv_unhalt, has_ssp;
	bool log_held_back; /* in the processor, by an exit that is then a HLT's */
	bool halted, init_latched, event_injected;
	bool timer_due; /* it expires as soon as a part of it has been read */
	uint64_t ssp;
	unsigned slots_removed;
	struct kvm_run *run;
} kernel;

int real_ioctl(int fd, unsigned long request, ...) __asm__("__real_ioctl");
int other_ioctl(int fd, unsigned long request, ...) __asm__("__wrap_ioctl");

static int failure(int code)
{
	errno = code;
	return -1;
}

static int run_vcpu(int fd)
{
	int ret;

	if (kernel.halted && kernel.event_injected && !kernel.run->immediate_exit)
		kernel.halted = false;
	if (kernel.halted && !kernel.run->immediate_exit) {
		kernel.run->exit_reason = KVM_EXIT_INTR;
		return failure(EINTR);
	}
	ret = real_ioctl(fd, KVM_RUN, 0);
	if (ret == 0 && kernel.log_held_back && kernel.run)
		kernel.run->exit_reason = KVM_EXIT_HLT;
	return ret;
}

static int set_slot(int fd, struct kvm_userspace_memory_region slot)
{
	if (kernel.narrow && slot.guest_phys_addr >> 39)
		return failure(EINVAL);
	kernel.slots_removed += slot.memory_size == 0;
	if (kernel.log_held_back)
		slot.flags &= ~KVM_MEM_LOG_DIRTY_PAGES;
	return real_ioctl(fd, KVM_SET_USER_MEMORY_REGION, &slot);
}

static void offer_features(struct kvm_cpuid2 *cpuid)
{
	for (uint32_t i = 0; i < cpuid->nent; i++) {
		if (cpuid->entries[i].function == 1 && !kernel.no_irqchip)
			cpuid->entries[i].ecx |= CPUID_TSC_DEADLINE;
		if (cpuid->entries[i].function == KVM_CPUID_FEATURES && kernel.pv_unhalt)
			cpuid->entries[i].eax |= 1U << KVM_FEATURE_PV_UNHALT;
	}
}

static int move_ssp(unsigned long request, const struct kvm_one_reg *reg)
{
	if (!kernel.has_ssp || reg->id != REGISTER_SSP)
		return failure(EINVAL);
	if (request == KVM_GET_ONE_REG)
		*(uint64_t *)pointer_to(reg->addr) = kernel.ssp;
	else
		kernel.ssp = *(uint64_t *)pointer_to(reg->addr);
	return 0;
}

static uint32_t *apic_word(struct kvm_lapic_state *lapic, unsigned offset)
{
	return (uint32_t *)(lapic->regs + offset);
}

static uint32_t *idle_request(struct kvm_lapic_state *lapic)
{
	return apic_word(lapic, APIC_REQUESTS + IDLE_VECTOR / 32 * 16);
}

static bool reads_timer(unsigned long request, const struct kvm_msrs *msrs, int count)
{
	for (int i = 0; request == KVM_GET_MSRS && i < count; i++)
		if (msrs->entries[i].index == MSR_TSC_DEADLINE)
			return true;
	return request == KVM_GET_LAPIC;
}

static void expire_timer(int fd)
{
	struct kvm_lapic_state lapic;

	kernel.timer_due = false;
	msr(fd, KVM_SET_MSRS, MSR_TSC_DEADLINE, 0);
	assert_int_equal(real_ioctl(fd, KVM_GET_LAPIC, &lapic), 0);
	*idle_request(&lapic) |= 1;
	assert_int_equal(real_ioctl(fd, KVM_SET_LAPIC, &lapic), 0);
}

int other_ioctl(int fd, unsigned long request, ...)
{
	va_list rest;
	void *argument;
	int ret;

	va_start(rest, request);
	argument = va_arg(rest, void *);
	va_end(rest);

	switch (request) {
	case KVM_RUN:
		return run_vcpu(fd);
	case KVM_SET_USER_MEMORY_REGION:
		return set_slot(fd, *(struct kvm_userspace_memory_region *)argument);
	case KVM_GET_ONE_REG:
	case KVM_SET_ONE_REG:
		return move_ssp(request, argument);
	case KVM_CHECK_EXTENSION:
		if ((uint32_t)(uintptr_t)argument == CAP_PRE_FAULT_MEMORY)
			return kernel.two_level_paging;
		break;
	case KVM_GET_DIRTY_LOG:
		if (kernel.log_held_back)
			return 0;
		break;
	case KVM_SET_CPUID2:
		offer_features(argument);
		break;
	case KVM_SET_VCPU_EVENTS:
		kernel.init_latched = ((struct kvm_vcpu_events *)argument)->smi.latched_init;
		kernel.event_injected = ((struct kvm_vcpu_events *)argument)->exception.injected;
		break;
	case KVM_GET_MP_STATE:
		kernel.halted &= !kernel.init_latched || kernel.no_irqchip;
		break;
	default:
		break;
	}
	ret = real_ioctl(fd, request, argument);
	if (kernel.timer_due && reads_timer(request, argument, ret))
		expire_timer(fd);
	return ret;
}

static int fresh_kernel(void **state)
{
	kernel = (struct kernel){ 0 };
	return 0;
}

static void fill_and_halt(struct vmm *vmm, struct guest_request fill)
{
	kernel.run = layerfs_vcpu_kvm_run(vmm->cpus[0].vcpu);
	must(vmm_submit(vmm, 0, fill, &error));
	must(layerfs_vcpu_run(vmm->cpus[0].vcpu, &error));
	assert_int_equal(TAKE_PTR(kernel.run)->exit_reason, KVM_EXIT_HLT);
}

static void writes_that_a_halt_keeps_from_the_log_are_reset_and_captured(void **state)
{
	struct vmm vmm;

	kernel = (struct kernel){ .log_held_back = true };
	clone_of(&vmm, "base", *state);
	fill_and_halt(&vmm, heap_pages(0, 8, 2));
	must(layerfs_vm_reset(vmm.vm, &error));
	assert_filled(&vmm, heap_pages(0, 8, 1));
	fill_and_halt(&vmm, heap_pages(4, 8, 3));
	must(layerfs_vm_discard(vmm.vm, GUEST_HEAP, GUEST_PAGE, &error));
	fill_and_halt(&vmm, heap_pages(0, 1, 1));
	capture_as(&vmm, "halted");
	vmm_stop(&vmm);

	kernel.log_held_back = false;
	clone_of(&vmm, "halted", *state);
	assert_filled(&vmm, heap_pages(0, 4, 1));
	assert_filled(&vmm, heap_pages(4, 8, 3));
	vmm_stop(&vmm);
}

static void assert_reset_forgets_page_tables(void)
{
	const uint64_t entry = BOOT_DIRECTORIES + GUEST_PAGE, large_page = 0xe7;
	struct vmm vmm;

	clone_of(&vmm, "base", NULL);
	poke(&vmm, 4 * MIB, 111);
	poke(&vmm, 6 * MIB, 222);
	poke(&vmm, entry, 4 * MIB | large_page);
	capture_as(&vmm, "window");
	poke(&vmm, entry, 6 * MIB | large_page);
	assert_int_equal(peek(&vmm, GIB), 222);
	/* The second time shows that the guest's writes are still logged. */
	for (int round = 0; round < 2; round++) {
		poke(&vmm, 4 * MIB, 333);
		must(layerfs_vm_reset(vmm.vm, &error));
		assert_int_equal(peek(&vmm, GIB), 111);
	}
	vmm_stop(&vmm);
}

/* On a host without EPT or NPT, the guest's own shadow tables stand in for a nested guest's. */
static void reset_drops_shadow_tables_under_two_level_paging_too(void **state)
{
	struct vmm vmm;
	bool has_shadows;

	clone_of(&vmm, "base", NULL);
	has_shadows = vmm.vm->shadow_paging;
	vmm_stop(&vmm);
	kernel.two_level_paging = true;
	assert_reset_forgets_page_tables();

	/* But only if there are new ones. */
	clone_of(&vmm, "base", NULL);
	poke(&vmm, GUEST_HEAP, 1);
	kernel.slots_removed = 0;
	for (int round = 0; round < 2; round++)
		must(layerfs_vm_reset(vmm.vm, &error));
	assert_int_equal(kernel.slots_removed, has_shadows);
	vmm_stop(&vmm);
}

static void reset_works_with_39_address_bits(void **state)
{
	kernel.narrow = true;
	assert_reset_forgets_page_tables();
}

static bool halts_in_guest(const struct vmm *vmm)
{
	struct layerfs_vm_info info;

	layerfs_vm_describe(vmm->vm, &info);
	return info.flags & LAYERFS_VM_HALTS_IN_GUEST;
}

/* Without a local APIC, the guest's setting up of its timer exits as MMIO. */
static void boot_without_irqchip(struct vmm *vmm, const struct layerfs_vm_options *options)
{
	*vmm = (struct vmm){ .kvm_fd = open("/dev/kvm", O_RDWR | O_CLOEXEC), .cpu_count = 1 };
	vmm->vm_fd = ioctl(vmm->kvm_fd, KVM_CREATE_VM, 0);
	must(layerfs_memory_create(rig_mount, RAM_BYTES, NULL, &vmm->memory, &error));
	must(layerfs_vm_attach(vmm->kvm_fd, vmm->vm_fd, vmm->memory, options, &vmm->vm, &error));
	vmm->cpus[0].fd = ioctl(vmm->vm_fd, KVM_CREATE_VCPU, 0);
	must(layerfs_vm_add_vcpu(vmm->vm, vmm->cpus[0].fd, &vmm->cpus[0].vcpu, &error));
	must(layerfs_vcpu_set_cpuid(vmm->cpus[0].vcpu, NULL, &error));
	assert_int_equal(boot_load(vmm->vm), 0);
	assert_int_equal(boot_start_cpu(vmm->cpus[0].fd, 0), 0);
	do
		must(layerfs_vcpu_run(vmm->cpus[0].vcpu, &error));
	while (layerfs_vcpu_kvm_run(vmm->cpus[0].vcpu)->exit_reason == KVM_EXIT_MMIO);
}

static void reset_ends_a_halt_that_the_processor_keeps(void **state)
{
	for (int variant = 0; variant < 4; variant++) {
		const struct layerfs_vm_options options = {
			.flags = variant & 1 ? LAYERFS_VM_OWN_STATE : 0,
		};
		struct layerfs_id before, after;
		struct vmm vmm;

		kernel = (struct kernel){ .no_irqchip = variant & 2 };
		if (kernel.no_irqchip)
			boot_without_irqchip(&vmm, &options);
		else
			boot(&vmm, RAM_BYTES, 1, &options);
		if (!halts_in_guest(&vmm)) {
			vmm_stop(&vmm);
			skip_optional("this host cannot turn HLT exits off");
		}
		call(&vmm, 0, heap_pages(0, 4, 2));
		must(layerfs_vm_capture(vmm.vm, NULL, NULL, &before, &error));

		kernel.run = layerfs_vcpu_kvm_run(vmm.cpus[0].vcpu);
		kernel.halted = true;
		assert_int_equal(layerfs_vcpu_run(vmm.cpus[0].vcpu, &error), -EINTR);
		must(layerfs_vm_reset(vmm.vm, &error));
		assert_false(kernel.halted);
		/* These snapshots are the memory alone, of which ending the halt wrote nothing. */
		must(layerfs_vm_capture(vmm.vm, NULL, NULL, &after, &error));
		if (options.flags)
			assert_memory_equal(&before, &after, sizeof(before));
		assert_filled(&vmm, heap_pages(0, 4, 2));
		if (!kernel.no_irqchip)
			call(&vmm, 0, (struct guest_request){ .op = GUEST_SLEEP, .value = 2 });
		vmm_stop(&vmm);
	}
}

/* KVM_RUN takes CR8 from the shared page where there is no local APIC to hold it. */
static void task_priority_is_reset_without_a_local_apic(void **state)
{
	struct kvm_run *run;
	struct vmm vmm;

	kernel.no_irqchip = true;
	boot_without_irqchip(&vmm, NULL);
	run = layerfs_vcpu_kvm_run(vmm.cpus[0].vcpu);
	run->cr8 = 5;
	capture_as(&vmm, "raised");
	run->cr8 = 9;
	must(layerfs_vm_reset(vmm.vm, &error));
	peek(&vmm, GUEST_HEAP);
	assert_int_equal(run->cr8, 5);
	vmm_stop(&vmm);
}

static void timer_that_expires_during_a_capture_is_not_lost(void **state)
{
	struct kvm_lapic_state lapic;
	struct vmm vmm;
	int fd;

	boot(&vmm, RAM_BYTES, 1, NULL);
	fd = vmm.cpus[0].fd;
	assert_int_equal(ioctl(fd, KVM_GET_LAPIC, &lapic), 0);
	*apic_word(&lapic, APIC_TIMER) = APIC_TIMER_DEADLINE_MODE | IDLE_VECTOR;
	assert_int_equal(ioctl(fd, KVM_SET_LAPIC, &lapic), 0);
	msr(fd, KVM_SET_MSRS, MSR_TSC_DEADLINE, 1ULL << 56);
	kernel.timer_due = true;
	capture_as(&vmm, "due");
	assert_false(kernel.timer_due);
	vmm_stop(&vmm);

	clone_of(&vmm, "due", NULL);
	fd = vmm.cpus[0].fd;
	assert_int_equal(ioctl(fd, KVM_GET_LAPIC, &lapic), 0);
	assert_true(*idle_request(&lapic) & 1 || msr(fd, KVM_GET_MSRS, MSR_TSC_DEADLINE, 0));
	vmm_stop(&vmm);
}

static void guest_that_uses_pv_unhalt_keeps_its_halt_exits(void **state)
{
	const struct layerfs_vm_options idle = { .flags = LAYERFS_VM_HALT_EXITS };
	struct vmm vmm;

	kernel.pv_unhalt = true;
	boot(&vmm, RAM_BYTES, 2, &idle);
	capture_as(&vmm, "kicked");
	vmm_stop(&vmm);
	kernel.pv_unhalt = false;

	clone_of(&vmm, "kicked", NULL);
	assert_false(halts_in_guest(&vmm));
	assert_int_equal(peek(&vmm, GUEST_HEAP), 0);
	vmm_stop(&vmm);

	clone_of(&vmm, "base", NULL);
	if (halts_in_guest(&vmm))
		refused(layerfs_vm_restore(vmm.vm, path_of("kicked", "memory").text, &error),
			-ENOTSUP, "PV_UNHALT");
	else
		note_skipped("the refusal", "this host cannot turn HLT exits off");
	assert_filled(&vmm, heap_pages(0, 4, 1));
	vmm_stop(&vmm);
}

static void shadow_stack_pointer_is_part_of_the_state(void **state)
{
	struct vmm vmm;

	clone_of(&vmm, "base", NULL);
	kernel = (struct kernel){ .has_ssp = true, .ssp = 0x7ff8 };
	capture_as(&vmm, "shadowed");
	switch_to(&vmm, "base");
	assert_int_equal(kernel.ssp, 0);
	switch_to(&vmm, "shadowed");
	assert_int_equal(kernel.ssp, 0x7ff8);
	vmm_stop(&vmm);

	kernel.has_ssp = false;
	refused(vmm_clone(&vmm, path_of("shadowed", "memory").text, NULL, &error), -EINVAL,
		"cannot set its shadow stack pointer");
}

#define ON_A_FRESH_KERNEL(test) cmocka_unit_test_setup(test, fresh_kernel)

static int run_group(void)
{
	const struct CMUnitTest tests[] = {
		TEST_WITH_RING_AND_BITMAP(
			writes_that_a_halt_keeps_from_the_log_are_reset_and_captured),
		ON_A_FRESH_KERNEL(reset_drops_shadow_tables_under_two_level_paging_too),
		ON_A_FRESH_KERNEL(reset_works_with_39_address_bits),
		ON_A_FRESH_KERNEL(reset_ends_a_halt_that_the_processor_keeps),
		ON_A_FRESH_KERNEL(task_priority_is_reset_without_a_local_apic),
		ON_A_FRESH_KERNEL(timer_that_expires_during_a_capture_is_not_lost),
		ON_A_FRESH_KERNEL(guest_that_uses_pv_unhalt_keeps_its_halt_exits),
		ON_A_FRESH_KERNEL(shadow_stack_pointer_is_part_of_the_state),
	};

	return cmocka_run_group_tests(tests, make_base, NULL);
}

int main(void)
{
	return rig_main(run_group);
}
