/* The pages that a working set's record holds, as a source for the checked read. Thread-safe. */
#pragma once

#include "layers/read/reader.h"
#include "layers/records/working_set.h"

struct working_set_copy;

/* @set was recorded for the layers of @stack up to @owner. Both must outlive the copy. */
struct working_set_copy *working_set_copy_new(const struct working_set *set,
					      const struct stack *stack,
					      const struct layerfs_id *owner);
void working_set_copy_free(struct working_set_copy *copy);

struct page_supplier *working_set_copy_supplier(struct working_set_copy *copy);
/* Adds the pages of the set that only their layers have. Returns 0 or -ENOMEM. */
int working_set_copy_lacks(const struct working_set_copy *copy, page_list *pages);
/* Gives back the memory and the page cache that reading has taken. */
void working_set_copy_trim(struct working_set_copy *copy);
