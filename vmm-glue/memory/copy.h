/* The copy that a capture in two steps makes of the written pages. It needs the lock. */
#pragma once

#include "vmm-glue/memory/state.h"

/* Written pages, packed. Release them with munmap(). */
struct packed_pages {
	uint8_t *bytes;
	size_t len;
};

/*
 * Copies the written pages, and has all of @changes fall back to their present bytes. Returns 1,
 * or 0 without doing either if they are too scattered for the budget of mappings.
 */
int memory_copy_changes(struct layerfs_memory *memory, const struct changes *changes,
			const run_list *runs, struct packed_pages *copy, struct layerfs_error *err);
