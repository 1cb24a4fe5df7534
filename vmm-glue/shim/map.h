/* mmap() of a snapshot's file: flat first, then composed over that. Like mmap(), it sets errno. */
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
