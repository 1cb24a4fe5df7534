/*
 * Grants: how a capture tells the --only mount that it went through to show its result. Each is a
 * record of the snapshot, so it takes the right to write to the store, and gc deletes it.
 *
 * The file is signatures/HEX.only-MOUNT, with the number of layers/store/lease.h, and holds the
 * tag.
 */
#pragma once

#include "layers/store/staging.h"

struct grant {
	uint64_t grantee; /* the mount, as lease_find_grantee() names it */
	const char *tag;  /* to show too; may be NULL */
};

int grant_stage(struct staging *staging, const struct layerfs_id *snapshot,
		const struct grant *grant, struct layerfs_error *err);

/* Adds the snapshots of all grants to @grantee, in no order and some twice. */
int grant_list(const struct layerfs_store *store, uint64_t grantee, id_list *snapshots,
	       struct layerfs_error *err);
/* Like store_each(), with the tags of those grants. Some come twice. */
int grant_each_tag(const struct layerfs_store *store, uint64_t grantee,
		   int (*visit)(void *context, const char *tag, struct layerfs_error *err),
		   void *context, struct layerfs_error *err);

bool grant_exists(const struct layerfs_store *store, const struct layerfs_id *snapshot,
		  const struct grant *grant);
/* The snapshot that got @grant last. -ENOENT if none has it. */
int grant_latest(const struct layerfs_store *store, const struct grant *grant,
		 struct layerfs_id *snapshot, struct layerfs_error *err);
