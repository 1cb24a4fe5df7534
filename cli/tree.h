/* Draws which snapshots share which layers. */
#pragma once

#include <layerfs/inspect.h>

/* A line for each layer of each snapshot's main_file(), below the layer that it lies on. */
int tree_print(const struct layerfs_listing *listing, struct layerfs_error *err);
