/* Whether what the store lacks of its lazily pulled layers can still be had. */
#pragma once

#include "layers/audit.h"
#include "layers/catalog.h"

struct network;

/*
 * Asks the sources of one layer for its header, once, but none found silent after @since_ns.
 * -ENOENT or -EBADMSG if they all answer and none has it.
 */
int availability_probe(struct network *network, const struct layerfs_id *layer, uint64_t since_ns,
		       struct layerfs_error *err);

struct availability {
	/* Set these. */
	const id_list *snapshots; /* whose layers to ask about; NULL for all */
	uint64_t timeout_ms;	  /* for a remote that does not answer; 0 for ever */
	bool is_quick;		  /* ask once, and begin with no layer after half of the timeout */

	/* Counts of layers. The first two are findings. */
	size_t gone, unreachable, unasked;
};

/* Adds to @report each layer that no source offers now, with the snapshots that need it. */
int availability_check(struct layerfs_store *store, const struct catalog *catalog,
		       struct availability *availability, struct audit_report *report,
		       struct layerfs_error *err);
