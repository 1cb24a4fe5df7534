/* A guest's changed pages, copied out so that they hold still while they are stored. */
#pragma once

#include "layers/store/store.h"
#include "vmm-glue/capture/watch.h"

/* Zeroed, it is empty. Release it with page_copy_free(). */
struct page_copy {
	struct watch watch; /* may be begun before the first call */
	page_set stored;    /* left out, because the watch vouches for them */
	run_list runs;
	uint8_t *packed; /* the pages of the runs that are not zero */
	size_t len, capacity;
};

/* Optional, before a pause: makes room for what has changed so far, and brings it out of swap. */
int page_copy_prepare(struct page_copy *copy, const struct guest_ram *ram,
		      const struct layerfs_store *store, struct layerfs_error *err);
/* A large copy is backed by a nameless file in @store, so that it need not fit in RAM. */
int page_copy_take(struct page_copy *copy, const struct guest_ram *ram,
		   const struct layerfs_store *store, struct layerfs_error *err);
/* Reads it all again: -EBUSY unless @ram still has those pages, and so had them all at once. */
int page_copy_check(const struct page_copy *copy, const struct guest_ram *ram,
		    struct layerfs_error *err);
/* Afterwards: adds those of @pages that the guest has as they were mapped, from the store. */
int page_copy_add_unwritten(struct page_copy *copy, const struct guest_ram *ram,
			    const page_set *pages, const struct layerfs_store *store,
			    struct layerfs_error *err);
void page_copy_free(struct page_copy *copy);
