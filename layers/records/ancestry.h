/*
 * The snapshots that one has bytes from. It takes over their sets too, so that removing one in
 * between cuts no line. A full set is not taken over: that of such a *joint* outlasts its snapshot.
 *
 * Most sets are just the lineage. Any other is in provenance/HEX.ancestry, 8 bytes of each ID,
 * which no push sends.
 */
#pragma once

#include "layers/records/provenance.h"

typedef ARRAY(struct short_id) ancestry; /* sorted */

/* Of two IDs, short or not. */
int short_id_compare(const void *a, const void *b);
bool ancestry_has(const ancestry *set, const struct layerfs_id *id);

/* These add to @set. A damaged record counts as empty. */
int ancestry_add(ancestry *set, const id_list *ids, struct layerfs_error *err);
int ancestry_add_lineage(ancestry *set, const struct lineage *lineage, struct layerfs_error *err);
int ancestry_load(ancestry *set, const struct layerfs_store *store, const struct layerfs_id *id,
		  struct layerfs_error *err);
int ancestry_take_over(ancestry *set, const struct layerfs_store *store,
		       const struct layerfs_id *source, struct layerfs_error *err);

/* Adds what is on record for @id to @set, and stages that unless it tells nothing new. */
int ancestry_stage(ancestry *set, const struct layerfs_store *store, struct staging *staging,
		   const struct layerfs_id *id, const struct lineage *lineage,
		   struct layerfs_error *err);

/* For gc: of the sorted @ids that are not @kept, the joints that a kept one descends from. */
int ancestry_list_joints(const struct layerfs_store *store, const id_list *ids, const bool *kept,
			 id_list *joints, struct layerfs_error *err);
/* Whether the file @name in AREA_PROVENANCE is the set of one of @joints. */
bool is_joint_record(const id_list *joints, const char *name);
