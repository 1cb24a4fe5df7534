/*
 * How pushes and gc share a bucket, which has no locks. gc writes a file before it reads the tags,
 * and renews it while it deletes. A push reads that file after it has written a tag. So either gc
 * sees the tag, or the push sees gc, waits for its end, and sends again what has gone.
 */
#pragma once

#include "layers/remote/backends/remote.h"

/* What that file says. It never says the same twice. */
struct gc_state {
	char text[64];
};

int gc_state_read(struct remote *remote, struct gc_state *state, const struct backoff *policy,
		  struct layerfs_error *err);
/* Waits for the gc that is deleting now. Returns 1 if any has been since @seen, which it updates.
 */
int gc_outwait(struct remote *remote, struct gc_state *seen, const struct backoff *policy,
	       struct layerfs_error *err);

struct gc_lock;

/* Waits for any other gc, and calls @work while it keeps the file fresh. */
int gc_lock_run(struct remote *remote, const struct backoff *policy,
		int (*work)(void *context, struct gc_lock *lock, struct layerfs_error *err),
		void *context, struct layerfs_error *err);
/* remove(), with retries, for as long as pushes are sure to wait. -ENOLCK after that. */
int gc_lock_remove(struct gc_lock *lock, const struct remote_object *object,
		   struct layerfs_error *err);
