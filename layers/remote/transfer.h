/* Moving snapshots between a store and a remote. Both count their bytes in store->progress. */
#pragma once

#include <layerfs/remote.h>

#include "layers/read/snapshot.h"
#include "layers/remote/backends/name.h"
#include "verify/signature.h"

struct transfer_options {
	uint64_t timeout_ms; /* of getting nowhere; 0 for ever */
	bool plain_http;     /* reach registries without TLS */

	bool force; /* push: also what the remote seems to have */

	bool lazy;		   /* pull: leave the pages to be fetched when they are read */
	const struct trust *trust; /* pull: demand a signature; may be NULL */
	const struct remote_name *mirrors; /* pull: ask these for layers first, in this order */
	size_t mirror_count;
};

/*
 * Sends what @remote lacks of @snapshot, checking each layer first, and names it last. Without a
 * tag it can be pulled by ID. -EBADMSG for a damaged layer, or a pin that is another ID.
 */
int remote_push(struct layerfs_snapshot *snapshot, const struct remote_name *remote,
		const struct transfer_options *options, struct layerfs_transfer_report *report,
		struct layerfs_error *err);

/*
 * Gets the snapshot that @remote names by tag, by ID or by both, and moves @tag to it last.
 * -EBADMSG if it fails a check, its pin or the demand for a signature. Not while the store has an
 * opener that another thread uses.
 */
int remote_pull(struct layerfs_store *store, const struct remote_name *remote, const char *tag,
		const struct transfer_options *options, struct layerfs_transfer_report *report,
		struct layerfs_error *err);
