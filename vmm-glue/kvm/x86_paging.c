/* How KVM faults guest pages in, and what it remembers of the guest's page tables. */
#include <fcntl.h>

#include "support/io.h"
#include "vmm-glue/kvm/arch.h"
#include "vmm-glue/kvm/regions.h"
#include "vmm-glue/kvm/stats.h"
#include "vmm-glue/kvm/x86_halt.h"

/* Newer than the oldest headers that this builds with. */
#define CAP_PRE_FAULT_MEMORY 236
#define QUIRK_SLOT_ZAP_ALL (1 << 7)

#define CR0_WRITE_PROTECT (1ULL << 16)
#define CR4_FIVE_LEVELS (1ULL << 12)
#define CR4_CONTROL_FLOW (1ULL << 23)
#define EFER_LONG_MODE_ACTIVE (1ULL << 10)
#define ENTRY_PRESENT 0x1
#define ENTRY_LARGE 0x80
#define ENTRY_ADDRESS 0x000ffffffffff000

/* A guest-physical page that hardly any VMM has a use for. */
#define SCRATCH_ADDRESS ((1ULL << 46) - PAGE_BYTES)

static bool parameter_is_on(const char *path)
{
	CLEANUP(closep) int fd = open(path, O_RDONLY | O_CLOEXEC);
	char value = 0;

	return fd >= 0 && read_full(fd, &value, 1) == 1 && (value == 'Y' || value == '1');
}

/* Where that cannot be told, in a jail on an older kernel, "no" is slower but always right. */
static bool has_two_level_paging(const struct layerfs_vm *vm)
{
	return vm_capability(vm, CAP_PRE_FAULT_MEMORY) ||
	       parameter_is_on("/sys/module/kvm_intel/parameters/ept") ||
	       parameter_is_on("/sys/module/kvm_amd/parameters/npt");
}

int arch_prepare(struct layerfs_vm *vm, struct layerfs_error *err)
{
	if (!(vm->flags & LAYERFS_VM_OWN_STATE) && !vm_capability(vm, KVM_CAP_VCPU_ATTRIBUTES))
		return error_set(err, -ENOTSUP, "keeping vCPU state needs Linux 5.16 or later");

	/*
	 * KVM waits for a cold page in a worker if it can halt the vCPU meanwhile. That worker
	 * faults the page in for writing, which makes it private, and drops any error, so the vCPU
	 * tries again for ever. Without HLT exits the vCPU does its own waiting.
	 */
	if (!(vm->flags & LAYERFS_VM_HALT_EXITS) && !(vm->state && halt_exits_needed(vm->state)) &&
	    vm_capability(vm, KVM_CAP_X86_DISABLE_EXITS) & KVM_X86_DISABLE_EXITS_HLT) {
		if (vm_enable(vm, KVM_CAP_X86_DISABLE_EXITS, KVM_X86_DISABLE_EXITS_HLT) < 0)
			return error_errno(
				err, "cannot disable HLT exits (attach before creating a vCPU)");
		vm->halts_in_guest = true;
	}

	/* The quirk makes removing any memslot flush all: a waste, unless a reset needs it. */
	vm->shadow_paging =
		!(vm->flags & LAYERFS_VM_FIXED_PAGE_TABLES) && !has_two_level_paging(vm);
	vm->slot_zaps_all = vm->shadow_paging ||
			    !(vm_capability(vm, KVM_CAP_DISABLE_QUIRKS2) & QUIRK_SLOT_ZAP_ALL);
	if (!vm->slot_zaps_all && vm_enable(vm, KVM_CAP_DISABLE_QUIRKS2, QUIRK_SLOT_ZAP_ALL) < 0)
		return error_errno(err, "cannot disable KVM's SLOT_ZAP_ALL quirk");
	return 0;
}

/* KVM keeps its shadows in step with the guest's writes alone. Removing a memslot drops them. */
static int drop_shadow_tables(const struct layerfs_vm *vm, struct layerfs_error *err)
{
	struct kvm_userspace_memory_region scratch = {
		.slot = vm->first_slot + vm->region_count,
		.guest_phys_addr = SCRATCH_ADDRESS,
		.memory_size = PAGE_BYTES,
		.userspace_addr = (uintptr_t)vm->host,
	};

	/* That is cheaper than the guest's own, but a narrow processor cannot address it. */
	if (!vm->slot_zaps_all || ioctl(vm->fd, KVM_SET_USER_MEMORY_REGION, &scratch) < 0)
		return regions_renew_slots(vm, err);
	scratch.memory_size = 0;
	if (ioctl(vm->fd, KVM_SET_USER_MEMORY_REGION, &scratch) < 0)
		return error_errno(err, "cannot flush KVM's shadow page tables through memslot %u",
				   scratch.slot);
	return 0;
}

/*
 * With EPT or NPT, KVM still shadows the tables that a guest makes for guests of its own, and keeps
 * them after that guest has turned virtualisation off. Only its count of them tells.
 */
static int drop_new_shadow_tables(struct layerfs_vm *vm, struct layerfs_error *err)
{
	uint64_t made = 0;
	int ret;

	if (stats_read(vm->fd, "mmu_cache_miss", &made) && made == vm->shadow_tables_dropped)
		return 0;
	ret = drop_shadow_tables(vm, err);
	if (ret == 0)
		vm->shadow_tables_dropped = made;
	return ret;
}

/* KVM flushes a vCPU's TLB when its paging registers change, and has no call for just that. */
static int flush_tlb(const struct layerfs_vcpu *vcpu, struct layerfs_error *err)
{
	struct kvm_sregs2 sregs, other;

	if (ioctl(vcpu->fd, KVM_GET_SREGS2, &sregs) == 0) {
		other = sregs;
		other.cr0 ^= CR0_WRITE_PROTECT;
		other.cr4 &= ~CR4_CONTROL_FLOW; /* which needs CR0.WP */
		if (ioctl(vcpu->fd, KVM_SET_SREGS2, &other) == 0 &&
		    ioctl(vcpu->fd, KVM_SET_SREGS2, &sregs) == 0)
			return 0;
	}
	return error_errno(err, "vCPU %u: cannot flush its TLB", vcpu->index);
}

int arch_forget_translations(struct layerfs_vm *vm, struct layerfs_error *err)
{
	int ret;

	if (vm->flags & LAYERFS_VM_FIXED_PAGE_TABLES)
		return 0;
	if (vm->shadow_paging)
		return drop_shadow_tables(vm, err);
	ret = drop_new_shadow_tables(vm, err);
	for (size_t i = 0; ret == 0 && i < vm->vcpus.count; i++)
		ret = flush_tlb(vm->vcpus.items[i], err);
	return ret;
}

/* For an address that does not translate: the page table at which a 64-bit walk ends. */
static uint64_t last_table(struct layerfs_vm *vm, const struct kvm_sregs *sregs, uint64_t address)
{
	uint64_t table = sregs->cr3 & ENTRY_ADDRESS, entry;

	if (!(sregs->efer & EFER_LONG_MODE_ACTIVE))
		return table;
	for (int shift = sregs->cr4 & CR4_FIVE_LEVELS ? 48 : 39; shift > 12; shift -= 9) {
		if (layerfs_vm_read(vm, table + (address >> shift & 511) * sizeof(entry), &entry,
				    sizeof(entry), NULL) < 0 ||
		    (entry & (ENTRY_PRESENT | ENTRY_LARGE)) != ENTRY_PRESENT)
			break;
		table = entry & ENTRY_ADDRESS;
	}
	return table;
}

size_t arch_suspects(const struct layerfs_vcpu *vcpu, uint64_t addresses[ARCH_MAX_SUSPECTS])
{
	struct kvm_sregs s;
	struct kvm_regs r;

	if (ioctl(vcpu->fd, KVM_GET_REGS, &r) < 0 || ioctl(vcpu->fd, KVM_GET_SREGS, &s) < 0)
		return 0;

	const uint64_t pointers[] = {
		r.rip, r.rsp, r.rdi, r.rsi, r.rax,	r.rbx,	    r.rcx,
		r.rdx, r.rbp, r.r8,  r.r9,  r.r10,	r.r11,	    r.r12,
		r.r13, r.r14, r.r15, s.cr2, s.idt.base, s.gdt.base, s.tr.base,
	};

	for (size_t i = 0; i < ARRAY_SIZE(pointers); i++) {
		struct kvm_translation walk = { .linear_address = pointers[i] };

		if (ioctl(vcpu->fd, KVM_TRANSLATE, &walk) == 0 && walk.valid)
			addresses[i] = walk.physical_address;
		else
			addresses[i] = last_table(vcpu->vm, &s, pointers[i]);
	}
	return ARRAY_SIZE(pointers);
}
