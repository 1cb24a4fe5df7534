/*
 * The inodes that the kernel knows, in the mount's state. Thread-safe.
 *
 * A worker's death can make a count too high, as a lookup is repeated or a forget is lost, but
 * never too low. That wastes one record, which holds no lease and no descriptor.
 */
#pragma once

#include "fs/daemon/state.h"

struct nodes {
	struct mount_state *state;
	pthread_mutex_t lock;
	void *by_key;
	ARRAY(uint32_t) unused;
};

int nodes_init(struct nodes *nodes, struct mount_state *state, struct layerfs_error *err);

/* False if the kernel knows no node of that key. */
bool nodes_find(struct nodes *nodes, const struct node_key *key, struct measures *measures);
/* Counts a lookup by @thread, adding the node if need be. */
int nodes_look_up(struct nodes *nodes, const struct locator *locator,
		  const struct measures *measures, uint32_t thread, uint64_t *node_id,
		  struct layerfs_error *err);
void nodes_forget(struct nodes *nodes, uint64_t node_id, uint64_t lookups);

/* These take an ID that the kernel gave, which keeps the node for as long as its request lasts. */
const struct node_key *nodes_key(const struct nodes *nodes, uint64_t node_id);
struct measures nodes_measures(struct nodes *nodes, uint64_t node_id);
/* The node as @thread last reached it, if that is known; then as anyone last reached it. */
void nodes_locators(struct nodes *nodes, uint64_t node_id, uint32_t thread,
		    struct locator locators[2]);
