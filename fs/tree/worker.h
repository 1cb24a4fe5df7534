/* All that one worker has loaded, for its threads to share. */
#pragma once

#include "fs/daemon/nodes.h"
#include "fs/daemon/threads.h"
#include "fs/tree/handles.h"
#include "layers/lazy/lazy.h"
#include "layers/read/reader.h"

struct worker {
	struct mount_state *state;
	struct layerfs_store *store;
	struct access *access;
	struct contents contents;
	struct nodes nodes;
	struct handles handles;
	struct lazy *lazy;
	struct fuse_session *session;
};

static inline struct tree worker_tree(struct worker *worker, const struct thread *thread)
{
	return (struct tree){ worker->access, &worker->contents, &thread->mode };
}

/* Logs and counts what is not the requester's own fault. Returns the errno for the kernel. */
int worker_fail(struct worker *worker, int code, const struct layerfs_error *err);
/* Moves the counts of @reader to those of the mount. */
void worker_collect_counts(struct worker *worker, struct reader *reader);
