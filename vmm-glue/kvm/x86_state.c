/* Moves the state of the vCPUs, the interrupt controllers and the clocks between KVM and a file. */
#include <string.h>

#include "support/bytes.h"
#include "vmm-glue/kvm/arch.h"
#include "vmm-glue/kvm/x86_cpuid.h"
#include "vmm-glue/kvm/x86_halt.h"
#include "vmm-glue/kvm/x86_msrs.h"

/* KVM_REG_GUEST_SSP, from Linux 6.18. */
#define REGISTER_SSP (KVM_REG_X86 | KVM_REG_SIZE_U64 | 3ULL << 32)

/* A record that is one of KVM's structures, read and written with one call each. */
static const struct plain {
	unsigned long get, set;
	int absent; /* the errno of a VM that lacks this device */
	uint32_t chip;
} plains[STATE_TYPE_END] = {
	[STATE_CLOCK] = { .get = KVM_GET_CLOCK, .set = KVM_SET_CLOCK },
	[STATE_PIT] = { .get = KVM_GET_PIT2, .set = KVM_SET_PIT2, .absent = ENXIO },
	[STATE_PIC_MASTER] = { .get = KVM_GET_IRQCHIP,
			       .set = KVM_SET_IRQCHIP,
			       .absent = ENXIO,
			       .chip = KVM_IRQCHIP_PIC_MASTER },
	[STATE_PIC_SLAVE] = { .get = KVM_GET_IRQCHIP,
			      .set = KVM_SET_IRQCHIP,
			      .absent = ENXIO,
			      .chip = KVM_IRQCHIP_PIC_SLAVE },
	[STATE_IOAPIC] = { .get = KVM_GET_IRQCHIP,
			   .set = KVM_SET_IRQCHIP,
			   .absent = ENXIO,
			   .chip = KVM_IRQCHIP_IOAPIC },
	[STATE_MP] = { .get = KVM_GET_MP_STATE, .set = KVM_SET_MP_STATE },
	[STATE_REGS] = { .get = KVM_GET_REGS, .set = KVM_SET_REGS },
	[STATE_SREGS] = { .get = KVM_GET_SREGS2, .set = KVM_SET_SREGS2 },
	[STATE_XCRS] = { .get = KVM_GET_XCRS, .set = KVM_SET_XCRS },
	[STATE_DEBUGREGS] = { .get = KVM_GET_DEBUGREGS, .set = KVM_SET_DEBUGREGS },
	[STATE_LAPIC] = { .get = KVM_GET_LAPIC, .set = KVM_SET_LAPIC, .absent = EINVAL },
	[STATE_NESTED] = { .get = KVM_GET_NESTED_STATE, .set = KVM_SET_NESTED_STATE },
	[STATE_EVENTS] = { .get = KVM_GET_VCPU_EVENTS, .set = KVM_SET_VCPU_EVENTS },
};

/*
 * Reading the run state takes in a pending INIT or SIPI, which changes the rest: it goes first. A
 * timer that expires meanwhile clears its deadline MSR and raises its interrupt in the local APIC.
 * Read in this order, it may be in both, but is never in neither.
 */
static const enum state_type save_order[] = {
	STATE_MP,   STATE_REGS,	 STATE_SREGS, STATE_XSAVE,  STATE_XCRS,	  STATE_DEBUGREGS,
	STATE_MSRS, STATE_LAPIC, STATE_SSP,   STATE_NESTED, STATE_EVENTS,
};

/* KVM ignores the deadline until the local APIC's timer is in that mode. */
static const enum state_type load_order[] = {
	STATE_MP,    STATE_REGS, STATE_SREGS, STATE_XSAVE,  STATE_XCRS,	  STATE_DEBUGREGS,
	STATE_LAPIC, STATE_MSRS, STATE_SSP,   STATE_NESTED, STATE_EVENTS,
};

static const enum state_type machine_order[] = {
	STATE_PIT, STATE_CLOCK, STATE_PIC_MASTER, STATE_PIC_SLAVE, STATE_IOAPIC,
};

/* The largest of the plain records. */
union plain_buffer {
	struct kvm_lapic_state lapic;
	struct kvm_irqchip chip;
};

static int cannot(const char *verb, enum state_type type, uint32_t vcpu, struct layerfs_error *err)
{
	if (type < STATE_CPUID)
		return error_errno(err, "cannot %s the %s", verb, state_type_name(type));
	return error_errno(err, "vCPU %u: cannot %s its %s", vcpu, verb, state_type_name(type));
}

static int put(state_writer *writer, enum state_type type, uint32_t vcpu, const void *data,
	       size_t size, struct layerfs_error *err)
{
	return state_put(writer, type, vcpu, data, size) < 0 ? error_no_memory(err) : 0;
}

/* Returns 1, or 0 if the VM has no such device. */
static int read_plain(int fd, enum state_type type, uint32_t vcpu, union plain_buffer *buffer,
		      struct layerfs_error *err)
{
	*buffer = (union plain_buffer){ 0 };
	buffer->chip.chip_id = plains[type].chip;
	if (ioctl(fd, plains[type].get, buffer) == 0)
		return 1;
	return errno == plains[type].absent ? 0 : cannot("read", type, vcpu, err);
}

static int save_plain(int fd, enum state_type type, uint32_t vcpu, state_writer *writer,
		      struct layerfs_error *err)
{
	union plain_buffer buffer;
	int ret = read_plain(fd, type, vcpu, &buffer, err);

	return ret <= 0 ? ret : put(writer, type, vcpu, &buffer, _IOC_SIZE(plains[type].get), err);
}

static size_t xsave_bytes(const struct layerfs_vm *vm)
{
	size_t size = (size_t)vm_capability(vm, KVM_CAP_XSAVE2);

	return MAX(size, sizeof(struct kvm_xsave));
}

static int save_xsave(const struct layerfs_vcpu *vcpu, state_writer *writer,
		      struct layerfs_error *err)
{
	size_t size = xsave_bytes(vcpu->vm);
	CLEANUP(freep) void *xsave = calloc(1, size);

	if (!xsave)
		return error_no_memory(err);
	if (ioctl(vcpu->fd, size > sizeof(struct kvm_xsave) ? KVM_GET_XSAVE2 : KVM_GET_XSAVE,
		  xsave) < 0)
		/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
		return cannot("read", STATE_XSAVE, vcpu->index, err);
	return put(writer, STATE_XSAVE, vcpu->index, xsave, size, err);
}

/* KVM reads as many bytes as this host's registers take, whatever the file holds. */
static int load_xsave(const struct layerfs_vcpu *vcpu, struct state_record saved,
		      struct layerfs_error *err)
{
	size_t size = xsave_bytes(vcpu->vm);
	CLEANUP(freep) void *xsave = calloc(1, size);

	if (!xsave)
		return error_no_memory(err);
	memcpy(xsave, saved.data, MIN(size, saved.size));
	if (ioctl(vcpu->fd, KVM_SET_XSAVE, xsave) < 0)
		return cannot("set", STATE_XSAVE, vcpu->index, err);
	return 0;
}

/* EINVAL, here and below, is from a kernel or a vCPU without shadow stacks. */
static int save_ssp(const struct layerfs_vcpu *vcpu, state_writer *writer,
		    struct layerfs_error *err)
{
	uint64_t ssp = 0;
	const struct kvm_one_reg request = { .id = REGISTER_SSP, .addr = (uintptr_t)&ssp };

	if (ioctl(vcpu->fd, KVM_GET_ONE_REG, &request) < 0 && errno != EINVAL)
		return cannot("read", STATE_SSP, vcpu->index, err);
	return ssp ? put(writer, STATE_SSP, vcpu->index, &ssp, sizeof(ssp), err) : 0;
}

static int load_ssp(const struct layerfs_vcpu *vcpu, const uint64_t *saved,
		    struct layerfs_error *err)
{
	uint64_t ssp = saved ? *saved : 0;
	const struct kvm_one_reg request = { .id = REGISTER_SSP, .addr = (uintptr_t)&ssp };

	if (ioctl(vcpu->fd, KVM_SET_ONE_REG, &request) < 0 && (ssp || errno != EINVAL))
		return cannot("set", STATE_SSP, vcpu->index, err);
	return 0;
}

/* Only for a guest that is offered VMX or SVM, so that others can move to hosts without nesting. */
static int save_nested(const struct layerfs_vcpu *vcpu, const struct kvm_cpuid2 *cpuid,
		       state_writer *writer, struct layerfs_error *err)
{
	bool offered = cpuid_leaf(cpuid, 1, 0)->ecx & 1U << 5 ||
		       cpuid_leaf(cpuid, 0x80000001, 0)->ecx & 1U << 2;
	uint32_t size = offered ? (uint32_t)vm_capability(vcpu->vm, KVM_CAP_NESTED_STATE) : 0;
	CLEANUP(freep) struct kvm_nested_state *nested = NULL;

	if (size == 0)
		return 0;
	nested = calloc(1, size);
	if (!nested)
		return error_no_memory(err);
	nested->size = size;
	if (ioctl(vcpu->fd, KVM_GET_NESTED_STATE, nested) < 0)
		/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
		return cannot("read", STATE_NESTED, vcpu->index, err);
	return put(writer, STATE_NESTED, vcpu->index, nested, nested->size, err);
}

static int read_cpuid(const struct layerfs_vcpu *vcpu, union cpuid_table *table,
		      struct layerfs_error *err)
{
	struct kvm_cpuid2 *cpuid = &table->head;

	memset(table, 0, sizeof(*table));
	cpuid->nent = STATE_MAX_CPUID_LEAVES;
	if (ioctl(vcpu->fd, KVM_GET_CPUID2, table) < 0)
		return cannot("read", STATE_CPUID, vcpu->index, err);
	/* Older kernels, 6.1 among them, do not say how many leaves they wrote. */
	while (cpuid->nent &&
	       bytes_are_zero(&cpuid->entries[cpuid->nent - 1], sizeof(cpuid->entries[0])))
		cpuid->nent--;
	return 0;
}

static int save_vcpu(const struct layerfs_vcpu *vcpu, state_writer *writer,
		     struct layerfs_error *err)
{
	union cpuid_table cpuid;
	int ret = read_cpuid(vcpu, &cpuid, err);

	if (ret == 0)
		ret = put(writer, STATE_CPUID, vcpu->index, &cpuid, cpuid_bytes(&cpuid.head), err);
	for (size_t i = 0; ret == 0 && i < ARRAY_SIZE(save_order); i++) {
		enum state_type type = save_order[i];

		if (type == STATE_XSAVE)
			ret = save_xsave(vcpu, writer, err);
		else if (type == STATE_MSRS)
			ret = msrs_save(vcpu, &cpuid.head, writer, err);
		else if (type == STATE_SSP)
			ret = save_ssp(vcpu, writer, err);
		else if (type == STATE_NESTED)
			ret = save_nested(vcpu, &cpuid.head, writer, err);
		else
			ret = save_plain(vcpu->fd, type, vcpu->index, writer, err);
	}
	return ret < 0 ? ret : tsc_save(vcpu, writer, err);
}

int arch_save(const struct layerfs_vm *vm, state_writer *writer, struct layerfs_error *err)
{
	const struct kvm_cpuid2 *host;
	int ret = cpuid_of_host(vm->kvm_fd, &host, err);

	if (ret == 0)
		ret = put(writer, STATE_HOST_CPUID, 0, host, cpuid_bytes(host), err);
	for (size_t i = 0; ret == 0 && i < vm->vcpus.count; i++)
		ret = save_vcpu(vm->vcpus.items[i], writer, err);
	for (size_t i = 0; ret == 0 && i < ARRAY_SIZE(machine_order); i++)
		ret = save_plain(vm->fd, machine_order[i], 0, writer, err);
	return ret;
}

/* The VM must have exactly the in-kernel devices that the snapshot has. */
static int accept_device(int fd, const struct vm_state *state, enum state_type type, uint32_t vcpu,
			 struct layerfs_error *err)
{
	bool saved = state_get(state, type, vcpu).data != NULL;
	union plain_buffer buffer;
	int present = read_plain(fd, type, vcpu, &buffer, err);

	if (present < 0 || present == saved)
		return MIN(present, 0);
	return error_set(err, -EINVAL,
			 "the %s has an in-kernel %s and the %s has none; create the devices "
			 "that the captured VM had",
			 saved ? "snapshot" : "VM", state_type_name(type),
			 saved ? "VM" : "snapshot");
}

static int accept_cpuid(const struct layerfs_vcpu *vcpu, const struct vm_state *state,
			struct layerfs_error *err)
{
	struct state_record saved = state_get(state, STATE_CPUID, vcpu->index);
	const struct kvm_cpuid2 *host;
	union cpuid_table present;
	int ret = read_cpuid(vcpu, &present, err);

	if (ret < 0)
		return ret;
	ret = cpuid_of_host(vcpu->vm->kvm_fd, &host, err);
	if (ret == 0)
		ret = cpuid_check(saved.data, state_get(state, STATE_HOST_CPUID, 0).data, host,
				  err);
	if (ret < 0)
		return ret;
	if (cpuid_bytes(&present.head) == saved.size &&
	    memcmp(present.room, saved.data, saved.size) == 0)
		return 0;
	if (ioctl(vcpu->fd, KVM_SET_CPUID2, saved.data) < 0)
		return error_errno(err,
				   "vCPU %u: KVM refuses the snapshot's CPUID (it cannot change "
				   "once a vCPU has run; use a new VM)",
				   vcpu->index);
	return 0;
}

int arch_accept(const struct layerfs_vm *vm, const struct vm_state *state,
		struct layerfs_error *err)
{
	int ret = accept_device(vm->fd, state, STATE_IOAPIC, 0, err);

	if (ret == 0 && vm->halts_in_guest && halt_exits_needed(state))
		return error_set(err, -ENOTSUP,
				 "the guest uses KVM's PV_UNHALT, which needs the HLT exits that "
				 "this VM has turned off; attach a new VM to the snapshot");
	if (ret == 0)
		ret = accept_device(vm->fd, state, STATE_PIT, 0, err);
	for (uint32_t i = 0; ret == 0 && i < vm->vcpus.count; i++) {
		ret = accept_device(vm->vcpus.items[i]->fd, state, STATE_LAPIC, i, err);
		if (ret == 0)
			ret = accept_cpuid(vm->vcpus.items[i], state, err);
	}
	for (uint32_t i = 0; ret == 0 && i < vm->vcpus.count; i++)
		ret = tsc_accept(vm->vcpus.items[i], state, err);
	return ret;
}

static int load_record(int fd, const void *data, enum state_type type, uint32_t vcpu,
		       struct layerfs_error *err)
{
	return data && ioctl(fd, plains[type].set, data) < 0 ? cannot("set", type, vcpu, err) : 0;
}

/* A vCPU that is inside a nested guest refuses the state of one that is not. */
static int leave_nested(const struct layerfs_vcpu *vcpu, const struct kvm_nested_state *saved,
			struct layerfs_error *err)
{
	struct kvm_nested_state outside = { .format = saved->format, .size = sizeof(outside) };

	if (saved->format == KVM_STATE_NESTED_FORMAT_VMX)
		outside.hdr.vmx.vmxon_pa = outside.hdr.vmx.vmcs12_pa = UINT64_MAX;
	else
		outside.flags = KVM_STATE_NESTED_GIF_SET;
	return load_record(vcpu->fd, &outside, STATE_NESTED, vcpu->index, err);
}

static int load_vcpu(const struct layerfs_vcpu *vcpu, const struct vm_state *state,
		     struct layerfs_error *err)
{
	const void *nested = state_get(state, STATE_NESTED, vcpu->index).data;
	const struct kvm_sregs2 *sregs = state_get(state, STATE_SREGS, vcpu->index).data;
	int ret = nested ? leave_nested(vcpu, nested, err) : 0;

	if (ret == 0)
		ret = halt_end(vcpu, state_get(state, STATE_LAPIC, vcpu->index).data, err);
	for (size_t i = 0; ret == 0 && i < ARRAY_SIZE(load_order); i++) {
		enum state_type type = load_order[i];
		struct state_record saved = state_get(state, type, vcpu->index);

		if (type == STATE_XSAVE)
			ret = load_xsave(vcpu, saved, err);
		else if (type == STATE_MSRS)
			ret = msrs_load(vcpu, saved.data, err);
		else if (type == STATE_SSP)
			ret = load_ssp(vcpu, saved.data, err);
		else
			ret = load_record(vcpu->fd, saved.data, type, vcpu->index, err);
	}
	/* Without an in-kernel local APIC, KVM_RUN takes it from here. */
	vcpu->run->cr8 = sregs->cr8;
	return ret;
}

int arch_load(const struct layerfs_vm *vm, const struct vm_state *state, struct layerfs_error *err)
{
	const struct kvm_clock_data *saved = state_get(state, STATE_CLOCK, 0).data;
	/* Without KVM_CLOCK_REALTIME, so that it stands still for as long as the TSC does. */
	const struct kvm_clock_data clock = { .clock = saved->clock };
	int ret = tsc_load(vm, state, err);

	for (size_t i = 0; ret == 0 && i < vm->vcpus.count; i++)
		ret = load_vcpu(vm->vcpus.items[i], state, err);
	for (size_t i = 0; ret == 0 && i < ARRAY_SIZE(machine_order); i++) {
		enum state_type type = machine_order[i];
		const void *data = type == STATE_CLOCK ? &clock : state_get(state, type, 0).data;

		ret = load_record(vm->fd, data, type, 0, err);
	}
	return ret;
}
