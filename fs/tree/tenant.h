/* The snapshots of an --only mount: those that it names, and those captured through it since. */
#pragma once

#include "fs/daemon/state.h"

/* Thread-safe. Some of what it has may be gone from the store. */
struct tenant;

int tenant_new(struct layerfs_store *store, const struct mount_options *options,
	       struct tenant **tenant, struct layerfs_error *err);
void tenant_free(struct tenant *tenant);
DEFINE_CLEANUP(struct tenant *, tenant_free)

/* For a new worker: lets captures find this mount, and finds those made so far. */
int tenant_start(struct tenant *tenant, const struct mount_state *state, struct layerfs_error *err);
uint64_t tenant_grantee(const struct tenant *tenant);
/* Drops the captures that gc has taken. If it says so, tenant_list_new() must start anew. */
bool tenant_prune(struct tenant *tenant);
/* Looks for new captures. The three calls below do not. */
int tenant_refresh(struct tenant *tenant, struct layerfs_error *err);
/* @area is AREA_SNAPSHOTS or AREA_LAYERS. */
bool tenant_has(struct tenant *tenant, enum store_area area, const struct layerfs_id *id);
int tenant_list(struct tenant *tenant, enum store_area area, id_list *ids,
		struct layerfs_error *err);
/* Adds the snapshots past the first *@seen that it came to have, and counts them as seen. */
int tenant_list_new(struct tenant *tenant, size_t *seen, id_list *ids, struct layerfs_error *err);

/* What @name meant when it was given to --only or to a capture. Others cannot move it. */
int tenant_tag(struct tenant *tenant, const char *name, struct layerfs_id *id,
	       struct layerfs_error *err);
/* Calls @visit with every name that tenant_tag() may find, and perhaps others. */
int tenant_each_tag(struct tenant *tenant,
		    int (*visit)(void *context, const char *name, struct layerfs_error *err),
		    void *context, struct layerfs_error *err);
