/* Which pages to read from memory that has no parent. */
#pragma once

#include <sys/types.h>

#include "vmm-glue/compose/page_set.h"

/*
 * Adds those of @range, which starts at @address, that are not known to be zeros. Reading a hole
 * would allocate it.
 */
int process_populated_pages(pid_t pid, uint64_t address, struct page_range range, page_set *pages,
			    struct layerfs_error *err);
