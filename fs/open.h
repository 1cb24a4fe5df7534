/*
 * Opening and closing the nodes of the tree.
 *
 * A writable open of a snapshot's file succeeds, because QEMU 7.2 insists on one. It bypasses the
 * page cache, since a cached write would change the page for every VM before the daemon could
 * refuse it. Such a descriptor can be mapped privately, and not shared. O_TRUNC is always refused.
 */
#pragma once

#include "fs/cache/prefetch.h"

/*
 * For the request of @thread. -ESTALE if the node's origins are gone, upon which the kernel looks
 * its name up again.
 */
int open_node(struct worker *worker, struct thread *thread, uint64_t node_id,
	      struct open_file **file, struct prefetch *next, struct layerfs_error *err);
/* @file is NULL if a dead worker has closed it already. */
void open_close(struct worker *worker, struct open_file *file);
