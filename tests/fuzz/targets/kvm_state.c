/* Any bytes as a KVM state file. KVM reads the records that parse, so they must be whole. */
#include "support/bytes.h"
#include "tests/fuzz/fuzz.h"
#include "vmm-glue/kvm/state_file.h"

#define CPUID_LEAF_BYTES 40
#define MSR_BYTES 16

static void make_seeds(void)
{
	static const size_t sizes[STATE_TYPE_END] = {
		0,   32,   48,	48,  112,  520, 520, 520, 48, 4, 144,
		320, 4096, 392, 128, 1024, 24,	24,  128, 64, 8,
	};
	/* One item for the records that count theirs, and the size for the nested state. */
	static const uint8_t payload[4096] = { 1, 0, 0, 0, 128 };

	for (uint32_t vcpus = 1; vcpus <= 2; vcpus++) {
		CLEANUP(array_freep) state_writer file = { 0 };

		require(state_start(&file, vcpus) == 0);
		require(state_put(&file, STATE_SKIPPABLE, 0, payload, 5) == 0);
		for (uint32_t type = STATE_REGIONS; type < STATE_TYPE_END; type++)
			for (uint32_t vcpu = 0; vcpu < (type < STATE_CPUID ? 1 : vcpus); vcpu++)
				require(state_put(&file, type, vcpu, payload, sizes[type]) == 0);
		fuzz_seed(file.items, file.count);
	}
}

static void check_record(enum state_type type, struct state_record record)
{
	static uint8_t copy[STATE_MAX_BYTES / 64];

	if (!record.data)
		return;
	require((uintptr_t)record.data % 8 == 0 && record.size <= sizeof(copy));
	memcpy(copy, record.data, record.size);
	if (type == STATE_CPUID || type == STATE_HOST_CPUID)
		require(8 + load_le(copy, 4) * CPUID_LEAF_BYTES == record.size);
	if (type == STATE_MSRS)
		require(8 + load_le(copy, 4) * MSR_BYTES == record.size);
}

static bool run(const uint8_t *data, size_t len)
{
	CLEANUP(state_freep) struct vm_state *state = NULL;
	struct layerfs_error err;

	if (fuzz_refused(state_parse(data, len, &state, &err), &err))
		return false;
	for (uint32_t vcpu = 0; vcpu < state_vcpu_count(state); vcpu++) {
		require(state_get(state, STATE_REGS, vcpu).data);
		for (uint32_t type = vcpu ? STATE_CPUID : STATE_REGIONS; type < STATE_TYPE_END;
		     type++)
			check_record(type, state_get(state, type, vcpu));
	}
	return true;
}

FUZZ_TARGET(kvm_state)
