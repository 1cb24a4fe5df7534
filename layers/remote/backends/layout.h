/* Operations for the back ends whose files are laid out as in a store's own directory. */
#pragma once

#include "layers/remote/backends/remote.h"

int layout_resolve(struct remote *remote, const char *tag, const struct layerfs_id *pin,
		   struct inventory *inventory, struct patience *patience,
		   struct layerfs_error *err);
int layout_ping(struct remote *remote, struct patience *patience, struct layerfs_error *err);
/* Refuses a store of another format, and marks a new one. */
int layout_begin_push(struct remote *remote, const struct manifest *manifest,
		      struct patience *patience, struct layerfs_error *err);
int layout_put_signature(struct remote *remote, const struct layerfs_id *id,
			 const struct key_name *key, const char *record, struct patience *patience,
			 struct layerfs_error *err);
int layout_get_signature(struct remote *remote, const struct layerfs_id *id,
			 const struct key_name *key, byte_list *record, struct patience *patience,
			 struct layerfs_error *err);
int layout_put_tag(struct remote *remote, const char *tag, const struct layerfs_id *id,
		   struct patience *patience, struct layerfs_error *err);
int layout_commit(struct remote *remote, const struct inventory *inventory, const char *tag,
		  struct patience *patience, struct layerfs_error *err);
