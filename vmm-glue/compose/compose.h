/* Maps a plan, privately, over whatever is there. It opens one file at a time. */
#pragma once

#include "vmm-glue/compose/kernel.h"
#include "vmm-glue/compose/plan.h"

struct composition {
	uint64_t origin; /* the address that page 0 has, or would have */
	int prot;
	int flags;	 /* for mmap(), beside MAP_PRIVATE and MAP_FIXED */
	unsigned advice; /* a bit for each MADV_ value to give */
	/*
	 * KVM leaves a fault that starts readahead to a worker, which makes the page private even
	 * for a read. So files get MADV_RANDOM. The mount still reads ahead of a sequential reader.
	 */
	bool under_kvm;
	const struct plan *plan;
	const struct snapshot_file *file; /* may be NULL if @plan is all zeros */
	/*
	 * Map nothing that a later step replaces. It takes twice the calls, but a failure then
	 * leaves each page either as it was or as the plan has it.
	 */
	bool piecewise;
	/* For another process: the calls go here, not to the kernel. It has source i open as
	 * fds[i]. */
	call_list *calls;
	const int *fds;
};

/* After a failure, @pages may hold anything. */
int compose_pages(const struct composition *composition, const page_set *pages,
		  struct layerfs_error *err);
int compose_range(const struct composition *composition, struct page_range range,
		  struct layerfs_error *err);
/* What serves when composing fails: one mapping of the flat file, or of zeros if there is none. */
int compose_flat(const struct composition *composition, struct page_range range,
		 struct layerfs_error *err);
/* Anonymous zeros that never become huge pages. Returns 0 or a negative errno. */
int compose_zeros(const struct composition *composition, struct page_range range);
