/* Another key gives an ID another alias, so a pull by ID with the wrong one finds nothing. */
#pragma once

#include "layers/remote/backends/remote.h"

/*
 * For a @pin that @remote lacks: -ENOKEY if it lists only snapshots that need another key, or has
 * @pin in the clear. Otherwise it returns -ENOENT, and leaves @err alone.
 */
int blame_key(struct remote *remote, const struct layerfs_id *pin, const struct backoff *policy,
	      struct layerfs_error *err);
