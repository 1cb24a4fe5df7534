/* A layer's file as it lies on a remote now: no byte comes from the store, and none stays there. */
#pragma once

#include "layers/read/blob.h"
#include "layers/remote/backends/remote.h"

/* The stretches that were fetched last, of all layers of one remote. */
struct window_cache;

/* NULL without memory. */
struct window_cache *window_cache_new(struct remote *remote, const struct backoff *policy);
void window_cache_free(struct window_cache *cache);

/* -EBADMSG also if the remote lacks it. */
int remote_blob_open(struct window_cache *cache, const struct remote_object *object,
		     const struct layerfs_id *id, struct blob **blob, struct layerfs_error *err);
