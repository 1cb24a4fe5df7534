#include "vmm-glue/kvm/state_file.h"

#include <elf.h>

#include "support/bytes.h"
#include "support/error.h"

#define MAGIC "layerkvm"
#define MAGIC_BYTES (sizeof(MAGIC) - 1)
#define ALIGNMENT 8

struct vm_state {
	uint8_t *bytes;
	size_t size;
	uint32_t vcpu_count;
	struct state_record records[][STATE_TYPE_END];
};

#define COUNTED(bytes, most) .fixed = 8, .item = (bytes), .max_items = (most), .counted = true
#define AT_LEAST(bytes) .fixed = (bytes), .item = 1, .max_items = 64 * KIB - (bytes)

/* A payload is @fixed bytes, then up to @max_items items of @item bytes. */
static const struct shape {
	const char *name;
	uint32_t fixed, item, max_items;
	bool counted; /* its first 32 bits tell KVM how many items to read */
	bool optional;
} shapes[STATE_TYPE_END] = {
	[STATE_REGIONS] = { "regions", .fixed = STATE_REGION_BYTES, .item = STATE_REGION_BYTES,
			    .max_items = STATE_MAX_REGIONS - 1 },
	[STATE_HOST_CPUID] = { "host CPUID", COUNTED(40, STATE_MAX_CPUID_LEAVES) },
	[STATE_CLOCK] = { "clock", .fixed = 48 },
	[STATE_PIT] = { "PIT", .fixed = 112, .optional = true },
	[STATE_PIC_MASTER] = { "first PIC", .fixed = 520, .optional = true },
	[STATE_PIC_SLAVE] = { "second PIC", .fixed = 520, .optional = true },
	[STATE_IOAPIC] = { "I/O APIC", .fixed = 520, .optional = true },
	[STATE_CPUID] = { "CPUID", COUNTED(40, STATE_MAX_CPUID_LEAVES) },
	[STATE_MP] = { "run state", .fixed = 4 },
	[STATE_REGS] = { "general registers", .fixed = 144 },
	[STATE_SREGS] = { "system registers", .fixed = 320 },
	[STATE_XSAVE] = { "vector registers", AT_LEAST(4096) },
	[STATE_XCRS] = { "extended control registers", .fixed = 392 },
	[STATE_DEBUGREGS] = { "debug registers", .fixed = 128 },
	[STATE_LAPIC] = { "local APIC", .fixed = 1024, .optional = true },
	[STATE_TSC] = { "TSC", .fixed = 24 },
	[STATE_MSRS] = { "MSRs", COUNTED(16, STATE_MAX_MSRS) },
	[STATE_NESTED] = { "nested state", AT_LEAST(128), .optional = true },
	[STATE_EVENTS] = { "pending events", .fixed = 64 },
	[STATE_SSP] = { "shadow stack pointer", .fixed = 8, .optional = true },
};

static uint32_t load_u32(const uint8_t *bytes)
{
	return (uint32_t)load_le(bytes, 4);
}

static size_t padded(size_t size)
{
	return (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

static uint32_t owners_of(const struct vm_state *state, uint32_t type)
{
	return type >= STATE_CPUID ? state->vcpu_count : 1;
}

static bool size_fits(uint32_t type, const uint8_t *data, size_t size)
{
	const struct shape *shape = &shapes[type];
	size_t items;

	if (size < shape->fixed || !shape->item)
		return size == shape->fixed;
	items = (size - shape->fixed) / shape->item;
	if (items > shape->max_items || shape->fixed + items * shape->item != size)
		return false;
	/* struct kvm_nested_state tells KVM its own size. */
	if (type == STATE_NESTED)
		return load_u32(data + 4) == size;
	return !shape->counted || load_u32(data) == items;
}

static int index_record(struct vm_state *state, const uint8_t *header, size_t size,
			struct layerfs_error *err)
{
	const uint8_t *data = header + STATE_RECORD_HEADER_BYTES;
	uint32_t type = load_u32(header);
	uint32_t vcpu = load_u32(header + 4);

	if (type & STATE_SKIPPABLE)
		return 0;
	if (type == 0 || type >= STATE_TYPE_END)
		return error_set(err, -EPROTONOSUPPORT,
				 "record type %u is unknown to this release; upgrade layerfs",
				 type);
	if (vcpu >= owners_of(state, type))
		return error_set(err, -EBADMSG, "%s: there is no vCPU %u for the record",
				 shapes[type].name, vcpu);
	if (state->records[vcpu][type].data)
		return error_set(err, -EBADMSG, "%s: the record appears twice", shapes[type].name);
	if (!size_fits(type, data, size))
		return error_set(err, -EBADMSG, "%s: the record cannot have %zu bytes",
				 shapes[type].name, size);

	state->records[vcpu][type] = (struct state_record){ data, size };
	return 0;
}

static int index_records(struct vm_state *state, struct layerfs_error *err)
{
	for (size_t at = STATE_HEADER_BYTES; at < state->size;) {
		const uint8_t *header = state->bytes + at;
		size_t left = state->size - at;
		uint64_t size;
		int ret;

		if (left < STATE_RECORD_HEADER_BYTES)
			return error_set(err, -EBADMSG, "the record at byte %zu is truncated", at);
		size = load_le(header + 8, 8);
		if (size > left || padded(size) > left - STATE_RECORD_HEADER_BYTES)
			return error_set(err, -EBADMSG, "the record at byte %zu is truncated", at);
		ret = index_record(state, header, size, err);
		if (ret < 0)
			return ret;
		at += STATE_RECORD_HEADER_BYTES + padded(size);
	}
	return 0;
}

static int check_complete(const struct vm_state *state, struct layerfs_error *err)
{
	for (uint32_t type = 1; type < STATE_TYPE_END; type++)
		for (uint32_t vcpu = 0; vcpu < owners_of(state, type); vcpu++)
			if (!shapes[type].optional && !state->records[vcpu][type].data)
				return error_set(err, -EBADMSG, "%s: a record is missing",
						 shapes[type].name);
	return 0;
}

static int parse_header(const uint8_t *bytes, size_t size, uint32_t *vcpu_count,
			struct layerfs_error *err)
{
	if (size < STATE_HEADER_BYTES || memcmp(bytes, MAGIC, MAGIC_BYTES) != 0)
		return error_set(err, -EBADMSG, "not a KVM state file");
	if (load_u32(bytes + 8) != STATE_VERSION)
		return error_set(err, -EPROTONOSUPPORT,
				 "format %u, but this release reads format %u; upgrade layerfs",
				 load_u32(bytes + 8), STATE_VERSION);
	if (load_u32(bytes + 12) != EM_X86_64)
		return error_set(err, -EPROTONOSUPPORT, "made on ELF machine %u, not on x86-64",
				 load_u32(bytes + 12));
	if (load_u32(bytes + 20) != 0)
		return error_set(err, -EPROTONOSUPPORT,
				 "flags %#x are unknown to this release; upgrade layerfs",
				 load_u32(bytes + 20));
	if (size > STATE_MAX_BYTES)
		return error_set(err, -EBADMSG, "%zu bytes; the limit is %zu", size,
				 STATE_MAX_BYTES);

	*vcpu_count = load_u32(bytes + 16);
	if (*vcpu_count == 0 || *vcpu_count > STATE_MAX_VCPUS)
		return error_set(err, -EBADMSG, "%u vCPUs; a VM has 1 to %u", *vcpu_count,
				 STATE_MAX_VCPUS);
	return 0;
}

int state_parse(const void *bytes, size_t size, struct vm_state **out, struct layerfs_error *err)
{
	CLEANUP(state_freep) struct vm_state *state = NULL;
	uint32_t vcpu_count;
	int ret = parse_header(bytes, size, &vcpu_count, err);

	if (ret < 0)
		return ret;
	state = calloc(1, sizeof(*state) + vcpu_count * sizeof(state->records[0]));
	if (!state)
		return error_no_memory(err);
	state->bytes = malloc(size);
	if (!state->bytes)
		return error_no_memory(err); /* NOLINT(clang-analyzer-unix.Malloc) */
	memcpy(state->bytes, bytes, size);
	state->size = size;
	state->vcpu_count = vcpu_count;

	ret = index_records(state, err);
	if (ret == 0)
		ret = check_complete(state, err);
	if (ret == 0)
		*out = TAKE_PTR(state);
	return ret; /* NOLINT(clang-analyzer-unix.Malloc) */
}

void state_free(struct vm_state *state)
{
	if (state)
		free(state->bytes);
	free(state);
}

uint32_t state_vcpu_count(const struct vm_state *state)
{
	return state->vcpu_count;
}

struct state_record state_get(const struct vm_state *state, enum state_type type, uint32_t vcpu)
{
	return state->records[vcpu][type];
}

const char *state_type_name(enum state_type type)
{
	return shapes[type].name;
}

static uint8_t *append_zeros(state_writer *writer, size_t size)
{
	if (array_reserve(writer, size) < 0)
		return NULL;
	writer->count += size;
	return memset(writer->items + writer->count - size, 0, size);
}

int state_start(state_writer *writer, uint32_t vcpu_count)
{
	uint8_t *header = append_zeros(writer, STATE_HEADER_BYTES);

	if (!header)
		return -ENOMEM;
	memcpy(header, MAGIC, MAGIC_BYTES);
	store_le(header + 8, 4, STATE_VERSION);
	store_le(header + 12, 4, EM_X86_64);
	store_le(header + 16, 4, vcpu_count);
	return 0;
}

int state_put(state_writer *writer, uint32_t type, uint32_t vcpu, const void *data, size_t size)
{
	uint8_t *header = append_zeros(writer, STATE_RECORD_HEADER_BYTES + padded(size));

	if (!header)
		return -ENOMEM;
	store_le(header, 4, type);
	store_le(header + 4, 4, vcpu);
	store_le(header + 8, 8, size);
	memcpy(header + STATE_RECORD_HEADER_BYTES, data, size);
	return 0;
}
