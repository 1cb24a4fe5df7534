/*
 * The mark on a snapshot that came from an encrypted remote, went to one, or descends from such a
 * one. Each has its own, so that it outlasts its ancestors.
 *
 * The mark is the file signatures/HEX.confidential, which holds CONFIDENTIAL_TEXT.
 */
#pragma once

#include "layers/records/provenance.h"
#include "layers/store/manifest.h"

#define CONFIDENTIAL_TEXT "confidential\n"

/* Of the mark, in AREA_SIGNATURES. */
struct confidential_name {
	char text[ID_HEX_DIGITS + sizeof(".confidential")];
};
struct confidential_name confidential_name(const struct layerfs_id *snapshot);

bool is_confidential(const struct layerfs_store *store, const struct layerfs_id *snapshot);
/* Marks it and its kin. @public are the layers of @base, which may be NULL. */
int confidential_mark(struct layerfs_store *store, const struct manifest *snapshot,
		      const struct layerfs_id *base, const id_list *public,
		      struct layerfs_error *err);

/* A snapshot that is about to be published. */
struct heir {
	const struct manifest *snapshot;
	const struct lineage *lineage;
	const id_list *sources;		/* those that it has bytes from, sorted */
	const struct layerfs_id *chain; /* of its VM, whose captures count too; may be NULL */
	bool is_confidential;		/* where it comes from, whatever its sources are here */
	const id_list *public;		/* the layers that are in the clear there; may be NULL */
};

/*
 * Stages its ancestry and, if it is due one, its mark. Returns a descriptor for lease_end_turnp(),
 * to hold until @staging is published.
 */
int confidential_inherit(const struct layerfs_store *store, struct staging *staging,
			 const struct heir *heir, struct layerfs_error *err);

/*
 * For gc. A VM outlives its captures, so the chain of each confidential one gets a mark too. Those
 * of earlier boots go.
 */
void confidential_mark_chains(const struct layerfs_store *store);
