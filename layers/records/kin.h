/* Which snapshots of a store hold what an encrypted remote hides of one of them. */
#pragma once

#include "layers/records/ancestry.h"
#include "layers/store/manifest.h"

struct hidden {
	const struct manifest *snapshot; /* need not be in the store yet */
	const ancestry *ancestors;
	const id_list *public;	       /* its layers that are in the clear, sorted; may be NULL */
	const struct layerfs_id *base; /* whose layers those are; may be NULL */
};

/*
 * Adds to @kin those between the base and the snapshot, and all that descend from either. The
 * snapshot itself is not among them.
 */
int kin_find(const struct layerfs_store *store, const struct hidden *hidden, id_list *kin,
	     struct layerfs_error *err);
