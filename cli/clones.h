/* `layerfs ls --clones`. */
#pragma once

#include <layerfs/store.h>

#include "cli/command.h"

int clones_print(const struct invocation *call, struct layerfs_store *store,
		 struct layerfs_error *err);
