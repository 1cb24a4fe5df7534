/* Whether what the store lacks of its lazily pulled layers can still be had. */
#pragma once

#include <layerfs/remote.h>

struct network;

/*
 * Asks the sources of one layer for its header, once, but none found silent after @since_ns.
 * -ENOENT or -EBADMSG if they all answer and none has it.
 */
int availability_probe(struct network *network, const struct layerfs_id *layer, uint64_t since_ns,
		       struct layerfs_error *err);
