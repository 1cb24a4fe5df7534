/* Without x86-64 the VMM saves its vCPUs itself, and layerfs keeps the memory. */
#include "vmm-glue/kvm/arch.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

static int unsupported(struct layerfs_error *err)
{
	return error_set(err, -ENOTSUP,
			 "layerfs keeps vCPU state on x86-64 only; pass LAYERFS_VM_OWN_STATE");
}

int arch_prepare(struct layerfs_vm *vm, struct layerfs_error *err)
{
	return vm->flags & LAYERFS_VM_OWN_STATE ? 0 : unsupported(err);
}

int arch_save(const struct layerfs_vm *vm, state_writer *writer, struct layerfs_error *err)
{
	return unsupported(err);
}

int arch_accept(const struct layerfs_vm *vm, const struct vm_state *state,
		struct layerfs_error *err)
{
	return unsupported(err);
}

int arch_load(const struct layerfs_vm *vm, const struct vm_state *state, struct layerfs_error *err)
{
	return unsupported(err);
}

int arch_forget_translations(struct layerfs_vm *vm, struct layerfs_error *err)
{
	return 0;
}

size_t arch_suspects(const struct layerfs_vcpu *vcpu, uint64_t addresses[ARCH_MAX_SUSPECTS])
{
	return 0;
}

int layerfs_vcpu_set_cpuid(struct layerfs_vcpu *vcpu, const struct kvm_cpuid2 *cpuid,
			   struct layerfs_error *error)
{
	return error_set(error, -ENOTSUP, "this processor has no CPUID");
}
