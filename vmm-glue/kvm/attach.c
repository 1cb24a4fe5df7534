/* A VM's life: attach, describe, detach. */
#include <inttypes.h>

#include "support/bytes.h"
#include "vmm-glue/kvm/arch.h"
#include "vmm-glue/kvm/dirty.h"
#include "vmm-glue/kvm/regions.h"
#include "vmm-glue/kvm/restore.h"
#include "vmm-glue/kvm/vcpu.h"

#define KNOWN_FLAGS                                                                                \
	(LAYERFS_VM_DIRTY_BITMAP | LAYERFS_VM_OWN_STATE | LAYERFS_VM_HALT_EXITS |                  \
	 LAYERFS_VM_FIXED_PAGE_TABLES)

DEFINE_CLEANUP(struct layerfs_vm *, layerfs_vm_detach)

static int check_descriptors(struct layerfs_vm *vm, struct layerfs_error *err)
{
	int run_bytes = ioctl(vm->kvm_fd, KVM_GET_VCPU_MMAP_SIZE, 0);

	if (run_bytes < 0)
		return error_errno(err, "descriptor %d is not /dev/kvm", vm->kvm_fd);
	if (!vm_capability(vm, KVM_CAP_USER_MEMORY))
		return error_set(err, -EBADF, "descriptor %d is not a KVM VM", vm->fd);
	vm->run_bytes = (size_t)run_bytes;
	return 0;
}

/* A cold VM has no state file, and nor has a snapshot of memory alone, from which one can boot. */
static int read_state_if_any(struct layerfs_vm *vm, struct layerfs_error *err)
{
	struct layerfs_error cause;
	int ret = vm->flags & LAYERFS_VM_OWN_STATE ? 0 : restore_read_state(vm, &cause);

	return ret == 0 || ret == -ENOENT ? 0 : error_set(err, ret, "%s", cause.message);
}

static int first_generation(struct layerfs_vm *vm, struct layerfs_error *err)
{
	if (vm->generation_address &&
	    !layerfs_vm_address(vm, vm->generation_address, LAYERFS_GENERATION_BYTES))
		return error_set(err, -EINVAL, "the generation address %#" PRIx64 " is not RAM",
				 vm->generation_address);
	return restore_new_generation(vm, !vm->state, err);
}

static int set_up(struct layerfs_vm *vm, const struct layerfs_vm_options *options,
		  struct layerfs_error *err)
{
	int ret = check_descriptors(vm, err);

	if (ret == 0)
		ret = read_state_if_any(vm, err);
	if (ret == 0)
		ret = regions_choose(vm, options, err);
	if (ret == 0)
		ret = dirty_prepare(vm, options->ring_entries, err);
	if (ret == 0)
		ret = arch_prepare(vm, err);
	if (ret == 0)
		ret = layerfs_memory_track(vm->memory, dirty_collect, vm, err);
	if (ret < 0)
		return ret;
	vm->tracking = true;
	/* Only now: tracking starts without a search if nobody has had the address yet. */
	vm->host = layerfs_memory_address(vm->memory);
	ret = regions_make_slots(vm, err);
	return ret < 0 ? ret : first_generation(vm, err);
}

int layerfs_vm_attach(int kvm_fd, int vm_fd, struct layerfs_memory *memory,
		      const struct layerfs_vm_options *options, struct layerfs_vm **vm,
		      struct layerfs_error *error)
{
	static const struct layerfs_vm_options defaults;
	CLEANUP(layerfs_vm_detachp) struct layerfs_vm *made = NULL;
	int ret;

	if (!options)
		options = &defaults;
	if (options->flags & ~(uint64_t)KNOWN_FLAGS ||
	    !bytes_are_zero(options->reserved, sizeof(options->reserved)))
		return error_set(error, -EINVAL, "the VM's options are unknown to this release");
	made = malloc(sizeof(*made));
	if (!made)
		return error_no_memory(error);
	*made = (struct layerfs_vm){
		.kvm_fd = kvm_fd,
		.fd = vm_fd,
		.memory = memory,
		.flags = options->flags,
		.first_slot = options->first_slot,
		.lock = PTHREAD_MUTEX_INITIALIZER,
		.generation_address = options->generation_address,
	};

	ret = set_up(made, options, error);
	if (ret == 0)
		*vm = TAKE_PTR(made);
	/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
	return ret;
}

void layerfs_vm_detach(struct layerfs_vm *vm)
{
	if (!vm)
		return;
	if (vm->tracking)
		layerfs_memory_track(vm->memory, NULL, NULL, NULL);
	regions_remove_slots(vm);
	for (size_t i = 0; i < vm->vcpus.count; i++)
		vcpu_free(vm->vcpus.items[i]);
	state_free(vm->state);
	free(vm->vcpus.items);
	free(vm->regions);
	free(vm->bitmap);
	free(vm);
}

void layerfs_vm_describe(const struct layerfs_vm *vm, struct layerfs_vm_info *info)
{
	*info = (struct layerfs_vm_info){ .regions = vm->regions,
					  .region_count = vm->region_count };
	if (vm->ring_entries && !vm->rings_abandoned)
		info->flags |= LAYERFS_VM_USES_RING;
	if (vm->halts_in_guest)
		info->flags |= LAYERFS_VM_HALTS_IN_GUEST;
	if (!vm->state)
		return;
	info->vcpu_count = state_vcpu_count(vm->state);
	if (state_get(vm->state, STATE_IOAPIC, 0).data)
		info->flags |= LAYERFS_VM_HAS_IRQCHIP;
	if (state_get(vm->state, STATE_PIT, 0).data)
		info->flags |= LAYERFS_VM_HAS_PIT;
}
