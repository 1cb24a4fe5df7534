/* The first half of a pull: what the remotes have under a name, checked, but for its layers. */
#pragma once

#include "layers/records/signature.h"
#include "layers/remote/fetch/sources.h"
#include "layers/remote/transfer.h"

struct offer {
	struct manifest *manifest;
	id_list layers;
	signer_list signers;
	byte_list images; /* its record of image trees, which match their IDs; empty for none */

	/* The remote, then its mirrors. */
	struct sources places;
	struct inventory inventories[MAX_SOURCES];
	bool listed[MAX_SOURCES];
	size_t place; /* that the records come from */
};

/* Free the zeroed @offer afterwards, also after a failure. */
int offer_fetch(struct offer *offer, struct network *network, const struct remote_name *name,
		const struct transfer_options *options, struct layerfs_error *err);
void offer_free(struct offer *offer);

/* Adds the signatures that lie beside the snapshot's record. A demanded one is there already. */
void offer_collect_signatures(struct offer *offer, struct network *network);

/* Where to ask for a layer: the mirrors in their order, then the remote. */
int offer_sources(const struct offer *offer, const struct layerfs_id *layer,
		  struct sources *sources, struct layerfs_error *err);
