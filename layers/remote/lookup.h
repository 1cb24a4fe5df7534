/* The first half of a pull: what the remotes have under a name, checked, but for its layers. */
#pragma once

#include <layerfs/remote.h>

#include "layers/lazy/sources.h"
#include "layers/records/signature.h"

struct remote_snapshot {
	struct manifest *manifest;
	id_list layers;
	signer_list signers;
	byte_list images; /* its record of image trees, which match their IDs; empty for none */

	/* The remote, then its mirrors. */
	struct sources remotes;
	struct inventory inventories[MAX_SOURCES];
	bool listed[MAX_SOURCES];
	size_t chosen; /* that the records come from */
};

/* Free the zeroed @found afterwards, also after a failure. */
int remote_snapshot_look_up(struct remote_snapshot *found, struct network *network,
			    const struct remote_name *name,
			    const struct layerfs_pull_options *options, struct layerfs_error *err);
void remote_snapshot_free(struct remote_snapshot *found);

/* Adds the signatures that lie beside the snapshot's record. A demanded one is there already. */
void remote_snapshot_collect_signatures(struct remote_snapshot *found, struct network *network);

/* Where to ask for a layer: the mirrors in their order, then the remote. */
int remote_snapshot_sources(const struct remote_snapshot *found, const struct layerfs_id *layer,
			    struct sources *sources, struct layerfs_error *err);
