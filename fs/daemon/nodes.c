#include "fs/daemon/nodes.h"

#include <search.h>

static struct node *node_at(const struct nodes *nodes, uint64_t node_id)
{
	return &nodes->state->nodes[node_id - FUSE_ROOT_ID];
}

static struct recent_lookup *recent_lookup_of(const struct nodes *nodes, uint32_t thread)
{
	return &nodes->state->recent_lookups[thread % RECENT_LOOKUPS];
}

static struct node *find(struct nodes *nodes, const struct node_key *key)
{
	struct node_key **found = tfind(key, &nodes->by_key, key_compare);

	return found ? CONTAINER_OF(*found, struct node, locator.key) : NULL;
}

static int enter(struct nodes *nodes, struct node *node)
{
	return tsearch(&node->locator.key, &nodes->by_key, key_compare) ? 0 : -ENOMEM;
}

int nodes_init(struct nodes *nodes, struct mount_state *state, struct layerfs_error *err)
{
	*nodes = (struct nodes){ .state = state, .lock = PTHREAD_MUTEX_INITIALIZER };
	if (state->node_count == 0) {
		state->nodes[0].locator = locator_of(NODE_ROOT, NULL, TOP_ENTRY);
		state->node_count = 1;
	}
	for (uint32_t i = 1; i < state->node_count; i++) {
		struct node *node = &state->nodes[i];

		if ((node->lookups ? enter(nodes, node) : array_push(&nodes->unused, i)) < 0)
			return error_no_memory(err);
	}
	return 0;
}

bool nodes_find(struct nodes *nodes, const struct node_key *key, struct measures *measures)
{
	LOCK_SCOPE(&nodes->lock);
	const struct node *node = find(nodes, key);

	if (node)
		*measures = node->measures;
	return node;
}

static struct node *add(struct nodes *nodes, const struct locator *locator,
			const struct measures *measures)
{
	struct mount_state *state = nodes->state;
	struct node *node;

	if (nodes->unused.count == 0 &&
	    (state->node_count == MAX_NODES || array_push(&nodes->unused, state->node_count++) < 0))
		return NULL;
	node = &state->nodes[nodes->unused.items[nodes->unused.count - 1]];
	node->locator = *locator;
	node->measures = *measures;
	if (enter(nodes, node) < 0)
		return NULL;
	nodes->unused.count--;
	return node;
}

int nodes_look_up(struct nodes *nodes, const struct locator *locator,
		  const struct measures *measures, uint32_t thread, uint64_t *node_id,
		  struct layerfs_error *err)
{
	LOCK_SCOPE(&nodes->lock);
	struct node *node = find(nodes, &locator->key);

	if (!node)
		node = add(nodes, locator, measures);
	if (!node)
		return error_set(err, -ENFILE, "no room for more than %u inodes",
				 nodes->state->node_count);
	*node_id = (uint64_t)(node - nodes->state->nodes) + FUSE_ROOT_ID;

	if (key_has_many_origins(&locator->key)) {
		node->locator.origin = locator->origin;
		*recent_lookup_of(nodes, thread) =
			(struct recent_lookup){ *node_id, thread, locator->origin };
	}
	if (node->measures.blocks == BLOCKS_UNKNOWN)
		node->measures.blocks = measures->blocks;
	node->lookups++;
	return 0;
}

void nodes_forget(struct nodes *nodes, uint64_t node_id, uint64_t lookups)
{
	LOCK_SCOPE(&nodes->lock);
	struct node *node = node_at(nodes, node_id);

	if (node_id == FUSE_ROOT_ID || atomic_fetch_sub(&node->lookups, lookups) > lookups)
		return;
	tdelete(&node->locator.key, &nodes->by_key, key_compare);
	/* Without memory the record lies idle until the next worker. */
	(void)array_push(&nodes->unused, (uint32_t)(node_id - FUSE_ROOT_ID));
}

const struct node_key *nodes_key(const struct nodes *nodes, uint64_t node_id)
{
	return &node_at(nodes, node_id)->locator.key;
}

struct measures nodes_measures(struct nodes *nodes, uint64_t node_id)
{
	LOCK_SCOPE(&nodes->lock);

	return node_at(nodes, node_id)->measures;
}

void nodes_locators(struct nodes *nodes, uint64_t node_id, uint32_t thread,
		    struct locator locators[2])
{
	LOCK_SCOPE(&nodes->lock);
	const struct recent_lookup *recent = recent_lookup_of(nodes, thread);

	locators[0] = locators[1] = node_at(nodes, node_id)->locator;
	if (key_has_many_origins(&locators[0].key) && recent->node_id == node_id &&
	    recent->thread == thread)
		locators[0].origin = recent->origin;
}
