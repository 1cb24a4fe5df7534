/* Operations for the back ends whose files are laid out as in a store's own directory. */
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
