/* A store that is served as it lies passes its confidential marks on. No push leaves one. */
#pragma once

#include "layers/remote/backends/remote.h"

/* Returns 1 if @snapshot, which @remote has, is marked there. It fails rather than guess. */
int remote_has_mark(struct remote *remote, const struct layerfs_id *snapshot,
		    const struct backoff *policy, struct layerfs_error *err);
