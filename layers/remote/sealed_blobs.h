/*
 * Which blob of a registry holds a layer under a secret. Each upload has a salt of its own, so a
 * later push cannot find it by hashing, as it finds a plain one. It is noted beside the layer.
 */
#pragma once

#include "layers/lazy/sources.h"

/* @source has a seal, and is a registry. */
void sealed_blob_note(struct layerfs_store *store, const struct layerfs_id *layer,
		      const struct source *source);
/* "DIGEST LOCATION" on the same registry, as a new string, or NULL. */
char *sealed_blob_recall(struct layerfs_store *store, const struct layerfs_id *layer,
			 const struct source *source);
