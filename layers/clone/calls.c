/* The public calls that make, list and remove clones. */
#include "layers/clone/overlay.h"
#include "layers/read/snapshot.h"
#include "layers/records/grant.h"
#include "layers/store/lease.h"
#include "support/io.h"
#include "support/options.h"

static int grantee_at(const struct layerfs_store *store, const char *mount, uint64_t *grantee,
		      struct layerfs_error *err)
{
	CLEANUP(array_freep) device_list devices = { 0 };
	struct stat st;

	if (stat(mount, &st) < 0)
		return error_errno(err, "cannot find the mount '%s'", mount);
	if (lease_list_mounts(store->path, &devices) < 0)
		return error_no_memory(err);
	for (size_t i = 0; i < devices.count; i++)
		if (devices.items[i] == st.st_dev)
			return lease_find_grantee(store, st.st_dev, grantee, err);
	return error_set(err, -EINVAL, "'%s' is not a mount of store %s", mount, store->path);
}

/* For the files beside its disks. */
static int grant_snapshot(const struct clone *clone, struct layerfs_error *err)
{
	const struct grant grant = { .grantee = clone->head.grantee };
	CLEANUP(staging_freep) struct staging *staging = NULL;

	if (!grant.grantee)
		return 0;
	return staging_begin(clone->store, &staging, err)
		       ?: grant_stage(staging, &clone->head.snapshot, &grant, err)
				  ?: staging_publish(staging, err);
}

int layerfs_clone_show_in(struct layerfs_store *store, const char *name, const char *mount,
			  struct layerfs_error *err)
{
	CLEANUP(clone_closep) struct clone *clone = NULL;
	uint64_t grantee = 0;
	int ret = grantee_at(store, mount, &grantee, err) ?: clone_open(store, name, &clone, err);

	if (ret == 0)
		ret = clone_claim(clone, err) ?: clone_give(clone, clone->head.owner, grantee, err);
	return ret ?: grant_snapshot(clone, err);
}

int layerfs_clone_create(struct layerfs_snapshot *snapshot, const char *name,
			 const struct layerfs_clone_options *options, struct layerfs_error *err)
{
	const struct manifest *manifest = snapshot_manifest(snapshot);
	const struct layerfs_store *store = snapshot_store(snapshot);
	CLEANUP(clone_closep) struct clone *clone = NULL;
	int ret = OPTIONS_CHECK(options, 0, err);
	uint64_t grantee = 0;

	if (ret == 0 && options->mount)
		ret = grantee_at(store, options->mount, &grantee, err);
	if (ret == 0)
		ret = clone_create(snapshot, name ? name : "", grantee, &clone, err)
			      ?: grant_snapshot(clone, err);
	for (size_t i = 0; ret == 0 && i < manifest->entry_count; i++)
		if (entry_is_disk(&manifest->entries[i]))
			return 0;
	if (ret == 0)
		store_warn(store, "the snapshot has no file under " LAYERFS_DISKS_DIRECTORY
				  "/, so nothing in the clone can be written");
	return ret;
}

int layerfs_clone_remove(struct layerfs_store *store, const char *name, struct layerfs_error *err)
{
	CLEANUP(clone_closep) struct clone *temporary = NULL;
	CLEANUP(closep) int locks = -1;
	struct layerfs_id id;
	int ret = clone_resolve(store, name, &id, err);

	if (ret == -ENOENT && clone_open(store, name, &temporary, NULL) == 0)
		return clone_delete(store, &temporary->id, NULL, err);
	/* gc finds the folder that a damaged name stood for. */
	if (ret == -EBADMSG && remove_tree(store->area_fds[AREA_CLONES], name) == 0)
		return store_sync(store, AREA_CLONES, err);
	if (ret < 0)
		return ret;
	locks = lease_holder_open(store, err);
	if (locks < 0)
		return locks;
	clone_stays_open(locks, &id);
	return clone_delete(store, &id, name, err);
}

typedef ARRAY(char *) name_list;

static void name_list_free(name_list *names)
{
	for (size_t i = 0; i < names->count; i++)
		free(names->items[i]);
	free(names->items);
}

static int add_name(void *names, const char *name, struct layerfs_error *err)
{
	char *copy = strdup(name);

	if (copy && array_push((name_list *)names, copy) == 0)
		return 0;
	free(copy);
	return error_no_memory(err);
}

static int by_name(const void *a, const void *b)
{
	return strcmp(*(char *const *)a, *(char *const *)b);
}

static int check_writes(const struct clone *clone, struct layerfs_error *err)
{
	CLEANUP(manifest_freep) struct manifest *manifest = NULL;
	int ret = manifest_load(clone->store, &clone->head.snapshot, &manifest, err);

	for (size_t i = 0; ret == 0 && i < manifest->entry_count; i++) {
		CLEANUP(overlay_freep) struct overlay *overlay = NULL;

		if (entry_is_disk(&manifest->entries[i]))
			ret = overlay_open(clone, &clone->head, &manifest->entries[i], &overlay,
					   err);
	}
	return ret;
}

/* False if there is no such clone. */
static bool describe(struct layerfs_store *store, int locks, struct layerfs_clone_info *info,
		     struct layerfs_error *damage)
{
	CLEANUP(clone_closep) struct clone *clone = NULL;
	int ret = clone_open(store, info->name, &clone, damage);
	struct clone_head now;

	if (ret != 0) {
		info->damage = damage->message;
		return ret != -ENOENT;
	}
	info->snapshot = clone->head.snapshot;
	info->stored_bytes = overlay_usage(clone).bytes;
	info->in_use = clone_is_in_use(locks, &clone->id);
	info->is_temporary = clone->head.is_temporary;
	/* A capture or an rm takes its files away too. */
	if (check_writes(clone, damage) < 0 && clone_read_head(clone, &now, NULL) == 0 &&
	    now.bottom == clone->head.bottom &&
	    clone_resolve(store, info->name, &(struct layerfs_id){ 0 }, NULL) == 0)
		info->damage = damage->message;
	return info->in_use || !info->is_temporary;
}

int layerfs_clone_list(struct layerfs_store *store,
		       int (*visit)(void *context, const struct layerfs_clone_info *clone,
				    struct layerfs_error *err),
		       void *context, struct layerfs_error *err)
{
	CLEANUP(name_list_free) name_list names = { 0 };
	CLEANUP(closep) int locks = -1;
	int ret = store_each(store, AREA_CLONES, add_name, &names, err);

	if (ret < 0 || names.count == 0)
		return ret;
	locks = lease_holder_open(store, err);
	if (locks < 0)
		return locks;
	qsort(names.items, names.count, sizeof(*names.items), by_name);
	for (size_t i = 0; ret == 0 && i < names.count; i++) {
		struct layerfs_clone_info info = { .name = names.items[i] };
		struct layerfs_error damage;

		if (describe(store, locks, &info, &damage))
			ret = visit(context, &info, err);
	}
	return ret;
}
