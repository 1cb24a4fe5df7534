/*
 * mmap() of a snapshot's file: flat first, then composed over that. Like mmap(), it sets errno.
 *
 * munmap(), mprotect(), mremap() and madvise() then behave as on the flat file, if they go through
 * libc; MADV_HUGEPAGE has no effect. The shim needs libc alone, and stays within the seccomp
 * filters of QEMU and Cloud Hypervisor: only to map a snapshot's file, or to grow that mapping,
 * does it call readlink(), fstat() and statfs().
 *
 * The mapping stays flat without /proc, through a bind mount of a part of the mount, and for
 * images/ and layers/. A program built with AddressSanitizer needs
 * ASAN_OPTIONS=verify_asan_link_order=0.
 */
#pragma once

#include "vmm-glue/compose/kernel.h"
#include "vmm-glue/shim/table.h"

/* The arguments of mmap(), but for the descriptor. */
struct map_request {
	void *address;
	size_t len;
	int prot, flags;
	uint64_t offset;
};

static inline struct page_range pages_at(const void *address, size_t len)
{
	return (struct page_range){ (uintptr_t)address / PAGE_BYTES, pages_in(len) };
}

static inline bool is_page_aligned(const void *address)
{
	return (uintptr_t)address % PAGE_BYTES == 0;
}

/* The file behind @fd, opened anew and read-only; NULL if it is not a snapshot's. */
struct snapshot_file *shim_reopen(int fd);
/* Maps @file composed, or else flat. */
void *shim_map(const struct snapshot_file *file, const struct map_request *request);
