#include "fs/tree/tenant.h"

#include <xxhash.h>

#include "layers/read/layer.h"
#include "layers/records/grant.h"
#include "layers/store/lease.h"
#include "layers/store/tag.h"

struct tenant {
	struct layerfs_store *store;
	const struct mount_options *options;
	uint64_t grantee;

	pthread_mutex_t lock;
	id_list arrivals;	   /* the snapshots, in the order in which they came */
	id_list snapshots, layers; /* sorted */
	size_t named;		   /* the first arrivals, which --only gave */
	struct timespec pruned_at; /* the change time that the store's snapshots had then */
};

/* The same in every worker. No two mounts share the inode of their state within one boot. */
static uint64_t grantee_of(const struct mount_state *state)
{
	struct stat st = { 0 };
	uint64_t hash;

	fstat(state->state_fd, &st);
	hash = XXH3_64bits_withSeed(&st.st_ino, sizeof(st.st_ino), (uint64_t)state->mounted_at);
	return state->device * GRANTEES_PER_DEVICE + hash % GRANTEES_PER_DEVICE;
}

int tenant_start(struct tenant *tenant, const struct mount_state *state, struct layerfs_error *err)
{
	tenant->grantee = grantee_of(state);
	return lease_announce_grantee(state->lease_fd, tenant->grantee, err)
		       ?: tenant_refresh(tenant, err);
}

uint64_t tenant_grantee(const struct tenant *tenant)
{
	return tenant->grantee;
}

/* Hold the lock. */
static int add_snapshot(struct tenant *tenant, const struct layerfs_id *id,
			struct layerfs_error *err)
{
	CLEANUP(manifest_freep) struct manifest *manifest = NULL;
	size_t sorted = tenant->layers.count;
	int ret;

	if (id_list_find(&tenant->snapshots, id))
		return 0;
	ret = manifest_load(tenant->store, id, &manifest, err);
	if (ret < 0)
		return ret;
	if (array_reserve(&tenant->arrivals, 1) < 0 || array_reserve(&tenant->snapshots, 1) < 0 ||
	    id_list_merge(&tenant->layers, &sorted, manifest->layers, manifest->layer_count) < 0)
		return error_no_memory(err);
	tenant->arrivals.items[tenant->arrivals.count++] = *id;
	tenant->snapshots.items[tenant->snapshots.count++] = *id;
	id_list_sort(&tenant->snapshots);
	id_list_sort(&tenant->layers);
	return 0;
}

int tenant_new(struct layerfs_store *store, const struct mount_options *options,
	       struct tenant **out, struct layerfs_error *err)
{
	CLEANUP(tenant_freep) struct tenant *tenant = malloc(sizeof(*tenant));
	int ret = 0;

	if (!tenant)
		return error_no_memory(err);
	*tenant = (struct tenant){ .store = store,
				   .options = options,
				   .lock = PTHREAD_MUTEX_INITIALIZER };
	for (size_t i = 0; ret == 0 && i < options->only_count; i++)
		ret = add_snapshot(tenant, &options->only[i].id, err);
	tenant->named = tenant->arrivals.count;
	if (ret == 0)
		*out = TAKE_PTR(tenant);
	/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
	return ret;
}

void tenant_free(struct tenant *tenant)
{
	if (!tenant)
		return;
	free(tenant->arrivals.items);
	free(tenant->snapshots.items);
	free(tenant->layers.items);
	free(tenant);
}

int tenant_refresh(struct tenant *tenant, struct layerfs_error *err)
{
	CLEANUP(array_freep) id_list granted = { 0 };
	int ret;

	ret = grant_list(tenant->store, tenant->grantee, &granted, err);

	LOCK_SCOPE(&tenant->lock);
	for (size_t i = 0; ret == 0 && i < granted.count; i++) {
		ret = add_snapshot(tenant, &granted.items[i], err);
		/* A grant comes before its manifest, and one that is damaged hides no other. */
		if (ret == -ENOENT || is_damage(ret))
			ret = 0;
	}
	return ret;
}

bool tenant_prune(struct tenant *tenant)
{
	LOCK_SCOPE(&tenant->lock);
	id_list *arrivals = &tenant->arrivals;
	size_t kept = tenant->named;
	struct stat st;

	if (kept == arrivals->count || fstat(tenant->store->area_fds[AREA_SNAPSHOTS], &st) < 0 ||
	    (st.st_ctim.tv_sec == tenant->pruned_at.tv_sec &&
	     st.st_ctim.tv_nsec == tenant->pruned_at.tv_nsec))
		return false;
	tenant->pruned_at = st.st_ctim;
	for (size_t i = kept; i < arrivals->count; i++)
		if (store_has(tenant->store, AREA_SNAPSHOTS, &arrivals->items[i]))
			arrivals->items[kept++] = arrivals->items[i];
	if (kept == arrivals->count)
		return false;

	tenant->snapshots.count = arrivals->count = kept;
	memcpy(tenant->snapshots.items, arrivals->items, kept * sizeof(*arrivals->items));
	id_list_sort(&tenant->snapshots);
	return true;
}

static const id_list *ids_in(const struct tenant *tenant, enum store_area area)
{
	return area == AREA_LAYERS ? &tenant->layers : &tenant->snapshots;
}

bool tenant_has(struct tenant *tenant, enum store_area area, const struct layerfs_id *id)
{
	LOCK_SCOPE(&tenant->lock);

	return id_list_find(ids_in(tenant, area), id);
}

static int copy_from(const id_list *from, size_t first, id_list *to, struct layerfs_error *err)
{
	if (array_reserve(to, from->count - first) < 0)
		return error_no_memory(err);
	for (size_t i = first; i < from->count; i++)
		to->items[to->count++] = from->items[i];
	return 0;
}

int tenant_list(struct tenant *tenant, enum store_area area, id_list *ids,
		struct layerfs_error *err)
{
	LOCK_SCOPE(&tenant->lock);

	return copy_from(ids_in(tenant, area), 0, ids, err);
}

int tenant_list_new(struct tenant *tenant, size_t *seen, id_list *ids, struct layerfs_error *err)
{
	LOCK_SCOPE(&tenant->lock);
	int ret = copy_from(&tenant->arrivals, *seen, ids, err);

	if (ret == 0)
		*seen = tenant->arrivals.count;
	return ret;
}

static const struct layerfs_id *named_by_option(const struct tenant *tenant, const char *name)
{
	for (size_t i = 0; i < tenant->options->only_count; i++)
		if (strcmp(tenant->options->only[i].name, name) == 0)
			return &tenant->options->only[i].id;
	return NULL;
}

int tenant_tag(struct tenant *tenant, const char *name, struct layerfs_id *id,
	       struct layerfs_error *err)
{
	const struct grant grant = { tenant->grantee, name };
	const struct layerfs_id *named = named_by_option(tenant, name);
	const bool is_in_store = tag_read(tenant->store, name, id, NULL) == 0;
	int ret;

	if (!is_in_store && !named)
		return error_set(err, -ENOENT, "no tag '%s'", name);
	if (is_in_store &&
	    ((named && id_equal(named, id)) || grant_exists(tenant->store, id, &grant)))
		return 0;

	/* Somebody else has moved it, or it never was this tenant's. */
	ret = grant_latest(tenant->store, &grant, id, err);
	if (ret != -ENOENT || !named)
		return ret;
	*id = *named;
	return 0;
}

int tenant_each_tag(struct tenant *tenant,
		    int (*visit)(void *context, const char *name, struct layerfs_error *err),
		    void *context, struct layerfs_error *err)
{
	const struct mount_options *options = tenant->options;
	int ret = 0;

	for (size_t i = 0; ret == 0 && i < options->only_count; i++)
		if (options->only[i].name[0])
			ret = visit(context, options->only[i].name, err);
	return ret < 0 ? ret : grant_each_tag(tenant->store, tenant->grantee, visit, context, err);
}
