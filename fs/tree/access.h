/* What a mount may show: everything, or what --only names, or what --trust vouches for. */
#pragma once

#include "fs/tree/tenant.h"
#include "layers/clone/clone.h"
#include "layers/read/blob.h"

/* Thread-safe. */
struct access;

/* Turns the names given to --only into IDs, once: a tag that moves later reveals nothing new. */
int access_resolve_only(struct layerfs_store *store, struct mount_options *options,
			struct layerfs_error *err);

/* A file of trusted keys that holds none is refused, unless @is_reload. */
int access_new(struct layerfs_store *store, const struct mount_options *options, bool is_reload,
	       struct access **access, struct layerfs_error *err);
void access_free(struct access *access);
DEFINE_CLEANUP(struct access *, access_free)

/* NULL without --only. */
struct tenant *access_tenant(const struct access *access);

/* -ENOENT for what is hidden or not in the store, -EBADMSG for what is not trusted. */
int access_snapshot(struct access *access, const struct layerfs_id *id, struct layerfs_error *err);
int access_layer(struct access *access, const struct layerfs_id *id, struct layerfs_error *err);
int access_clone(struct access *access, const struct clone *clone, struct layerfs_error *err);
int access_tag(struct access *access, const char *name, struct layerfs_id *id,
	       struct layerfs_error *err);

/* A snapshot that may be shown, and whose record has a tree of @image. */
int access_image(struct access *access, const struct layerfs_id *image, struct layerfs_id *snapshot,
		 const struct read_mode *mode, struct layerfs_error *err);

/* Like store_each(), for the tags, snapshots, layers or images in view. Some come twice,
 * and a tag may be one that access_tag() refuses. */
int access_each(struct access *access, enum store_area area,
		int (*visit)(void *context, const char *name, struct layerfs_error *err),
		void *context, struct layerfs_error *err);
