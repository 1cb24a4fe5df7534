#include "vmm-glue/kvm/regions.h"

#include <inttypes.h>
#include <string.h>

#define PC_HOLE_START (3 * GIB)
#define PC_HOLE_END (4 * GIB)
#define ADDRESS_LIMIT ((uint64_t)1 << 52)

/* On x86-64, where alone there is a state file, the structure is its stored form. */
_Static_assert(sizeof(struct layerfs_region) == STATE_REGION_BYTES, "regions are stored");

static int check_region(const struct layerfs_region *region, uint64_t memory_bytes,
			struct layerfs_error *err)
{
	if (region->flags & ~(uint64_t)LAYERFS_REGION_READ_ONLY)
		return error_set(err, -EINVAL, "it has unknown flags");
	if (region->size == 0 || (region->address | region->size | region->offset) % PAGE_BYTES)
		return error_set(err, -EINVAL, "it is not one or more whole pages");
	if (region->offset > memory_bytes || region->size > memory_bytes - region->offset)
		return error_set(err, -EINVAL,
				 "it passes the end of the memory's %" PRIu64 " bytes",
				 memory_bytes);
	if (region->address > ADDRESS_LIMIT - region->size)
		return error_set(err, -EINVAL, "it passes the end of the address space");
	return 0;
}

static bool overlap(const struct layerfs_region *a, const struct layerfs_region *b)
{
	return a->address < b->address + b->size && b->address < a->address + a->size;
}

static int check_regions(const struct layerfs_region *regions, size_t count, uint64_t memory_bytes,
			 struct layerfs_error *err)
{
	uint64_t total = 0;

	if (count > STATE_MAX_REGIONS)
		return error_set(err, -EINVAL, "%zu regions; the limit is %d", count,
				 STATE_MAX_REGIONS);
	for (size_t i = 0; i < count; i++) {
		int ret = check_region(&regions[i], memory_bytes, err);

		if (ret < 0)
			return error_context(err, ret, "region %zu", i);
		for (size_t j = 0; j < i; j++)
			if (overlap(&regions[i], &regions[j]))
				return error_set(err, -EINVAL, "regions %zu and %zu overlap", j, i);
		total += regions[i].size;
	}
	/* A ROM may show twice, but KVM allocates for every page of every memslot. */
	if (total > 2 * memory_bytes)
		return error_set(err, -EINVAL, "the regions show the memory more than twice over");
	return 0;
}

int regions_choose(struct layerfs_vm *vm, const struct layerfs_vm_options *options,
		   struct layerfs_error *err)
{
	uint64_t bytes = pages_in(layerfs_memory_size(vm->memory)) * PAGE_BYTES;
	const struct layerfs_region pc[] = {
		{ .size = MIN(bytes, PC_HOLE_START) },
		{ .address = PC_HOLE_END, .size = bytes - PC_HOLE_START, .offset = PC_HOLE_START },
	};
	const struct layerfs_region *regions = pc;
	size_t count = bytes > PC_HOLE_START ? 2 : 1;
	int ret;

	if (options->region_count) {
		regions = options->regions;
		count = options->region_count;
	} else if (vm->state) {
		regions = state_get(vm->state, STATE_REGIONS, 0).data;
		count = state_get(vm->state, STATE_REGIONS, 0).size / sizeof(*regions);
	}
	if (!regions)
		return error_set(err, -EINVAL, "the options count regions, but have none");
	ret = check_regions(regions, count, bytes, err);
	if (ret < 0)
		return ret;

	vm->regions = calloc(count, sizeof(*regions));
	if (!vm->regions)
		return error_no_memory(err);
	memcpy(vm->regions, regions, count * sizeof(*regions));
	vm->region_count = (uint32_t)count;
	return 0;
}

static int set_slot(const struct layerfs_vm *vm, uint32_t number, uint32_t ram_flags,
		    struct layerfs_error *err)
{
	const struct layerfs_region *region = &vm->regions[number];
	const struct kvm_userspace_memory_region slot = {
		.slot = vm->first_slot + number,
		.flags = region->flags & LAYERFS_REGION_READ_ONLY ? KVM_MEM_READONLY : ram_flags,
		.guest_phys_addr = region->address,
		.memory_size = region->size,
		.userspace_addr = (uintptr_t)(vm->host + region->offset),
	};

	if (ioctl(vm->fd, KVM_SET_USER_MEMORY_REGION, &slot) < 0)
		return error_errno(err, "cannot set memslot %u at address %#" PRIx64, slot.slot,
				   region->address);
	return 0;
}

int regions_make_slots(struct layerfs_vm *vm, struct layerfs_error *err)
{
	uint32_t limit = (uint32_t)vm_capability(vm, KVM_CAP_NR_MEMSLOTS);

	if (vm->first_slot >= limit || vm->region_count >= limit - vm->first_slot)
		return error_set(err, -EINVAL, "%u memslots from number %u on, but KVM has %u",
				 vm->region_count + 1, vm->first_slot, limit);
	for (; vm->slots_made < vm->region_count; vm->slots_made++) {
		int ret = set_slot(vm, vm->slots_made, KVM_MEM_LOG_DIRTY_PAGES, err);

		if (ret < 0)
			return ret;
	}
	return 0;
}

int regions_stop_logging(const struct layerfs_vm *vm, struct layerfs_error *err)
{
	int ret = 0;

	for (uint32_t i = 0; ret == 0 && i < vm->slots_made; i++)
		ret = set_slot(vm, i, 0, err);
	return ret;
}

static int remove_slot(const struct layerfs_vm *vm, uint32_t number, struct layerfs_error *err)
{
	const struct kvm_userspace_memory_region slot = { .slot = vm->first_slot + number };

	if (ioctl(vm->fd, KVM_SET_USER_MEMORY_REGION, &slot) < 0)
		return error_errno(err, "cannot remove memslot %u", slot.slot);
	return 0;
}

void regions_remove_slots(struct layerfs_vm *vm)
{
	while (vm->slots_made)
		remove_slot(vm, --vm->slots_made, NULL);
}

int regions_renew_slots(const struct layerfs_vm *vm, struct layerfs_error *err)
{
	uint32_t flags = vm->rings_abandoned ? 0 : (uint32_t)KVM_MEM_LOG_DIRTY_PAGES;
	int ret = 0;

	for (uint32_t i = 0; ret == 0 && i < vm->slots_made; i++) {
		/* An attempt that failed may have left this one removed. */
		ret = remove_slot(vm, i, err);
		if (ret == 0 || ret == -EINVAL)
			ret = set_slot(vm, i, flags, err);
	}
	return ret;
}

const struct layerfs_region *region_at(const struct layerfs_vm *vm, uint64_t address)
{
	for (uint32_t i = 0; i < vm->region_count; i++)
		if (address - vm->regions[i].address < vm->regions[i].size)
			return &vm->regions[i];
	return NULL;
}

int regions_save(const struct layerfs_vm *vm, state_writer *writer, struct layerfs_error *err)
{
	size_t size = vm->region_count * sizeof(*vm->regions);

	return state_put(writer, STATE_REGIONS, 0, vm->regions, size) < 0 ? error_no_memory(err)
									  : 0;
}

int regions_accept(const struct layerfs_vm *vm, const struct vm_state *state,
		   struct layerfs_error *err)
{
	struct state_record saved = state_get(state, STATE_REGIONS, 0);

	if (saved.size != vm->region_count * sizeof(*vm->regions) ||
	    memcmp(saved.data, vm->regions, saved.size) != 0)
		return error_set(err, -EINVAL,
				 "the guest saw its memory in other regions than this VM has; "
				 "attach a new VM without regions to take the snapshot's");
	return 0;
}

int region_check(const struct layerfs_vm *vm, const struct layerfs_region *region, size_t offset,
		 size_t len, struct layerfs_error *err)
{
	size_t size = layerfs_memory_size(vm->memory);
	size_t start = offset / PAGE_BYTES * PAGE_BYTES;
	size_t bad = start;
	int ret =
		layerfs_memory_check(vm->memory, start, MIN(offset + len, size) - start, &bad, err);

	if (ret < 0)
		return error_context(err, ret, "guest address %#" PRIx64,
				     region->address + (bad - region->offset));
	return 0;
}
