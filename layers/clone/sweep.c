#include "layers/clone/sweep.h"

#include <fcntl.h>

#include "layers/clone/overlay.h"
#include "layers/store/lease.h"

struct sweep {
	struct layerfs_store *store;
	bool dry_run;
	int (*keep)(void *context, const struct layerfs_id *snapshot, struct layerfs_error *err);
	void *context;
	struct layerfs_gc_report *report;
	int locks;
	id_list named;
};

int sweep_blame(int ret, const char *kind, const char *name, struct layerfs_error *err)
{
	if (ret == 0 || ret == -ECANCELED)
		return ret;
	ret = ret == -ENOENT ? -EBADMSG : ret;
	if (err)
		err->code = ret;
	return error_context(err, ret,
			     "nothing was deleted, since what %s '%s' needs is unknown (import it "
			     "again, or remove the %s)",
			     kind, name, kind);
}

/* A capture may have died before it had synced the head and deleted what that made needless. */
static int keep_clone(struct sweep *sweep, struct clone *clone, struct layerfs_error *err)
{
	int ret = sweep->keep(sweep->context, &clone->head.snapshot, err);

	if (ret < 0 || sweep->dry_run || clone->head.bottom == 0)
		return ret;
	ret = clone_sync(clone, err);
	if (ret == 0)
		overlay_prune(clone);
	return ret;
}

static int keep_named(void *context, const char *name, struct layerfs_error *err)
{
	struct sweep *sweep = context;
	CLEANUP(clone_closep) struct clone *clone = NULL;
	int ret = layerfs_tag_check(name, NULL) < 0 ? -ENOENT
						    : clone_open(sweep->store, name, &clone, err);

	if (ret == -ENOENT)
		return 0;
	if (ret == 0)
		ret = array_push(&sweep->named, clone->id) < 0 ? error_no_memory(err)
							       : keep_clone(sweep, clone, err);
	return sweep_blame(ret, "clone", name, err);
}

static int sweep_folder(void *context, const char *name, struct layerfs_error *err)
{
	struct sweep *sweep = context;
	CLEANUP(clone_closep) struct clone *clone = NULL;
	struct layerfs_id id;
	uint64_t bytes;
	int ret;

	if (!id_from_hex(&id, name) || id_list_find(&sweep->named, &id))
		return 0;
	bytes = clone_open_id(sweep->store, &id, &clone, NULL) == 0 ? overlay_usage(clone).bytes
								    : 0;
	if (clone_is_in_use(sweep->locks, &id))
		ret = -EBUSY;
	else
		ret = sweep->dry_run ? 0 : clone_delete(sweep->store, &id, NULL, err);
	if (ret == -EBUSY)
		return clone ? keep_clone(sweep, clone, err) : 0;
	sweep->report->leftovers += ret == 0;
	sweep->report->bytes += ret == 0 ? bytes : 0;
	return ret;
}

int clones_sweep(struct layerfs_store *store, bool dry_run,
		 int (*keep)(void *context, const struct layerfs_id *snapshot,
			     struct layerfs_error *err),
		 void *context, struct layerfs_gc_report *report, struct layerfs_error *err)
{
	CLEANUP(closep) int locks = lease_holder_open(store, err);
	struct sweep sweep = { store, dry_run, keep, context, report, .locks = locks };
	int ret = MIN(locks, 0);

	if (store->area_fds[AREA_CLONES] < 0 &&
	    faccessat(store->fd, store_area_name(AREA_CLONES), F_OK, AT_SYMLINK_NOFOLLOW) == 0)
		return error_set(err, -EACCES, "only the owner of %s can see what its clones need",
				 store->path);
	if (ret == 0)
		ret = store_each(store, AREA_CLONES, keep_named, &sweep, err);
	id_list_sort(&sweep.named);
	/* Else a crash could bring back a name that rm has just taken. */
	if (ret == 0 && !dry_run && store->area_fds[AREA_CLONES] >= 0)
		ret = store_sync(store, AREA_CLONES, err);
	if (ret == 0)
		ret = store_each(store, AREA_CLONES, sweep_folder, &sweep, err);
	free(sweep.named.items);
	return ret;
}
