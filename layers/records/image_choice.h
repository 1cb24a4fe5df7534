/*
 * Which snapshot serves an image that several claim. A false claim must not hide a true one.
 *
 * A local one goes before a lazy one. Telling lazy ones apart needs the remotes of each.
 */
#pragma once

#include "layers/read/blob.h"

/*
 * Picks one of the sorted @snapshots, which all claim @image: a true one if there is any. That
 * reads what it takes to tell them apart, also from remotes, but only once while
 * they stay as they are.
 */
struct layerfs_id image_choose(struct layerfs_store *store, const struct layerfs_id *image,
			       const id_list *snapshots, const struct read_mode *mode);
