/*
 * Ends a VM that KVM would keep on a bad page for ever.
 *
 * Where it can halt a vCPU, the KVM of all but the newest kernels hands a failed fault to a kernel
 * thread, drops that thread's error too, and lets the guest try again. The mount sees the two fail
 * on one page in turns, and sends the SIGBUS that any other fault would have raised.
 */
#pragma once

#include <linux/fuse.h>
#include <stdbool.h>

#include <layerfs/common.h>

/*
 * Call it before answering a read of the page at @offset that has failed with @cause. True if the
 * read is such a retry, which the log need not repeat. Thread-safe.
 */
bool stuck_vcpu_note_failure(const struct fuse_in_header *request, uint64_t offset,
			     const struct layerfs_error *cause);
