/* What the files of this folder know of a VM. */
#pragma once

#include <linux/kvm.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/ioctl.h>

#include <layerfs/kvm.h>

#include "support/array.h"
#include "support/cleanup.h"
#include "support/error.h"
#include "vmm-glue/kvm/state_file.h"

struct layerfs_vcpu {
	struct layerfs_vm *vm;
	int fd;
	uint32_t index;
	struct kvm_run *run;
	struct kvm_dirty_gfn *ring;
	uint32_t ring_next;
	atomic_bool running;
	/* KVM finishes an instruction that exited to the VMM only in the next KVM_RUN. */
	bool exit_pending;
	/* Finishing one exit gave another, which the next layerfs_vcpu_run() returns. */
	bool exit_unseen;
	/* The processor may still hold writes of its last run that KVM has not logged. */
	atomic_bool log_incomplete;
};

struct layerfs_vm {
	int kvm_fd, fd;
	struct layerfs_memory *memory;
	uint8_t *host;
	uint64_t flags;
	size_t run_bytes;
	ARRAY(struct layerfs_vcpu *) vcpus;

	/* Region i is memslot first_slot + i. */
	struct layerfs_region *regions;
	uint32_t region_count, slots_made, first_slot;

	pthread_mutex_t lock; /* of the dirty log and of @failure */
	bool tracking;
	atomic_bool rings_abandoned;
	uint32_t ring_entries; /* 0 if the bitmap is in use */
	uint64_t ring_unreset; /* entries that were taken, but whose pages KVM does not watch yet */
	uint64_t *bitmap;

	bool halts_in_guest;
	bool shadow_paging;
	bool slot_zaps_all;		/* removing any memslot drops all of KVM's page tables */
	uint64_t shadow_tables_dropped; /* how many KVM had made when we last dropped them */

	/* The last state file that was read, and whose it is. */
	struct vm_state *state;
	struct layerfs_id state_id;
	bool state_accepted;

	/* While set, the guest's state cannot be trusted, and @failure says why. */
	atomic_bool failed;
	struct layerfs_error failure;

	uint64_t generation_address;
	uint8_t generation[LAYERFS_GENERATION_BYTES];
};

/* Keeps the VM from running and from being captured until it is reset. Returns @cause's code. */
int vm_fail(struct layerfs_vm *vm, const struct layerfs_error *cause, struct layerfs_error *err);
/* Returns the failure, if there is one. */
int vm_check_usable(struct layerfs_vm *vm, struct layerfs_error *err);

/* Whether it may have halted inside the guest: then no instruction of its own caused its exit. */
static inline bool vcpu_may_be_halted(const struct layerfs_vcpu *vcpu)
{
	switch (vcpu->run->exit_reason) {
	case KVM_EXIT_UNKNOWN: /* it has not run */
	case KVM_EXIT_IO:
	case KVM_EXIT_MMIO:
	case KVM_EXIT_SHUTDOWN:
	case KVM_EXIT_FAIL_ENTRY:
	case KVM_EXIT_INTERNAL_ERROR:
		return false;
	default:
		return vcpu->vm->halts_in_guest;
	}
}

static inline int vm_capability(const struct layerfs_vm *vm, unsigned long capability)
{
	int value = ioctl(vm->fd, KVM_CHECK_EXTENSION, capability);

	return MAX(value, 0);
}

/* -1 and errno on failure. */
static inline int vm_enable(const struct layerfs_vm *vm, uint32_t capability, uint64_t value)
{
	struct kvm_enable_cap request = { .cap = capability, .args = { value } };

	return ioctl(vm->fd, KVM_ENABLE_CAP, &request);
}
