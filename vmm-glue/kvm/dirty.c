#include "vmm-glue/kvm/dirty.h"

#include <endian.h>
#include <sys/mman.h>

#include "vmm-glue/kvm/regions.h"
#include "vmm-glue/memory/changes.h"

#define RING_DEFAULT_ENTRIES 4096
#define RING_MIN_ENTRIES 1024
#define RING_MAX_ENTRIES 65536
/* Rounds in a row that signals may cut short before any page is reset. */
#define RESET_ATTEMPTS 1000

static size_t ring_bytes(const struct layerfs_vm *vm)
{
	return vm->ring_entries * sizeof(struct kvm_dirty_gfn);
}

static size_t bitmap_words(const struct layerfs_region *region)
{
	return div_round_up(region->size / PAGE_BYTES, 64);
}

static int prepare_bitmap(struct layerfs_vm *vm, struct layerfs_error *err)
{
	size_t words = 1;

	for (uint32_t i = 0; i < vm->region_count; i++)
		words = MAX(words, bitmap_words(&vm->regions[i]));
	vm->bitmap = calloc(words, sizeof(*vm->bitmap));
	return vm->bitmap ? 0 : error_no_memory(err);
}

int dirty_prepare(struct layerfs_vm *vm, uint32_t ring_entries, struct layerfs_error *err)
{
	uint32_t capability = vm_capability(vm, KVM_CAP_DIRTY_LOG_RING_ACQ_REL)
				      ? KVM_CAP_DIRTY_LOG_RING_ACQ_REL
				      : KVM_CAP_DIRTY_LOG_RING;
	uint32_t entries = ring_entries ? ring_entries : RING_DEFAULT_ENTRIES;

	if (entries < RING_MIN_ENTRIES || entries > RING_MAX_ENTRIES || (entries & (entries - 1)))
		return error_set(err, -EINVAL, "%u ring entries is no power of two from %d to %d",
				 entries, RING_MIN_ENTRIES, RING_MAX_ENTRIES);
	/* The offset is 0 in headers from before this architecture had the ring. */
	if (vm->flags & LAYERFS_VM_DIRTY_BITMAP || KVM_DIRTY_LOG_PAGE_OFFSET == 0 ||
	    !vm_capability(vm, capability))
		return prepare_bitmap(vm, err);

	vm->ring_entries = entries;
	if (vm_enable(vm, capability, ring_bytes(vm)) < 0)
		return error_errno(err, "cannot enable the dirty ring (attach once, before "
					"creating a vCPU)");
	return 0;
}

int dirty_map_ring(struct layerfs_vcpu *vcpu, struct layerfs_error *err)
{
	void *ring;

	if (!vcpu->vm->ring_entries)
		return 0;
	ring = mmap(NULL, ring_bytes(vcpu->vm), PROT_READ | PROT_WRITE, MAP_SHARED, vcpu->fd,
		    KVM_DIRTY_LOG_PAGE_OFFSET * (off_t)PAGE_BYTES);
	if (ring == MAP_FAILED)
		return error_errno(err, "vCPU %u: cannot map its dirty ring", vcpu->index);
	vcpu->ring = ring;
	return 0;
}

void dirty_unmap_ring(struct layerfs_vcpu *vcpu)
{
	if (vcpu->ring)
		munmap(vcpu->ring, ring_bytes(vcpu->vm));
}

static void mark_page(const struct layerfs_vm *vm, uint32_t region, uint64_t page)
{
	layerfs_memory_mark(vm->memory, vm->regions[region].offset + page * PAGE_BYTES, PAGE_BYTES);
}

static struct kvm_dirty_gfn *ring_entry(const struct layerfs_vcpu *vcpu, uint32_t ahead)
{
	return &vcpu->ring[(vcpu->ring_next + ahead) & (vcpu->vm->ring_entries - 1)];
}

static bool ring_holds(const struct layerfs_vcpu *vcpu, uint32_t entries)
{
	return __atomic_load_n(&ring_entry(vcpu, entries - 1)->flags, __ATOMIC_ACQUIRE) &
	       KVM_DIRTY_GFN_F_DIRTY;
}

static void release_entry(struct layerfs_vcpu *vcpu)
{
	__atomic_store_n(&ring_entry(vcpu, 0)->flags, KVM_DIRTY_GFN_F_RESET, __ATOMIC_RELEASE);
	vcpu->ring_next++;
	vcpu->vm->ring_unreset++;
}

static void drain_ring(struct layerfs_vcpu *vcpu)
{
	const struct layerfs_vm *vm = vcpu->vm;

	for (; ring_holds(vcpu, 1); release_entry(vcpu)) {
		const struct kvm_dirty_gfn *entry = ring_entry(vcpu, 0);

		if (entry->slot - vm->first_slot < vm->region_count)
			mark_page(vm, entry->slot - vm->first_slot, entry->offset);
	}
}

/* Has KVM watch the drained pages again. Until then it would not report a second write. */
static int reset_rings(struct layerfs_vm *vm, struct layerfs_error *err)
{
	for (int attempts = 0; vm->ring_unreset;) {
		int count = ioctl(vm->fd, KVM_RESET_DIRTY_RINGS, 0);

		if (count < 0 && errno != EINTR)
			return error_errno(err, "cannot reset the dirty rings");
		if (count > 0)
			vm->ring_unreset -= MIN((uint64_t)count, vm->ring_unreset);
		else if (++attempts == RESET_ATTEMPTS)
			return error_set(err, -EIO, "KVM does not reset the dirty rings");
	}
	return 0;
}

/*
 * KVM means to stop a vCPU well before its ring is full, but its emulator adds an entry for every
 * store and does not look. Writes are then lost, and so is KVM's place in the ring. From there on
 * the memory asks the kernel for its private pages, which is slower and as right.
 */
static int abandon_rings(struct layerfs_vm *vm, struct layerfs_error *err)
{
	int ret = layerfs_memory_track(vm->memory, NULL, NULL, err);

	if (ret < 0 || atomic_exchange(&vm->rings_abandoned, true))
		return ret;
	return regions_stop_logging(vm, err);
}

/*
 * Intel's processors gather written pages in a buffer (PML). Some kernels from 6.12 to 6.18 leave
 * it unread when their fast path exits to the VMM, as it does for HLT and for a single step.
 */
static void note_exit(struct layerfs_vcpu *vcpu)
{
	uint32_t reason = vcpu->run->exit_reason;

	if (reason == KVM_EXIT_HLT || reason == KVM_EXIT_DEBUG)
		vcpu->log_incomplete = true;
	else if (vcpu->log_incomplete && (reason == KVM_EXIT_IO || reason == KVM_EXIT_MMIO))
		vcpu->log_incomplete = false;
}

int dirty_after_run(struct layerfs_vcpu *vcpu, bool ring_full, struct layerfs_error *err)
{
	struct layerfs_vm *vm = vcpu->vm;
	int ret = 0;

	note_exit(vcpu);
	if (!vcpu->ring)
		return 0;
	if (!vm->rings_abandoned && ring_holds(vcpu, vm->ring_entries))
		ret = abandon_rings(vm, err);
	/* At half, since what follows an exit may be a long string instruction for the emulator. */
	if (ret < 0 ||
	    !(ring_full || (!vm->rings_abandoned && ring_holds(vcpu, vm->ring_entries / 2))))
		return ret;

	LOCK_SCOPE(&vm->lock);
	if (!vm->rings_abandoned)
		drain_ring(vcpu);
	else if (ring_full)
		/* However far KVM has gone, a ring that it calls full holds at least this many. */
		for (uint32_t i = 0; i < vm->ring_entries / 4; i++)
			release_entry(vcpu);
	return reset_rings(vm, err);
}

static int drain_bitmap(struct layerfs_vm *vm, uint32_t region, struct layerfs_error *err)
{
	struct kvm_dirty_log log = { .slot = vm->first_slot + region, .dirty_bitmap = vm->bitmap };
	size_t words = bitmap_words(&vm->regions[region]);

	if (ioctl(vm->fd, KVM_GET_DIRTY_LOG, &log) < 0)
		return error_errno(err, "cannot read the dirty log of memslot %u", log.slot);
	for (size_t word = 0; word < words; word++)
		for (uint64_t bits = le64toh(vm->bitmap[word]); bits; bits &= bits - 1)
			mark_page(vm, region, word * 64 + (unsigned)__builtin_ctzll(bits));
	return 0;
}

/* Nothing but running the guest on would complete the log, so look at the memory itself. */
static int find_unlogged(struct layerfs_vm *vm, struct layerfs_error *err)
{
	bool incomplete = false;
	int ret;

	for (size_t i = 0; i < vm->vcpus.count; i++)
		incomplete |= vm->vcpus.items[i]->log_incomplete;
	ret = incomplete ? memory_mark_changed(vm->memory, err) : 0;
	for (size_t i = 0; ret == 0 && i < vm->vcpus.count; i++)
		vm->vcpus.items[i]->log_incomplete = false;
	return ret;
}

int dirty_collect(void *context, struct layerfs_error *err)
{
	struct layerfs_vm *vm = context;
	int ret = find_unlogged(vm, err);

	if (ret < 0)
		return ret;

	LOCK_SCOPE(&vm->lock);
	if (vm->ring_entries) {
		for (size_t i = 0; i < vm->vcpus.count; i++)
			drain_ring(vm->vcpus.items[i]);
		return reset_rings(vm, err);
	}
	for (uint32_t i = 0; ret == 0 && i < vm->slots_made; i++)
		if (!(vm->regions[i].flags & LAYERFS_REGION_READ_ONLY))
			ret = drain_bitmap(vm, i, err);
	return ret;
}
