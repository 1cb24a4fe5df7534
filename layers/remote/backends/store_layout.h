/*
 * Operations for the back ends whose files are laid out as in a store's own directory.
 *
 * Each push also writes the tag terrapin-sha256-HEX, and each signature's line as
 * signatures/HEX.KEY, where KEY is the first 32 hex digits of the public key, so that pushes at
 * once lose none. tmp/HEX.removed says that rm has retired a snapshot. gc rewrites tmp/gc before it
 * reads the tags and every 3 s while it deletes; a push reads that after it has written a tag.
 */
#pragma once

#include "layers/remote/backends/remote.h"

int store_layout_resolve(struct remote *remote, const char *tag, const struct layerfs_id *pin,
			 struct inventory *inventory, struct backoff *backoff,
			 struct layerfs_error *err);
int store_layout_ping(struct remote *remote, struct backoff *backoff, struct layerfs_error *err);
/* Refuses a store of another format, and marks a new one. */
int store_layout_begin_push(struct remote *remote, const struct manifest *manifest,
			    const struct backoff *policy, struct layerfs_error *err);
int store_layout_put_signature(struct remote *remote, const struct layerfs_id *id,
			       const struct key_name *key, const char *record,
			       const struct backoff *policy, struct layerfs_error *err);
int store_layout_get_signature(struct remote *remote, const struct layerfs_id *id,
			       const struct key_name *key, byte_list *record,
			       struct backoff *backoff, struct layerfs_error *err);
int store_layout_put_tag(struct remote *remote, const char *tag, const struct layerfs_id *id,
			 const struct backoff *policy, struct layerfs_error *err);
int store_layout_commit(struct remote *remote, const struct inventory *inventory, const char *tag,
			const struct backoff *policy, struct layerfs_error *err);
