/*
 * The mark on a snapshot that came from an encrypted remote, went to one, or descends from such a
 * one. Each has its own, so that it outlasts its ancestors.
 *
 * The mark is the file signatures/HEX.confidential, which holds CONFIDENTIAL_TEXT.
 */
#pragma once

#include "layers/store/manifest.h"
#include "layers/store/staging.h"

#define CONFIDENTIAL_TEXT "confidential\n"

/* Of the mark, in AREA_SIGNATURES. */
struct confidential_name {
	char text[ID_HEX_DIGITS + sizeof(".confidential")];
};
struct confidential_name confidential_name(const struct layerfs_id *snapshot);

bool is_confidential(const struct layerfs_store *store, const struct layerfs_id *snapshot);
/* For a snapshot that is new. */
int confidential_stage(struct staging *staging, const struct layerfs_id *snapshot,
		       struct layerfs_error *err);
/* Marks it and what descends from it already. Its @public layers prove no descent. */
int confidential_mark(struct layerfs_store *store, const struct manifest *snapshot,
		      const id_list *public, struct layerfs_error *err);

/*
 * For gc. A VM outlives its captures, so the chain of each confidential one gets a mark too. Those
 * of earlier boots go.
 */
void confidential_mark_chains(const struct layerfs_store *store);
bool chain_is_confidential(const struct layerfs_store *store, const struct layerfs_id *chain);
