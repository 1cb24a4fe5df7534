/* What gc would make of a set of snapshots. */
#pragma once

#include <layerfs/inspect.h>

#include "layers/store/store.h"

struct snapshot_set {
	id_list ids;
	ARRAY(const char *) tags; /* sorted: those that would be removed */
};

int gc_measure(struct layerfs_store *store, const struct snapshot_set *set,
	       struct layerfs_measure_report *report, struct layerfs_error *err);
/* Of the file @name in @area, or of the files in that folder, as gc counts them. */
uint64_t gc_bytes_of(const struct layerfs_store *store, enum store_area area, const char *name);
