/* The eager check: every stored byte, on all cores. */
#pragma once

#include "layers/read/layer.h"

/* Checks every byte of one layer's file. -EBADMSG for the first damage. Takes @blob, always. */
int audit_blob(struct blob *blob, const struct layerfs_id *id, struct progress *progress,
	       struct layerfs_error *err);
