/*
 * Snapshots of a whole KVM guest: memslots, dirty tracking and vCPU state over <layerfs/memory.h>.
 *
 * The VMM keeps its own descriptors, devices, threads and run loop:
 *
 *	layerfs_memory_map("MNT/tags/warm/memory", NULL, &memory, &error);
 *	vm_fd = ioctl(kvm_fd, KVM_CREATE_VM, 0);
 *	layerfs_vm_attach(kvm_fd, vm_fd, memory, NULL, &vm, &error);
 *	ioctl(vm_fd, KVM_CREATE_IRQCHIP, 0);
 *	layerfs_vm_add_vcpu(vm, ioctl(vm_fd, KVM_CREATE_VCPU, 0), &vcpu, &error);
 *	layerfs_vm_load(vm, &error);
 *	while (layerfs_vcpu_run(vcpu, &error) == 0)
 *		handle_exit(layerfs_vcpu_kvm_run(vcpu));
 *
 * Calls marked "Paused" need every vCPU out of layerfs_vcpu_run(), or they fail with -EBUSY, and
 * device I/O standing still. Make one at a time. The others may be made from any thread at any
 * other time. Addresses are guest-physical.
 *
 * To boot cold, get the memory from layerfs_memory_create(), call layerfs_vcpu_set_cpuid(), load a
 * kernel, and skip layerfs_vm_load(). A split irqchip's I/O APIC, like every device outside the
 * kernel, is the VMM's to save. Where KVM ignores TSC offsets, as PVM does, a guest sees the host's
 * TSC.
 *
 * Pauses are shortest if each vCPU's own thread has ended with -EINTR: older kernels take some
 * milliseconds when another thread enters a vCPU. After a last exit for HLT or debugging, a capture
 * or reset scans for private pages, which takes longer for a larger guest.
 */
#ifndef LAYERFS_KVM_H
#define LAYERFS_KVM_H

#include <layerfs/memory.h>

struct kvm_cpuid2;
struct kvm_run;
struct layerfs_vm;
struct layerfs_vcpu;

/* The file of a snapshot that holds the vCPUs, the interrupt controllers and the clocks. */
#define LAYERFS_VM_STATE_FILE "kvm-state"
#define LAYERFS_GENERATION_BYTES 16

enum layerfs_region_flags {
	LAYERFS_REGION_READ_ONLY = 1 << 0, /* the guest's writes exit as MMIO */
};

/* Where the guest sees a part of the memory. The three numbers are whole pages. */
struct layerfs_region {
	uint64_t address;
	uint64_t size;
	uint64_t offset; /* in the memory */
	uint64_t flags;	 /* enum layerfs_region_flags */
};

enum layerfs_vm_flags {
	/*
	 * The dirty bitmap, even if KVM has the ring: for a VMM that logs memslots of its own, or
	 * where KVM emulates much, as PVM does. The emulator can overrun a ring, after which no
	 * write is lost but each capture scans. The bitmap's cost grows with the guest's size.
	 */
	LAYERFS_VM_DIRTY_BITMAP = 1 << 0,
	/* The VMM saves and loads all state but the memory itself. Required where not x86-64. */
	LAYERFS_VM_OWN_STATE = 1 << 1,
	/*
	 * Let a halted vCPU sleep. By default it halts inside the guest and its thread looks busy,
	 * because only then does KVM fault pages in the way the guest asked for them. With this
	 * flag a cold page that the guest reads can become private, and a page that fails its check
	 * can keep a vCPU retrying: see layerfs_vcpu_check(). A snapshot whose guest was offered
	 * KVM_FEATURE_PV_UNHALT implies the flag. A VM without an in-kernel local APIC has neither
	 * problem.
	 */
	LAYERFS_VM_HALT_EXITS = 1 << 2,
	/*
	 * A promise that the guest's page tables are the same in every snapshot that this VM takes
	 * on, and that it never changes them. A reset then keeps the translations that KVM has
	 * made. Otherwise it flushes the TLBs, or without EPT or NPT drops all shadow page tables,
	 * which is slow.
	 */
	LAYERFS_VM_FIXED_PAGE_TABLES = 1 << 3,
};

struct layerfs_vm_options {
	uint64_t flags; /* enum layerfs_vm_flags */
	/*
	 * Copied; at most 256. With none: those of the snapshot, or else a PC's, with the first
	 * 3 GiB at address 0 and the rest at 4 GiB.
	 */
	const struct layerfs_region *regions;
	size_t region_count;
	/* Memslots from this one on are taken: one for each region, and one more. */
	uint32_t first_slot;
	/* Of each vCPU's dirty ring: a power of two from 1,024 to 65,536, or 0 for 4,096. */
	uint32_t ring_entries;
	/* Unless 0, where each new generation ID is written. */
	uint64_t generation_address;
	uint64_t reserved[8];
};

/**
 * layerfs_vm_attach() - Make @memory the RAM of a new VM, and track what the guest writes
 * @kvm_fd: /dev/kvm
 * @vm_fd: a VM without vCPUs. Attach before creating the irqchip too: it is much faster.
 * @options: may be NULL
 *
 * The descriptors and @memory stay the caller's, and must outlive @vm. The snapshot's state file
 * is checked before any memslot is made. From here on, tell of every write that is not the guest's.
 *
 * Return: 0, -EINVAL for bad regions, -EBADMSG for a damaged state file, -EPROTONOSUPPORT for one
 * of a newer format, -EBUSY if @memory serves another VM, or another negative errno.
 */
LAYERFS_API int layerfs_vm_attach(int kvm_fd, int vm_fd, struct layerfs_memory *memory,
				  const struct layerfs_vm_options *options, struct layerfs_vm **vm,
				  struct layerfs_error *error);
/* Paused. Removes the memslots, and frees @vm, which may be NULL, and its vCPUs. */
LAYERFS_API void layerfs_vm_detach(struct layerfs_vm *vm);

enum layerfs_vm_info_flags {
	LAYERFS_VM_HAS_IRQCHIP = 1 << 0, /* the snapshot needs KVM_CREATE_IRQCHIP */
	LAYERFS_VM_HAS_PIT = 1 << 1,	 /* the snapshot needs KVM_CREATE_PIT2 */
	LAYERFS_VM_USES_RING = 1 << 2,
	LAYERFS_VM_HALTS_IN_GUEST = 1 << 3, /* see LAYERFS_VM_HALT_EXITS */
};

struct layerfs_vm_info {
	uint64_t flags;			      /* enum layerfs_vm_info_flags */
	const struct layerfs_region *regions; /* valid until detach */
	uint32_t region_count;
	uint32_t vcpu_count; /* of the snapshot; 0 if it has no state file */
	uint64_t reserved[8];
};

/* What to create between layerfs_vm_attach() and layerfs_vm_load(), and what KVM has granted. */
LAYERFS_API void layerfs_vm_describe(const struct layerfs_vm *vm, struct layerfs_vm_info *info);

/**
 * layerfs_vm_add_vcpu() - Make a vCPU known
 * @vcpu_fd: stays the caller's
 * @vcpu: freed with @vm
 *
 * Paused. Add every vCPU, in the same order and with the same IDs as in the VM that was captured.
 */
LAYERFS_API int layerfs_vm_add_vcpu(struct layerfs_vm *vm, int vcpu_fd, struct layerfs_vcpu **vcpu,
				    struct layerfs_error *error);

/**
 * layerfs_vcpu_set_cpuid() - KVM_SET_CPUID2 for a guest that boots cold
 * @cpuid: NULL for all that the host offers
 *
 * Hides KVM's asynchronous page faults, with which a guest's reads would make pages private.
 */
LAYERFS_API int layerfs_vcpu_set_cpuid(struct layerfs_vcpu *vcpu, const struct kvm_cpuid2 *cpuid,
				       struct layerfs_error *error);

/* The vCPU's shared page, with the reason of its last exit. */
LAYERFS_API struct kvm_run *layerfs_vcpu_kvm_run(const struct layerfs_vcpu *vcpu);

/**
 * layerfs_vcpu_run() - Use in place of ioctl(KVM_RUN)
 *
 * Empties the dirty ring when it fills. To pause a vCPU, set immediate_exit and signal its thread,
 * as with KVM_RUN.
 *
 * Return: 0 with an exit for the VMM to handle; -EINTR if interrupted; -EBADMSG, with a message
 * that names the page, if the guest needs one that fails its check; or another negative errno.
 * The guest has then seen no byte of that page, and no other VM is affected. The call may be
 * repeated once the store is repaired; if the guest cannot go on, it fails until the next reset.
 */
LAYERFS_API int layerfs_vcpu_run(struct layerfs_vcpu *vcpu, struct layerfs_error *error);

/*
 * For a VM whose vCPUs halt in the host, where KVM may retry a bad page and never report it: call
 * this after interrupting a vCPU that makes no progress. -EBADMSG names a page that it points at.
 */
LAYERFS_API int layerfs_vcpu_check(struct layerfs_vcpu *vcpu, struct layerfs_error *error);

/* The host's pointer to @len bytes, or NULL unless one region holds them all. */
LAYERFS_API void *layerfs_vm_address(const struct layerfs_vm *vm, uint64_t address, size_t len);
/* Tells of a write by the host (a device, vhost), which KVM does not see. Takes no lock. */
LAYERFS_API void layerfs_vm_mark(struct layerfs_vm *vm, uint64_t address, size_t len);

/*
 * Copy out of and into the guest. Unlike with a pointer, a bad page is -EBADMSG and not SIGBUS,
 * and the write is marked. -EFAULT, with nothing copied, if a byte lies in no region.
 */
LAYERFS_API int layerfs_vm_read(struct layerfs_vm *vm, uint64_t address, void *buf, size_t len,
				struct layerfs_error *error);
LAYERFS_API int layerfs_vm_write(struct layerfs_vm *vm, uint64_t address, const void *buf,
				 size_t len, struct layerfs_error *error);
/* Gives back a balloon's whole pages. They read as zeros, also in the next snapshot. */
LAYERFS_API int layerfs_vm_discard(struct layerfs_vm *vm, uint64_t address, size_t len,
				   struct layerfs_error *error);

/**
 * layerfs_vm_load() - Give the vCPUs and the in-kernel devices the current snapshot's state
 *
 * Paused. Starts a new generation. The guest's clocks go on from where they stopped.
 *
 * Return: 0, -ENOTSUP with the missing features if this host or VM cannot run the guest, -EINVAL
 * if the VM's vCPUs, devices or regions are not the snapshot's, -ENOENT if the snapshot has no
 * state file, or another negative errno.
 */
LAYERFS_API int layerfs_vm_load(struct layerfs_vm *vm, struct layerfs_error *error);

/*
 * Paused. Take the memory and the state back to the current snapshot, or over to the one whose
 * memory is at @path, in place and at the cost of the pages that differ. A snapshot that is
 * refused, as by layerfs_vm_load(), leaves the VM as it was. After a failure halfway, the VM
 * neither runs nor is captured until one of these succeeds. -EBUSY until a capture that was begun
 * has been committed or aborted.
 */
LAYERFS_API int layerfs_vm_reset(struct layerfs_vm *vm, struct layerfs_error *error);
LAYERFS_API int layerfs_vm_restore(struct layerfs_vm *vm, const char *path,
				   struct layerfs_error *error);

/*
 * Random bytes that change with each load, reset and restore. Clones share everything else, their
 * random generators too: pass this on, as an ACPI VM generation ID does, so that they reseed.
 */
LAYERFS_API void layerfs_vm_generation(const struct layerfs_vm *vm,
				       uint8_t id[LAYERFS_GENERATION_BYTES]);

/**
 * layerfs_vm_capture() - Store the VM as a snapshot, durably, and make that the current one
 * @tag: may be NULL
 * @options: the VMM's own files, and whether to park; may be NULL
 * @id: may be NULL
 *
 * Paused. Handle each vCPU's last exit first: this finishes the instruction behind it.
 *
 * Return: 0; -EAGAIN if that gave a vCPU a further exit, in which case run it with immediate_exit
 * set until -EINTR and call again; or another negative errno. After a failure nothing is forgotten.
 */
LAYERFS_API int layerfs_vm_capture(struct layerfs_vm *vm, const char *tag,
				   const struct layerfs_capture_options *options,
				   struct layerfs_id *id, struct layerfs_error *error);

/*
 * Paused. The first of two steps: copies the state and the written pages. Let the VM run again,
 * then call layerfs_capture_add() for the VMM's own files, and layerfs_capture_commit().
 */
LAYERFS_API int layerfs_vm_capture_begin(struct layerfs_vm *vm, struct layerfs_capture **capture,
					 struct layerfs_error *error);

/* Paused. Capture, then give the RAM back. To wake the VM, run it. */
LAYERFS_API int layerfs_vm_park(struct layerfs_vm *vm, const char *tag,
				struct layerfs_error *error);
/* Paused, briefly. Give back the pages that were not written since the last capture began. */
LAYERFS_API int layerfs_vm_trim(struct layerfs_vm *vm, struct layerfs_error *error);

#endif
