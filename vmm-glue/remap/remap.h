/*
 * Composes a range of another process's memory while that process lives on. It stops the process
 * for a few hundred mappings at a time, and replaces only pages that it finds, within that stop, to
 * have the new mapping's bytes. So whichever step is the last, no byte has changed.
 */
#pragma once

#include "vmm-glue/compose/plan.h"

struct remap {
	pid_t pid;
	uint64_t origin; /* the address that page 0 has, or would have */
	struct page_range range;
	const struct snapshot_file *from; /* what is mapped there; NULL for anonymous memory */
	/* For a park, a capture of the range, which is mapped anew. NULL composes @from. */
	const struct snapshot_file *to;
	bool paused; /* by its VMM, so that no device writes to it */
};

/*
 * Returns a descriptor that keeps other remaps of @pid waiting. Take it before looking at the
 * mappings, and before pausing the guest.
 */
int remap_take_turn(pid_t pid, bool waits, struct layerfs_error *err);
/* The @count parts differ only in where they are. -EBUSY if a device may be writing to them. */
int remap_process(const struct remap *parts, size_t count, struct layerfs_error *err);
/* Fails where a park would, for lack of a right or because of a device. */
int remap_check(const struct remap *parts, size_t count, struct layerfs_error *err);
