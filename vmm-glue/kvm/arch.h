/* What depends on the processor: x86_*.c, or other_arch.c where vCPU state is not supported. */
#pragma once

#include "vmm-glue/kvm/vm.h"

/* Sets up a VM that has no memslot and no vCPU yet. */
int arch_prepare(struct layerfs_vm *vm, struct layerfs_error *err);

/* Appends every record but the regions. The vCPUs are stopped, with no exit pending. */
int arch_save(const struct layerfs_vm *vm, state_writer *writer, struct layerfs_error *err);

/*
 * Checks that this host and this VM can run @state, and gives the vCPUs its CPUID and TSC rate. A
 * VM that has run is unchanged after a failure.
 */
int arch_accept(const struct layerfs_vm *vm, const struct vm_state *state,
		struct layerfs_error *err);

/* Loads an accepted state. Guest memory is in place already. */
int arch_load(const struct layerfs_vm *vm, const struct vm_state *state, struct layerfs_error *err);

/* The host has rewritten guest memory, page tables perhaps: drop what was derived from them. */
int arch_forget_translations(struct layerfs_vm *vm, struct layerfs_error *err);

#define ARCH_MAX_SUSPECTS 32
/* Guest-physical addresses that a stopped vCPU was likely about to use. Returns how many. */
size_t arch_suspects(const struct layerfs_vcpu *vcpu, uint64_t addresses[ARCH_MAX_SUSPECTS]);
