#include "vmm-glue/compose/anchor.h"

#include <errno.h>
#include <stdatomic.h>

/* Spells out the offsets of an anchor's pages. */
#define OFFSETS(start, end, offset)                                                                \
	{                                                                                          \
		(uint64_t) ANCHOR_START << ANCHOR_SHIFT | (start),                                 \
			(uint64_t)ANCHOR_END << ANCHOR_SHIFT | (end),                              \
			(uint64_t)ANCHOR_OFFSET << ANCHOR_SHIFT | (offset)                         \
	}

void *anchor_create(int flat_fd, uint64_t start, uint64_t end, uint64_t offset)
{
	static atomic_uint made;
	const uint64_t offsets[ANCHOR_PAGES] = OFFSETS(start, end, offset);
	uint8_t *anchor = kernel_mmap(pointer_to(ANCHOR_AREA + made++ * ANCHOR_BYTES), ANCHOR_BYTES,
				      PROT_NONE, MAP_PRIVATE, flat_fd, offsets[0]);

	if (anchor == MAP_FAILED)
		return NULL;
	for (size_t i = 1; i < ANCHOR_PAGES; i++) {
		if (kernel_mmap(anchor + i * PAGE_BYTES, PAGE_BYTES, PROT_NONE,
				MAP_PRIVATE | MAP_FIXED, flat_fd, offsets[i]) == MAP_FAILED) {
			anchor_free(anchor);
			return NULL;
		}
	}
	return anchor;
}

void anchor_free(void *anchor)
{
	int saved = errno;

	if (anchor)
		kernel_munmap(anchor, ANCHOR_BYTES);
	errno = saved;
}

int anchor_list_page(call_list *calls, uint64_t address, int placement, int flat_fd,
		     uint64_t offset)
{
	return array_push(calls, (struct system_call){ SYS_mmap,
						       { address, PAGE_BYTES, PROT_NONE,
							 (uint64_t)(MAP_PRIVATE | placement),
							 (uint64_t)flat_fd, offset } });
}

int anchor_list(call_list *calls, uint64_t address, int flat_fd, uint64_t start, uint64_t end,
		uint64_t offset)
{
	const uint64_t offsets[ANCHOR_PAGES] = OFFSETS(start, end, offset);
	int ret = 0;

	for (size_t i = 0; ret == 0 && i < ANCHOR_PAGES; i++)
		ret = anchor_list_page(calls, address + i * PAGE_BYTES, MAP_FIXED_NOREPLACE,
				       flat_fd, offsets[i]);
	return ret;
}
