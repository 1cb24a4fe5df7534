/*
 * Small files beside a layer, mostly to spare a later push work: partial/HEX.SUFFIX. One may be
 * lost at any time, and holds only for the encoding that it was written about.
 */
#pragma once

#include "layers/remote/backends/inventory.h"

struct sidecar_key {
	struct layerfs_store *store;
	struct layerfs_id layer;
	struct digest encoding; /* of its header, or of whatever else tells its files apart */
};

/* A new string, or NULL. */
char *sidecar_read(const struct sidecar_key *sidecar, const char *suffix);
void sidecar_write(const struct sidecar_key *sidecar, const char *suffix, const char *text);
/* For its owner alone, whoever else may read the store. */
void sidecar_write_private(const struct sidecar_key *sidecar, const char *suffix, const char *text);
void sidecar_remove(const struct sidecar_key *sidecar, const char *suffix);
