/* The pages that a working set's record holds, as a source for the checked read. Thread-safe. */
#pragma once

#include "layers/read/reader.h"
#include "layers/records/working_set.h"

struct working_set_copy;

/* The topmost that @file has, or NULL. Its @stack must outlive it. */
struct working_set_copy *working_set_copy_open(const struct layerfs_store *store,
					       const struct manifest_entry *file,
					       const struct stack *stack);
void working_set_copy_free(struct working_set_copy *copy);
DEFINE_CLEANUP(struct working_set_copy *, working_set_copy_free)

/* These take a @copy of NULL too. */
struct page_supplier *working_set_copy_supplier(struct working_set_copy *copy);
bool working_set_copy_has(const struct working_set_copy *copy, uint64_t page);
/* Those of the file's @pages that the copy's set has go first, in its order. */
void working_set_copy_order(const struct working_set_copy *copy, page_list *pages);
/* Before it is shared: @page will be wanted after its neighbours, so keep it when they are read. */
void working_set_copy_set_aside(struct working_set_copy *copy, uint64_t page);
/* Gives back the memory and the page cache that reading has taken, but for those pages. */
void working_set_copy_trim(struct working_set_copy *copy);
