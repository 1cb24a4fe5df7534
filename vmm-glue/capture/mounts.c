#include "vmm-glue/capture/mounts.h"

#include <fcntl.h>
#include <sys/sysmacros.h>

#include "support/error.h"
#include "support/mount_table.h"

const struct known_mount *mounts_lookup(const struct known_mounts *mounts, dev_t device)
{
	for (size_t i = 0; i < mounts->list.count; i++)
		if (mounts->list.items[i].device == device)
			return &mounts->list.items[i];
	return NULL;
}

static int add_mount(struct known_mounts *mounts, dev_t device, const char *store, const char *path)
{
	struct known_mount *mount;

	if (mounts_lookup(mounts, device))
		return 0;
	if (array_push(&mounts->devices, device) < 0 ||
	    array_push(&mounts->list, (struct known_mount){ .device = device }) < 0)
		return -ENOMEM;
	mount = &mounts->list.items[mounts->list.count - 1];
	mount->store = strdup(store);
	mount->path = path ? strdup(path) : NULL;
	return mount->store && (mount->path || !path) ? 0 : -ENOMEM;
}

/* It may be covered, or another user's. The question does not reach its daemon, which may hang. */
static bool can_enter(const struct mount_entry *mount)
{
	struct statx st;

	return strcmp(mount->root, "/") == 0 &&
	       statx(AT_FDCWD, mount->path, AT_STATX_DONT_SYNC, STATX_TYPE, &st) == 0 &&
	       makedev(st.stx_dev_major, st.stx_dev_minor) == mount->device;
}

typedef ARRAY(const char *) store_names;

static int note_store(store_names *stores, const char *store)
{
	for (size_t i = 0; i < stores->count; i++)
		if (strcmp(stores->items[i], store) == 0)
			return 0;
	return array_push(stores, store);
}

/* Anyone can give a mount any source. So for one that is closed to us, the store must agree. */
static int add_mounts_of(struct known_mounts *mounts, const char *store)
{
	CLEANUP(array_freep) device_list devices = { 0 };
	int ret = lease_list_mounts(store, &devices);

	for (size_t i = 0; ret == 0 && i < devices.count; i++)
		ret = add_mount(mounts, devices.items[i], store, NULL);
	return ret;
}

int mounts_find(pid_t pid, const char *store, struct known_mounts *mounts,
		struct layerfs_error *err)
{
	CLEANUP(mount_table_free) struct mount_table ours = { 0 }, theirs = { 0 };
	CLEANUP(array_freep) store_names stores = { 0 };
	int ret = mount_table_read(0, &ours, NULL);

	if (ret == 0 && store)
		ret = note_store(&stores, store);
	FOR_EACH_MOUNT (mount, &ours) {
		if (ret == 0 && mount->is_layerfs)
			ret = note_store(&stores, mount->store);
		if (ret == 0 && mount->is_layerfs && can_enter(mount))
			ret = add_mount(mounts, mount->device, mount->store, mount->path);
	}
	mount_table_read(pid, &theirs, NULL);
	FOR_EACH_MOUNT (mount, &theirs)
		if (ret == 0 && mount->is_layerfs)
			ret = note_store(&stores, mount->store);
	for (size_t i = 0; ret == 0 && i < stores.count; i++)
		ret = add_mounts_of(mounts, stores.items[i]);
	return ret < 0 ? error_cause(err, ret, "cannot read the table of mounts") : 0;
}

void mounts_free(struct known_mounts *mounts)
{
	for (size_t i = 0; i < mounts->list.count; i++) {
		free(mounts->list.items[i].store);
		free(mounts->list.items[i].path);
	}
	free(mounts->list.items);
	free(mounts->devices.items);
}
