/* What a processor offers, and whether that is enough for a guest that ran on another. */
#pragma once

#include <linux/kvm.h>

#include "vmm-glue/kvm/state_file.h"

/* A struct kvm_cpuid2 with room for every leaf. */
union cpuid_table {
	struct kvm_cpuid2 head;
	uint8_t room[sizeof(struct kvm_cpuid2) +
		     STATE_MAX_CPUID_LEAVES * sizeof(struct kvm_cpuid_entry2)];
};

size_t cpuid_bytes(const struct kvm_cpuid2 *cpuid);

/* A leaf that the table lacks reads as zeros. */
const struct kvm_cpuid_entry2 *cpuid_leaf(const struct kvm_cpuid2 *cpuid, uint32_t function,
					  uint32_t index);

/* Whether @leaf, of @cpuid, lists KVM's paravirtual features. */
bool cpuid_is_kvm_features(const struct kvm_cpuid2 *cpuid, const struct kvm_cpuid_entry2 *leaf);

/* What KVM can offer a guest here. Asked once in a process, since that takes half a millisecond. */
int cpuid_of_host(int kvm_fd, const struct kvm_cpuid2 **cpuid, struct layerfs_error *err);

/*
 * A guest may use what it was shown in @guest and what its first host, @source, really had.
 * Returns -ENOTSUP, and names the features, if @host lacks any of that.
 */
int cpuid_check(const struct kvm_cpuid2 *guest, const struct kvm_cpuid2 *source,
		const struct kvm_cpuid2 *host, struct layerfs_error *err);
