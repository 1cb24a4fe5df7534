/*
 * What tells a composed range from outside. Its pieces name layers or nothing, so it keeps an
 * anchor: three PROT_NONE pages of its flat file, side by side, anywhere in the address space. They
 * hold the lease and name the snapshot, and their file offsets, far past any file's end, spell out
 * the range's start, its end and its offset in the file.
 */
#pragma once

#include "vmm-glue/compose/kernel.h"

#define ANCHOR_PAGES 3
#define ANCHOR_BYTES (ANCHOR_PAGES * PAGE_BYTES)
/* Far from the heap and from other mappings, where no program has made a gap that it means to fill.
 */
#define ANCHOR_AREA ((uint64_t)0x20 << 40)
#define ANCHOR_SHIFT 60
#define ANCHOR_VALUE_MASK (((uint64_t)1 << ANCHOR_SHIFT) - 1)

/* Above ANCHOR_SHIFT in the offset of each page, in their order. */
enum anchor_field {
	ANCHOR_START = 1,
	ANCHOR_END,
	ANCHOR_OFFSET,
};

/* NULL and errno on failure. */
void *anchor_create(int flat_fd, uint64_t start, uint64_t end, uint64_t offset);
/* @anchor may be NULL. */
void anchor_free(void *anchor);

/* The same as calls for another process, or one page of it. These return 0 or -ENOMEM. */
int anchor_list(call_list *calls, uint64_t address, int flat_fd, uint64_t start, uint64_t end,
		uint64_t offset);
int anchor_list_page(call_list *calls, uint64_t address, int placement, int flat_fd,
		     uint64_t offset);
