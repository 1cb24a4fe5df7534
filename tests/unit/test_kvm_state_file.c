/* The KVM state file's parser, and the comparison of CPUs. Neither needs /dev/kvm. */
#include "support/bytes.h"
#include "tests/fixtures/fixture.h"
#include "vmm-glue/kvm/state_file.h"

/* As state_file.h gives them: a change here breaks every stored VM. */
static const struct {
	uint32_t type, size;
} required[] = {
	{ 1, 32 },    { 2, 8 },	   { 3, 48 },	{ 8, 8 },   { 9, 4 },  { 10, 144 }, { 11, 320 },
	{ 12, 4096 }, { 13, 392 }, { 14, 128 }, { 16, 24 }, { 17, 8 }, { 19, 64 },
};

static const uint8_t zeros[4096];
static struct layerfs_error error;

/* One vCPU, with every record that must be there but those of type @left_out. */
static state_writer smallest_file(uint32_t left_out)
{
	state_writer file = { 0 };

	assert_int_equal(state_start(&file, 1), 0);
	for (size_t i = 0; i < ARRAY_SIZE(required); i++)
		if (required[i].type != left_out)
			assert_int_equal(
				state_put(&file, required[i].type, 0, zeros, required[i].size), 0);
	return file;
}

static int parse(const state_writer *file, size_t size)
{
	CLEANUP(state_freep) struct vm_state *parsed = NULL;

	return state_parse(file->items, size, &parsed, &error);
}

static void records_come_back_and_skippable_ones_are_skipped(void **state)
{
	CLEANUP(array_freep) state_writer file = smallest_file(STATE_MP);
	CLEANUP(state_freep) struct vm_state *parsed = NULL;

	assert_int_equal(state_put(&file, STATE_SKIPPABLE | 77, 9, "later", 5), 0);
	assert_int_equal(state_put(&file, STATE_MP, 0, "abcd", 4), 0);
	assert_ok(state_parse(file.items, file.count, &parsed, &error), &error);
	assert_memory_equal(file.items, "layerkvm\1\0\0\0\x3e\0\0\0\1\0\0\0\0\0\0\0", 24);
	assert_memory_equal(file.items + file.count - 24,
			    "\x9\0\0\0\0\0\0\0\4\0\0\0\0\0\0\0abcd\0\0\0", 24);
	assert_int_equal(state_vcpu_count(parsed), 1);
	assert_int_equal(state_get(parsed, STATE_MP, 0).size, 4);
	assert_memory_equal(state_get(parsed, STATE_MP, 0).data, "abcd", 4);
	assert_null(state_get(parsed, STATE_PIT, 0).data);
}

static void bad_field_is_rejected_with_its_cause(void **state)
{
	static const struct {
		size_t at, width;
		uint64_t value;
		int code;
		const char *words;
	} cases[] = {
		{ 0, 1, 'L', -EBADMSG, "not a KVM state file" },
		{ 8, 4, 2, -EPROTONOSUPPORT, "format 2, but this release reads format 1" },
		{ 12, 4, 183, -EPROTONOSUPPORT, "ELF machine 183" },
		{ 16, 4, 0, -EBADMSG, "0 vCPUs" },
		{ 16, 4, 1025, -EBADMSG, "1025 vCPUs" },
		{ 16, 4, 2, -EBADMSG, "CPUID: a record is missing" },
		{ 20, 4, 1, -EPROTONOSUPPORT, "flags 0x1" },
		{ 24, 4, 0, -EPROTONOSUPPORT, "record type 0" },
		{ 24, 4, STATE_TYPE_END, -EPROTONOSUPPORT, "is unknown to this release" },
		{ 28, 4, 1, -EBADMSG, "regions: there is no vCPU 1" },
		{ 32, 8, UINT64_MAX, -EBADMSG, "the record at byte 24 is truncated" },
		{ 32, 8, 0, -EBADMSG, "regions: the record cannot have 0 bytes" },
		{ 32, 8, 40, -EBADMSG, "regions: the record cannot have 40 bytes" },
		{ 72, 4, STATE_REGIONS, -EBADMSG, "regions: the record appears twice" },
		/* A count that would send KVM past the end of the record. */
		{ 88, 4, 1, -EBADMSG, "host CPUID: the record cannot have 8 bytes" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		CLEANUP(array_freep) state_writer file = smallest_file(0);

		store_le(file.items + cases[i].at, cases[i].width, cases[i].value);
		assert_refused(parse(&file, file.count), cases[i].code, &error, cases[i].words);
	}
}

static void incomplete_file_is_rejected(void **state)
{
	CLEANUP(array_freep) state_writer whole = smallest_file(0);

	for (size_t size = 0; size < whole.count; size++)
		assert_int_equal(parse(&whole, size), -EBADMSG);
	for (size_t i = 0; i < ARRAY_SIZE(required); i++) {
		CLEANUP(array_freep) state_writer file = smallest_file(required[i].type);

		assert_refused(parse(&file, file.count), -EBADMSG, &error, "a record is missing");
	}
}

#ifdef __x86_64__
#include "vmm-glue/kvm/x86_cpuid.h"

enum {
	VENDOR,
	FEATURES,
	XSAVE,
	XSAVE_AVX,
	ADDRESSES
};

static void describe_cpu(union cpuid_table *cpu)
{
	const struct kvm_cpuid_entry2 leaves[] = {
		[VENDOR] = { .function = 0, .ebx = 'A' },
		[FEATURES] = { .function = 7, .flags = 1, .ebx = 1 << 5 | 1 << 16 | 1 << 22 },
		[XSAVE] = { .function = 0xd, .flags = 1, .eax = 7 },
		[XSAVE_AVX] = { .function = 0xd, .index = 2, .flags = 1, .ebx = 576 },
		[ADDRESSES] = { .function = 0x80000008, .eax = 46 },
	};

	cpu->head.nent = ARRAY_SIZE(leaves);
	memcpy(cpu->head.entries, leaves, sizeof(leaves));
}

static void host_must_have_what_the_guest_could_use(void **state)
{
	union cpuid_table guest, source, host;
	struct kvm_cpuid_entry2 *ours = host.head.entries;

#define compare() cpuid_check(&guest.head, &source.head, &host.head, &error)
	describe_cpu(&guest);
	describe_cpu(&source);
	describe_cpu(&host);
	assert_ok(compare(), &error);

	ours[FEATURES].ebx = 0;
	assert_refused(compare(), -ENOTSUP, &error, ": avx2, avx512f, CPUID 0x7.0 EBX bit 22;");
	/* One it was never shown, and two that its first host did not have either. */
	guest.head.entries[FEATURES].ebx &= ~(1 << 5);
	source.head.entries[FEATURES].ebx = 1 << 5;
	assert_ok(compare(), &error);

	ours[XSAVE_AVX].ebx = 640;
	assert_refused(compare(), -ENOTSUP, &error, "XSAVE component 2");
	ours[ADDRESSES].eax = 39;
	assert_refused(compare(), -ENOTSUP, &error, "46 physical address bits");
	ours[VENDOR].ebx = 'B';
	assert_refused(compare(), -ENOTSUP, &error, "by A, and this host's is by B");
}
#else
static void host_must_have_what_the_guest_could_use(void **state)
{
	skip_optional("CPUID is x86's");
}
#endif

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(records_come_back_and_skippable_ones_are_skipped),
		cmocka_unit_test(bad_field_is_rejected_with_its_cause),
		cmocka_unit_test(incomplete_file_is_rejected),
		cmocka_unit_test(host_must_have_what_the_guest_could_use),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
