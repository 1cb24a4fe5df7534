/* Opening and closing the nodes of the tree. */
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
