/*
 * Which snapshot is the last of a chain of captures. The record is an empty file, "SNAPSHOT.CHAIN",
 * so gc deletes it with that snapshot. An earlier capture has "SNAPSHOT.CHAIN.earlier". The link
 * "CHAIN.last" saves a search through them all, until the next gc.
 */
#pragma once

#include "layers/store/staging.h"

struct record_name {
	char text[2 * ID_HEX_DIGITS + 2];
};

int last_capture_stage(struct staging *staging, const struct layerfs_id *snapshot,
		       const struct layerfs_id *chain, struct layerfs_error *err);
/* False unless @name is that of either record. */
bool capture_record_parse(const char *name, struct layerfs_id *snapshot, struct layerfs_id *chain);
/*
 * Before that is published, so that after a kill no link hides it. Returns the record that the link
 * named, or "".
 */
struct record_name last_capture_unlink(const struct layerfs_store *store,
				       const struct layerfs_id *chain);
/* Once it is. Any record that this leaves names an earlier capture, which only costs space. */
void last_capture_link(const struct layerfs_store *store, const struct layerfs_id *snapshot,
		       const struct layerfs_id *chain, const struct record_name *before);
/* False if @chain has no snapshot in @store. */
bool last_capture_find(const struct layerfs_store *store, const struct layerfs_id *chain,
		       struct layerfs_id *snapshot);
/* Adds the last and the earlier ones to @captures. */
int chain_list_captures(const struct layerfs_store *store, const struct layerfs_id *chain,
			id_list *captures, struct layerfs_error *err);
