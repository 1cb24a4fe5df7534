/* A guest's changed pages, copied out so that they hold still while they are stored. */
#pragma once

#include "layers/store/store.h"
#include "vmm-glue/capture/watch.h"

/* Zeroed, it is empty. Release it with page_copy_free(). */
struct page_copy {
	struct watch watch; /* may be begun before the first call */
	page_set equal;	    /* found so in the pause; before it, a guess */
	page_set stored;    /* left out: those, and what the watch vouches for */
	run_list runs;
	uint8_t *packed; /* the pages of the runs that are not zero */
	size_t len, capacity;
};

/* Optional, before a pause: makes room for what has changed so far, and brings it out of swap. */
int page_copy_prepare(struct page_copy *copy, const struct guest_ram *ram,
		      const struct layerfs_store *store, struct layerfs_error *err);
/* Optional, in a pause: sets @copy->equal to those of its pages that @parent has already. */
void page_copy_compare(struct page_copy *copy, const struct guest_ram *ram,
		       const struct stack *parent);
/* A large copy is backed by a nameless file in @store, so that it need not fit in RAM. */
int page_copy_take(struct page_copy *copy, const struct guest_ram *ram,
		   const struct layerfs_store *store, struct layerfs_error *err);
/* Reads the copied pages again: -EBUSY unless @ram still has them, and so had them all at once. */
int page_copy_check(const struct page_copy *copy, const struct guest_ram *ram,
		    struct layerfs_error *err);
/* Afterwards: adds those of @pages that the guest has as they were mapped, from the store. */
int page_copy_add_unwritten(struct page_copy *copy, const struct guest_ram *ram,
			    const page_set *pages, const struct layerfs_store *store,
			    struct layerfs_error *err);
void page_copy_free(struct page_copy *copy);
