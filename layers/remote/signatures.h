/*
 * Signatures on a remote that has no lock. Pushes at once may overwrite each other's record, so
 * each signature first goes under a name of its own, from which anyone can make the record whole
 * again.
 */
#pragma once

#include "layers/records/signature.h"
#include "layers/remote/backends/remote.h"

/* Both do nothing on a remote without such names, and retry by @policy. */
int signatures_put(struct remote *remote, const struct layerfs_id *id, const signer_list *signers,
		   const struct backoff *policy, struct layerfs_error *err);
/* Adds those that the remote lists and, since some list nothing, those by @trust (may be NULL). */
int signatures_collect(struct remote *remote, const struct layerfs_id *id,
		       const struct trust *trust, signer_list *signers,
		       const struct backoff *policy, struct layerfs_error *err);
