/* Where the guest sees the memory: one memslot a region, however many layers lie behind it. */
#pragma once

#include "vmm-glue/kvm/vm.h"

/* Takes those of @options, else those of the VM's state, else a PC's, and checks them. */
int regions_choose(struct layerfs_vm *vm, const struct layerfs_vm_options *options,
		   struct layerfs_error *err);
int regions_make_slots(struct layerfs_vm *vm, struct layerfs_error *err);
int regions_stop_logging(const struct layerfs_vm *vm, struct layerfs_error *err);
void regions_remove_slots(struct layerfs_vm *vm);
/* Removes each memslot and makes it again. The dirty log must have been collected. */
int regions_renew_slots(const struct layerfs_vm *vm, struct layerfs_error *err);

/* NULL if @address is not RAM. */
const struct layerfs_region *region_at(const struct layerfs_vm *vm, uint64_t address);

static inline size_t region_offset(const struct layerfs_region *region, uint64_t address)
{
	return region->offset + (address - region->address);
}

int regions_save(const struct layerfs_vm *vm, state_writer *writer, struct layerfs_error *err);
/* -EINVAL unless @state has the VM's regions. */
int regions_accept(const struct layerfs_vm *vm, const struct vm_state *state,
		   struct layerfs_error *err);

/* Reads in @len bytes of @region from @offset of the memory. An error names the guest's address. */
int region_check(const struct layerfs_vm *vm, const struct layerfs_region *region, size_t offset,
		 size_t len, struct layerfs_error *err);
