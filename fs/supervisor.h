/*
 * The process that owns a mount. It holds /dev/fuse, the leases and the state, answers no request,
 * and forks a new worker whenever the last one has died.
 */
#pragma once

#include "fs/serve.h"

/* Returns when the file system has been unmounted. */
int supervisor_run(const struct served_store *served, struct layerfs_error *err);
