/*
 * The process that owns a mount. It holds /dev/fuse, the leases and the state, answers no request,
 * and forks a new worker whenever the last one has died.
 *
 * An upgrade runs `layerfs supervise --check` from the new program while the old worker serves. If
 * that accepts the state and opens the store, the supervisor executes the new program, which kills
 * the old worker and forks its own. So the process ID that systemd knows stays. A program with
 * another STATE_VERSION needs a new mount.
 */
#pragma once

#include "fs/serve.h"

/* Returns when the file system has been unmounted. */
int supervisor_run(const struct served_store *served, struct layerfs_error *err);
