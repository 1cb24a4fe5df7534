/*
 * The file that holds a VM's state outside its memory: a header, then typed records. Nothing here
 * needs KVM.
 *
 * Numbers are little-endian. The header is "layerkvm", then 4 bytes each of STATE_VERSION, the ELF
 * machine (62), the count of vCPUs, and flags (0).
 *
 * Records follow in any order, up to the end of the file. Each has a type (4 bytes), a vCPU's
 * number (4; 0 for the machine's records), the payload's length (8), the payload, and zeros up to a
 * multiple of 8. A count or size inside a payload must agree with that length. Each type appears
 * once, or once for each vCPU; those marked "?" only if the VM has that part.
 *
 *	type	payload						bytes
 *	1	regions: address, size, offset, flags		32 x 1 to 256
 *	2	kvm_cpuid2 of the capturing host		8 + 40 x up to 256
 *	3	kvm_clock_data					48
 *	4 ?	kvm_pit_state2					112
 *	5-7 ?	kvm_irqchip					520
 *	8	kvm_cpuid2					8 + 40 x up to 256
 *	9	kvm_mp_state					4
 *	10	kvm_regs					144
 *	11	kvm_sregs2					320
 *	12	kvm_xsave					4,096 to 65,536
 *	13	kvm_xcrs					392
 *	14	kvm_debugregs					128
 *	15 ?	kvm_lapic_state					1,024
 *	16	TSC (8), its offset (8), kHz (4), zero (4)	24
 *	17	kvm_msrs, without the TSC			8 + 16 x up to 1,024
 *	18 ?	kvm_nested_state, with VMX or SVM		128 to 65,536
 *	19	kvm_vcpu_events					64
 *	20 ?	the shadow stack pointer, unless it is 0	8
 */
#pragma once

#include <layerfs/common.h>

#include "support/array.h"
#include "support/cleanup.h"
#include "support/macros.h"

#define STATE_VERSION 1
#define STATE_MAX_BYTES (64 * MIB)
#define STATE_MAX_VCPUS 1024
#define STATE_MAX_REGIONS 256
#define STATE_MAX_CPUID_LEAVES 256
#define STATE_MAX_MSRS 1024

#define STATE_HEADER_BYTES 24
#define STATE_RECORD_HEADER_BYTES 16
#define STATE_REGION_BYTES 32
/* A reader skips a type with this bit that it does not know, and refuses any other. */
#define STATE_SKIPPABLE 0x80000000U

/* These numbers are stored. */
enum state_type {
	STATE_REGIONS = 1,
	STATE_HOST_CPUID = 2,
	STATE_CLOCK = 3,
	STATE_PIT = 4,
	STATE_PIC_MASTER = 5,
	STATE_PIC_SLAVE = 6,
	STATE_IOAPIC = 7,
	/* From here on, one for each vCPU. */
	STATE_CPUID = 8,
	STATE_MP = 9,
	STATE_REGS = 10,
	STATE_SREGS = 11,
	STATE_XSAVE = 12,
	STATE_XCRS = 13,
	STATE_DEBUGREGS = 14,
	STATE_LAPIC = 15,
	STATE_TSC = 16,
	STATE_MSRS = 17,
	STATE_NESTED = 18,
	STATE_EVENTS = 19,
	STATE_SSP = 20,
	STATE_TYPE_END
};

/* @data is aligned to 8 bytes and has a size that is right for its type, or is NULL if absent. */
struct state_record {
	const void *data;
	size_t size;
};

struct vm_state;

/**
 * state_parse() - Check the structure of a state file and index its records
 * @bytes: copied
 *
 * The values inside a record are still untrusted: KVM checks those.
 *
 * Return: 0, -EBADMSG for a malformed file, -EPROTONOSUPPORT for one that needs a newer release
 * or another architecture, or -ENOMEM.
 */
int state_parse(const void *bytes, size_t size, struct vm_state **out, struct layerfs_error *err);
void state_free(struct vm_state *state);
DEFINE_CLEANUP(struct vm_state *, state_free)

uint32_t state_vcpu_count(const struct vm_state *state);
/* @vcpu is 0 for a record of the whole machine. */
struct state_record state_get(const struct vm_state *state, enum state_type type, uint32_t vcpu);
const char *state_type_name(enum state_type type);

/* Starts zeroed. Release it with CLEANUP(array_freep). */
typedef ARRAY(uint8_t) state_writer;

/* These two return 0 or -ENOMEM. */
int state_start(state_writer *writer, uint32_t vcpu_count);
int state_put(state_writer *writer, uint32_t type, uint32_t vcpu, const void *data, size_t size);
