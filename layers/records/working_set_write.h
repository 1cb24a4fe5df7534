/* Makes the records of working sets: for the store, for a child, and for a remote. */
#pragma once

#include "layers/read/reader.h"
#include "layers/records/working_set.h"

/* A record comes with every lazy pull. */
#define MAX_SENT_WORKING_SET_BYTES (64 * MIB)

struct new_set {
	const struct layerfs_id *snapshot; /* nothing is saved once that has been collected */
	const struct manifest_entry *file;
	const struct stack *stack;	/* of that file, to copy from; NULL for the list alone */
	struct page_supplier *supplier; /* may be NULL */
	const page_list *pages;		/* at least one */
	uint32_t flags;
	const page_list *dropped; /* may be NULL */
};

int working_set_save(struct layerfs_store *store, const struct new_set *set,
		     struct layerfs_error *err);
/* Deletes the learnt sets that have gone unused for longest, until the rest fit their room. */
void working_sets_trim(const struct layerfs_store *store);

/*
 * Sees to it that the @file of a new @snapshot starts with the set of @parent, which may be NULL,
 * followed by the @touched pages, which may be too. That takes a record only if the two add up to
 * more than @file would find below it. A failure costs only time.
 */
void working_set_inherit(struct layerfs_store *store, const struct layerfs_id *snapshot,
			 const struct manifest_entry *file, const struct manifest_entry *parent,
			 const page_list *touched);

/*
 * Returns a descriptor of @file's record as it may be sent. It holds no page that @file's layers
 * lack, which one that was recorded over other lower layers may.
 */
int working_set_open_sendable(struct layerfs_store *store, const struct manifest_entry *file);
