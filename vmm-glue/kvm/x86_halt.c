/*
 * Intel's processors keep a halt in the VMCS, and before Linux 6.1.193 and 6.12.118 no call that
 * sets a vCPU's state clears it. Only an event does: an INIT, or one that KVM injects.
 */
#include "vmm-glue/kvm/x86_halt.h"

#include <asm/kvm_para.h>

#include "vmm-glue/kvm/x86_cpuid.h"

#define CR4_FRED (1ULL << 32)
#define INVALID_OPCODE 6
/* Runs in a row that signals may cut short. */
#define RUN_ATTEMPTS 1000

/* Its vCPUs wait for a spinlock with interrupts off, until KVM is asked to wake them. */
bool halt_exits_needed(const struct vm_state *state)
{
	const struct kvm_cpuid2 *cpuid = state_get(state, STATE_CPUID, 0).data;

	for (uint32_t i = 0; i < cpuid->nent; i++)
		if (cpuid_is_kvm_features(cpuid, &cpuid->entries[i]) &&
		    cpuid->entries[i].eax & 1U << KVM_FEATURE_PV_UNHALT)
			return true;
	return false;
}

/* Reading the run state takes the INIT in, without entering the guest. */
static bool send_init(const struct layerfs_vcpu *vcpu)
{
	const struct kvm_vcpu_events init = { .flags = KVM_VCPUEVENT_VALID_SMM,
					      .smi.latched_init = 1 };
	struct kvm_mp_state state;

	return ioctl(vcpu->fd, KVM_SET_VCPU_EVENTS, &init) == 0 &&
	       ioctl(vcpu->fd, KVM_GET_MP_STATE, &state) == 0;
}

/* With an empty IDT, the vCPU shuts down before it runs an instruction or pushes a byte. */
static bool inject_triple_fault(const struct layerfs_vcpu *vcpu)
{
	const struct kvm_vcpu_events fault = {
		.flags = KVM_VCPUEVENT_VALID_SMM | KVM_VCPUEVENT_VALID_SHADOW |
			 KVM_VCPUEVENT_VALID_NMI_PENDING,
		.exception = { .injected = 1, .nr = INVALID_OPCODE },
	};
	uint8_t asked = vcpu->run->immediate_exit;
	struct kvm_sregs sregs;
	int attempts = 0, ret;

	if (ioctl(vcpu->fd, KVM_GET_SREGS, &sregs) < 0)
		return false;
	sregs.idt.limit = 0;
	sregs.cr4 &= ~CR4_FRED;
	if (ioctl(vcpu->fd, KVM_SET_SREGS, &sregs) < 0 ||
	    ioctl(vcpu->fd, KVM_SET_VCPU_EVENTS, &fault) < 0)
		return false;
	do {
		vcpu->run->immediate_exit = 0;
		ret = ioctl(vcpu->fd, KVM_RUN, 0);
	} while (ret < 0 && errno == EINTR && ++attempts < RUN_ATTEMPTS);
	vcpu->run->immediate_exit = asked;
	return ret == 0;
}

int halt_end(const struct layerfs_vcpu *vcpu, bool has_lapic, struct layerfs_error *err)
{
	if (!vcpu_may_be_halted(vcpu))
		return 0;
	/* An INIT is the cheaper, but needs an in-kernel local APIC to receive it. */
	if (!(has_lapic ? send_init(vcpu) : inject_triple_fault(vcpu)))
		return error_errno(err, "vCPU %u: cannot end its halt", vcpu->index);
	return 0;
}
