/* From a tag or a digest to a snapshot's artifact, through the OCI indexes that lie around it. */
#pragma once

#include "layers/remote/backends/remote.h"

struct artifact_query {
	struct remote *remote;
	/* Fetches a manifest or an index, in one try, with its Content-Type if known. */
	int (*get)(struct remote *remote, const char *reference, struct http_response *response,
		   struct backoff *backoff, struct layerfs_error *err);
	const char *reference;	/* for get(). What a digest names must match it. */
	const char *entry_name; /* if set, only entries of that name in the first index count */
	const struct layerfs_id *pin; /* may be NULL */
};

/*
 * Replaces @inventory. Of several snapshots it takes the pinned one, else the one for this
 * machine's architecture; -ENOTUNIQ if that leaves a choice. Other failures as artifact_parse().
 */
int artifact_find(const struct artifact_query *query, struct inventory *inventory,
		  struct backoff *backoff, struct layerfs_error *err);
