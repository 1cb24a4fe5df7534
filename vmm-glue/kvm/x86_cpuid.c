#include "vmm-glue/kvm/x86_cpuid.h"

#include <asm/kvm_para.h>
#include <string.h>

#include "vmm-glue/kvm/vm.h"

#define CPUID_KVM_SIGNATURE 0x4b4d564b /* "KVMK" */
#define LEAF_XSAVE 0xd
#define LEAF_ADDRESS_SIZES 0x80000008

enum cpuid_register {
	EAX,
	EBX,
	ECX,
	EDX
};

/* The words in which each bit is a feature, with the names of those that hosts differ in. */
static const struct feature_word {
	uint32_t function, index;
	enum cpuid_register reg;
	const char *names[32];
} feature_words[] = {
	/* clang-format off */
	{ 1, 0, ECX, { [0] = "sse3", [1] = "pclmulqdq", [5] = "vmx", [9] = "ssse3", [12] = "fma",
		       [13] = "cx16", [17] = "pcid", [19] = "sse4_1", [20] = "sse4_2",
		       [21] = "x2apic", [22] = "movbe", [23] = "popcnt", [24] = "tsc_deadline_timer",
		       [25] = "aes", [26] = "xsave", [28] = "avx", [29] = "f16c", [30] = "rdrand" } },
	{ 1, 0, EDX, { NULL } },
	{ 7, 0, EBX, { [0] = "fsgsbase", [3] = "bmi1", [4] = "hle", [5] = "avx2", [7] = "smep",
		       [8] = "bmi2", [9] = "erms", [10] = "invpcid", [11] = "rtm", [14] = "mpx",
		       [16] = "avx512f", [17] = "avx512dq", [18] = "rdseed", [19] = "adx",
		       [20] = "smap", [21] = "avx512ifma", [23] = "clflushopt", [24] = "clwb",
		       [26] = "avx512pf", [27] = "avx512er", [28] = "avx512cd", [29] = "sha_ni",
		       [30] = "avx512bw", [31] = "avx512vl" } },
	{ 7, 0, ECX, { [1] = "avx512vbmi", [2] = "umip", [3] = "pku", [5] = "waitpkg",
		       [6] = "avx512_vbmi2", [7] = "shstk", [8] = "gfni", [9] = "vaes",
		       [10] = "vpclmulqdq", [11] = "avx512_vnni", [16] = "la57", [22] = "rdpid" } },
	{ 7, 0, EDX, { [4] = "fsrm", [10] = "md_clear", [14] = "serialize", [20] = "ibt",
		       [22] = "amx_bf16", [23] = "avx512_fp16", [24] = "amx_tile",
		       [25] = "amx_int8", [26] = "spec_ctrl", [31] = "ssbd" } },
	{ 7, 1, EAX, { [4] = "avx_vnni", [5] = "avx512_bf16" } },
	{ 7, 1, EDX, { [19] = "avx10" } },
	{ 7, 2, EDX, { NULL } },
	{ LEAF_XSAVE, 0, EAX, { [2] = "AVX state", [5] = "AVX-512 mask state",
				[6] = "AVX-512 upper state", [7] = "AVX-512 high state",
				[9] = "PKRU state", [17] = "AMX config state", [18] = "AMX state" } },
	{ LEAF_XSAVE, 0, EDX, { NULL } },
	{ LEAF_XSAVE, 1, EAX, { [0] = "xsaveopt", [1] = "xsavec", [3] = "xsaves" } },
	{ LEAF_XSAVE, 1, ECX, { NULL } },
	{ KVM_CPUID_FEATURES, 0, EAX, { [3] = "kvmclock" } },
	{ 0x80000001, 0, ECX, { [2] = "svm", [5] = "abm", [6] = "sse4a" } },
	{ 0x80000001, 0, EDX, { [20] = "nx", [26] = "pdpe1gb", [27] = "rdtscp" } },
	{ 0x80000007, 0, EDX, { [8] = "invtsc" } },
	{ LEAF_ADDRESS_SIZES, 0, EBX, { [0] = "clzero", [12] = "ibpb", [14] = "ibrs" } },
	{ 0x80000021, 0, EAX, { NULL } },
	/* clang-format on */
};

size_t cpuid_bytes(const struct kvm_cpuid2 *cpuid)
{
	return sizeof(*cpuid) + cpuid->nent * sizeof(cpuid->entries[0]);
}

const struct kvm_cpuid_entry2 *cpuid_leaf(const struct kvm_cpuid2 *cpuid, uint32_t function,
					  uint32_t index)
{
	static const struct kvm_cpuid_entry2 absent;

	for (uint32_t i = 0; i < cpuid->nent; i++) {
		const struct kvm_cpuid_entry2 *leaf = &cpuid->entries[i];

		if (leaf->function == function &&
		    (leaf->index == index || !(leaf->flags & KVM_CPUID_FLAG_SIGNIFCANT_INDEX)))
			return leaf;
	}
	return &absent;
}

bool cpuid_is_kvm_features(const struct kvm_cpuid2 *cpuid, const struct kvm_cpuid_entry2 *leaf)
{
	/* Behind another hypervisor's leaves, KVM's own start some multiple of 0x100 further on. */
	return (leaf->function & ~0xff00U) == KVM_CPUID_FEATURES &&
	       cpuid_leaf(cpuid, leaf->function - 1, 0)->ebx == CPUID_KVM_SIGNATURE;
}

int cpuid_of_host(int kvm_fd, const struct kvm_cpuid2 **cpuid, struct layerfs_error *err)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	static union cpuid_table host;
	static bool known;

	LOCK_SCOPE(&lock);
	if (!known) {
		host.head.nent = STATE_MAX_CPUID_LEAVES;
		if (ioctl(kvm_fd, KVM_GET_SUPPORTED_CPUID, &host) < 0)
			return error_errno(err, "cannot ask KVM for the host's CPU features");
		known = true;
	}
	*cpuid = &host.head;
	return 0;
}

static uint32_t word_of(const struct kvm_cpuid2 *cpuid, const struct feature_word *word)
{
	const struct kvm_cpuid_entry2 *leaf = cpuid_leaf(cpuid, word->function, word->index);
	const uint32_t values[] = { leaf->eax, leaf->ebx, leaf->ecx, leaf->edx };

	return values[word->reg];
}

static void append_name(char *list, size_t size, const struct feature_word *word, int bit)
{
	size_t used = strlen(list);
	const char *comma = used ? ", " : "";

	if (word->names[bit])
		snprintf(list + used, size - used, "%s%s", comma, word->names[bit]);
	else
		snprintf(list + used, size - used, "%sCPUID %#x.%u E%cX bit %d", comma,
			 word->function, word->index, "ABCD"[word->reg], bit);
}

static int check_features(const struct kvm_cpuid2 *guest, const struct kvm_cpuid2 *source,
			  const struct kvm_cpuid2 *host, struct layerfs_error *err)
{
	char list[512] = "";

	for (size_t i = 0; i < ARRAY_SIZE(feature_words); i++) {
		const struct feature_word *word = &feature_words[i];
		uint32_t lacking = word_of(guest, word) & word_of(source, word);

		for (lacking &= ~word_of(host, word); lacking; lacking &= lacking - 1)
			append_name(list, sizeof(list), word, __builtin_ctz(lacking));
	}
	if (list[0])
		return error_set(err, -ENOTSUP,
				 "this host's CPU lacks what the guest uses: %s; restore it on a "
				 "host that has that, or boot the guest with a narrower CPUID",
				 list);
	return 0;
}

static void vendor_of(const struct kvm_cpuid2 *cpuid, char name[13])
{
	const struct kvm_cpuid_entry2 *leaf = cpuid_leaf(cpuid, 0, 0);

	memcpy(name, (const uint32_t[]){ leaf->ebx, leaf->edx, leaf->ecx }, 12);
	name[12] = '\0';
}

/* KVM hands out vector registers at the offsets of the host's own processor. */
static int check_xsave_layout(const struct kvm_cpuid2 *guest, const struct kvm_cpuid2 *source,
			      const struct kvm_cpuid2 *host, struct layerfs_error *err)
{
	uint32_t used = cpuid_leaf(guest, LEAF_XSAVE, 0)->eax;

	used &= cpuid_leaf(source, LEAF_XSAVE, 0)->eax;
	for (uint32_t part = 2; part < 32; part++)
		if (used >> part & 1 && cpuid_leaf(source, LEAF_XSAVE, part)->ebx !=
						cpuid_leaf(host, LEAF_XSAVE, part)->ebx)
			return error_set(err, -ENOTSUP,
					 "this host's CPU lays out XSAVE component %u differently "
					 "from the guest's; restore it on the same kind of CPU",
					 part);
	return 0;
}

static uint32_t address_bits(const struct kvm_cpuid2 *cpuid)
{
	return cpuid_leaf(cpuid, LEAF_ADDRESS_SIZES, 0)->eax & 0xff;
}

int cpuid_check(const struct kvm_cpuid2 *guest, const struct kvm_cpuid2 *source,
		const struct kvm_cpuid2 *host, struct layerfs_error *err)
{
	uint32_t bits = MIN(address_bits(guest), address_bits(source));
	char theirs[13], ours[13];
	int ret;

	vendor_of(source, theirs);
	vendor_of(host, ours);
	if (strcmp(theirs, ours) != 0)
		return error_set(err, -ENOTSUP,
				 "the guest ran on a CPU by %s, and this host's is by %s", theirs,
				 ours);
	if (bits > address_bits(host))
		return error_set(err, -ENOTSUP,
				 "the guest has %u physical address bits, and this host's CPU %u",
				 bits, address_bits(host));
	ret = check_features(guest, source, host, err);
	return ret < 0 ? ret : check_xsave_layout(guest, source, host, err);
}

static void set_apic_id(struct kvm_cpuid_entry2 *leaf, uint32_t id)
{
	if (leaf->function == 1)
		leaf->ebx = (leaf->ebx & 0xffffff) | id << 24;
	else if (leaf->function == 0xb || leaf->function == 0x1f)
		leaf->edx = id;
}

int layerfs_vcpu_set_cpuid(struct layerfs_vcpu *vcpu, const struct kvm_cpuid2 *cpuid,
			   struct layerfs_error *error)
{
	uint32_t hidden = 1U << KVM_FEATURE_ASYNC_PF | 1U << KVM_FEATURE_ASYNC_PF_VMEXIT |
			  1U << KVM_FEATURE_ASYNC_PF_INT;
	const struct kvm_cpuid2 *wanted = cpuid;
	union cpuid_table table;
	int ret = cpuid ? 0 : cpuid_of_host(vcpu->vm->kvm_fd, &wanted, error);

	if (ret < 0)
		return ret;
	if (wanted->nent > STATE_MAX_CPUID_LEAVES)
		return error_set(error, -E2BIG, "vCPU %u: %u CPUID leaves; the limit is %u",
				 vcpu->index, wanted->nent, STATE_MAX_CPUID_LEAVES);
	/* KVM cannot wake a vCPU that it has not seen halt. */
	if (vcpu->vm->halts_in_guest)
		hidden |= 1U << KVM_FEATURE_PV_UNHALT;

	memcpy(&table, wanted, cpuid_bytes(wanted));
	for (uint32_t i = 0; i < table.head.nent; i++) {
		struct kvm_cpuid_entry2 *leaf = &table.head.entries[i];

		if (cpuid_is_kvm_features(wanted, leaf))
			leaf->eax &= ~hidden;
		if (!cpuid)
			set_apic_id(leaf, vcpu->index);
	}
	if (ioctl(vcpu->fd, KVM_SET_CPUID2, &table) < 0)
		return error_errno(error, "vCPU %u: cannot set its CPUID", vcpu->index);
	return 0;
}
