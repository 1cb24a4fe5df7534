#include "support/mount_table.h"

#include <fcntl.h>
#include <libmount.h>
#include <string.h>

#include "support/cleanup.h"
#include "support/error.h"
#include "support/proc.h"

int mount_table_read(pid_t pid, struct mount_table *table, struct layerfs_error *err)
{
	struct libmnt_iter *iterator = mnt_new_iter(MNT_ITER_FORWARD);
	struct libmnt_fs *mount;
	int ret = -ENOMEM;

	table->parsed = mnt_new_table();
	if (iterator && table->parsed)
		ret = mnt_table_parse_file(table->parsed, proc_path(pid, "mountinfo").text);
	while (ret == 0 && mnt_table_next_fs(table->parsed, iterator, &mount) == 0) {
		const bool is_layerfs = mnt_fs_match_fstype(mount, "fuse.layerfs");
		const char *store = is_layerfs ? mnt_fs_get_source(mount) ?: "" : NULL;

		ret = array_push(&table->entries, (struct mount_entry){ mnt_fs_get_devno(mount),
									mnt_fs_get_root(mount),
									mnt_fs_get_target(mount),
									is_layerfs, store });
	}
	mnt_free_iter(iterator);
	return ret < 0 ? error_cause(err, ret, "cannot read the table of mounts") : 0;
}

void mount_table_free(struct mount_table *table)
{
	free(table->entries.items);
	mnt_unref_table(table->parsed);
}

int mount_table_store(dev_t device, char **store)
{
	CLEANUP(mount_table_free) struct mount_table table = { 0 };
	int ret = mount_table_read(0, &table, NULL);

	FOR_EACH_MOUNT (mount, &table) {
		if (mount->is_layerfs && mount->device == device) {
			*store = strdup(mount->store);
			return *store ? 0 : -ENOMEM;
		}
	}
	return ret ?: -ENOENT;
}

int mountpoint_resolve(const char *path, char resolved[PATH_MAX], struct layerfs_error *err)
{
	CLEANUP(closep) int fd = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
	const struct proc_path link = descriptor_link(fd);
	ssize_t len;

	if (fd < 0)
		return error_errno(err, "mount point '%s'", path);
	len = readlink(link.text, resolved, PATH_MAX - 1);
	if (len < 0)
		return error_errno(err, "mount point '%s': cannot read %s", path, link.text);
	resolved[len] = '\0';
	return 0;
}

int mountpoint_device(const char *path, dev_t *device, struct layerfs_error *err)
{
	CLEANUP(mount_table_free) struct mount_table table = { 0 };
	struct mount_entry top = { 0 };
	int ret = mount_table_read(0, &table, err);

	if (ret < 0)
		return ret;
	FOR_EACH_MOUNT (mount, &table)
		if (strcmp(mount->path, path) == 0)
			top = *mount;
	if (!top.is_layerfs)
		return error_set(err, -ENOENT, "'%s' is not a layerfs mount point", path);
	*device = top.device;
	return 0;
}
