/* From a VM to a snapshot: the memory's captures, with the state file beside them. */
#include <string.h>

#include "vmm-glue/kvm/arch.h"
#include "vmm-glue/kvm/regions.h"
#include "vmm-glue/kvm/vcpu.h"

/*
 * Leaves @writer empty if the VMM keeps the state. It comes before the pages are collected, because
 * KVM may write to guest memory on the way.
 */
static int save_state(struct layerfs_vm *vm, state_writer *writer, struct layerfs_error *err)
{
	int ret = vm_check_usable(vm, err);

	if (ret == 0)
		ret = vcpus_check_paused(vm, err);
	if (ret == 0)
		ret = vcpus_finish_exits(vm, err);
	if (ret < 0 || vm->flags & LAYERFS_VM_OWN_STATE)
		return ret;

	if (vm->vcpus.count == 0)
		return error_set(err, -EINVAL, "the VM has no vCPU; call layerfs_vm_add_vcpu()");
	if (state_start(writer, (uint32_t)vm->vcpus.count) < 0)
		return error_no_memory(err);
	ret = regions_save(vm, writer, err);
	return ret < 0 ? ret : arch_save(vm, writer, err);
}

int layerfs_vm_capture_begin(struct layerfs_vm *vm, struct layerfs_capture **capture,
			     struct layerfs_error *error)
{
	CLEANUP(array_freep) state_writer state = { 0 };
	struct layerfs_capture *begun = NULL;
	int ret = save_state(vm, &state, error);

	if (ret == 0)
		ret = layerfs_capture_begin(vm->memory, &begun, error);
	if (ret == 0 && state.count)
		ret = layerfs_capture_add(begun, LAYERFS_VM_STATE_FILE, state.items, state.count,
					  error);
	if (ret < 0)
		layerfs_capture_abort(begun);
	else
		*capture = begun;
	return ret;
}

int layerfs_vm_capture(struct layerfs_vm *vm, const char *tag,
		       const struct layerfs_capture_options *options, struct layerfs_id *id,
		       struct layerfs_error *error)
{
	CLEANUP(array_freep) ARRAY(struct layerfs_capture_file) files = { 0 };
	CLEANUP(array_freep) state_writer state = { 0 };
	struct layerfs_capture_options all = { 0 };
	int ret = save_state(vm, &state, error);

	if (ret < 0)
		return ret;
	if (options)
		all = *options;
	for (size_t i = 0; ret == 0 && i < all.file_count; i++)
		ret = array_push(&files, all.files[i]);
	if (ret == 0 && state.count)
		ret = array_push(&files, (struct layerfs_capture_file){ LAYERFS_VM_STATE_FILE,
									state.items, state.count });
	if (ret < 0)
		return error_no_memory(error);

	all.files = files.items;
	all.file_count = files.count;
	return layerfs_memory_capture_with(vm->memory, tag, &all, id, error);
}

int layerfs_vm_park(struct layerfs_vm *vm, const char *tag, struct layerfs_error *error)
{
	const struct layerfs_capture_options park = { .flags = LAYERFS_CAPTURE_PARK };

	return layerfs_vm_capture(vm, tag, &park, NULL, error);
}

int layerfs_vm_trim(struct layerfs_vm *vm, struct layerfs_error *error)
{
	int ret = vcpus_check_paused(vm, error);

	return ret < 0 ? ret : layerfs_memory_trim(vm->memory, error);
}
