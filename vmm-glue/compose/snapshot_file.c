#include "vmm-glue/compose/snapshot_file.h"

#include <fcntl.h>
#include <limits.h>

#include "layers/store/node_key.h"
#include "support/error.h"
#include "support/io.h"
#include "support/mount_table.h"
#include "support/proc.h"

const char *path_find_id(const char *path, const char *folder, struct layerfs_id *id)
{
	for (const char *at = path; (at = strstr(at, folder)); at++) {
		const char *hex = at + strlen(folder);
		struct layerfs_id found;

		if (hex_decode(found.bytes, hex, sizeof(found.bytes)) &&
		    hex[ID_HEX_DIGITS] == '/') {
			*id = found;
			return at;
		}
	}
	return NULL;
}

int mount_open(const char *mount, const char *path, int flags)
{
	CLEANUP(freep) char *joined = string_format("%s/%s", mount, path);
	int fd;

	if (!joined)
		return -ENOMEM;
	fd = open(joined, flags | O_RDONLY | O_CLOEXEC);
	return fd < 0 ? negative_errno() : fd;
}

static bool is_mount_root(const char *mount, dev_t device)
{
	CLEANUP(closep) int fd = mount_open(mount, "layers", O_PATH | O_DIRECTORY);
	struct stat st;

	return fd >= 0 && fstat(fd, &st) == 0 && st.st_dev == device;
}

/* Both the mount's own path and the file's name may look like a snapshot's directory. */
static int split_path(struct snapshot_file *file)
{
	for (const char *at = file->path; (at = path_find_id(at, SNAPSHOTS_FOLDER, &file->id));
	     at++) {
		free(file->mount);
		file->mount = strndup(file->path, (size_t)(at - file->path));
		if (!file->mount)
			return -ENOMEM;
		if (is_mount_root(file->mount, file->device)) {
			file->name = at + SNAPSHOT_PREFIX_BYTES;
			return 0;
		}
	}
	return -EINVAL;
}

/* The other name of a file at MOUNT/clones/NAME/..., as a new string; or NULL. */
static char *path_in_snapshot(const struct snapshot_file *file, const char *path,
			      const char *clones)
{
	const char *name = strchr(clones + strlen(CLONES_FOLDER), '/');
	CLEANUP(freep) char *link = NULL, *other = NULL;
	CLEANUP(closep) int fd = -1;
	char target[2 * ID_HEX_DIGITS] = "";
	struct layerfs_id id;
	struct stat st;

	link = name ? string_format("%.*s/MAPS", (int)(name - path), path) : NULL;
	if (!link || readlink(link, target, sizeof(target) - 1) < 0 ||
	    !path_find_id(target, SNAPSHOTS_FOLDER, &id))
		return NULL;
	other = string_format("%.*s" SNAPSHOTS_FOLDER "%s%s", (int)(clones - path), path,
			      id_hex(&id).text, name);
	fd = other ? open(other, O_PATH | O_CLOEXEC) : -1;
	if (fd < 0 || fstat(fd, &st) < 0 || st.st_dev != file->device || st.st_ino != file->inode)
		return NULL;
	return TAKE_PTR(other);
}

static int identify(struct snapshot_file *file)
{
	char path[PATH_MAX];
	struct stat st;
	int ret;

	if (fstat(file->fd, &st) < 0)
		return negative_errno();
	if (!S_ISREG(st.st_mode))
		return -EINVAL;
	file->length = (uint64_t)st.st_size;
	file->device = st.st_dev;
	file->inode = st.st_ino;

	ret = descriptor_path(file->fd, path);
	if (ret < 0)
		return ret;
	for (const char *at = path; !file->path && (at = strstr(at, CLONES_FOLDER)); at++)
		file->path = path_in_snapshot(file, path, at);
	if (!file->path)
		file->path = strdup(path);
	return file->path ? split_path(file) : -ENOMEM;
}

int snapshot_file_open(const char *path, struct snapshot_file **out, struct layerfs_error *err)
{
	CLEANUP(snapshot_file_freep) struct snapshot_file *file = calloc(1, sizeof(*file));
	int ret;

	if (!file)
		return error_no_memory(err);
	/* It may be a FIFO. */
	file->fd = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
	if (file->fd < 0)
		/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
		return error_errno(err, "cannot open %s", path);
	ret = identify(file);
	if (ret == -EINVAL)
		return error_set(err, ret, "%s is " NOT_A_SNAPSHOT_FILE, path);
	if (ret < 0)
		return error_cause(err, ret, "cannot tell which snapshot %s is in", path);
	*out = TAKE_PTR(file);
	return 0;
}

int snapshot_file_open_in(const char *mount, const struct layerfs_id *id, const char *name,
			  struct snapshot_file **file, struct layerfs_error *err)
{
	CLEANUP(freep)
	char *path = string_format("%s" SNAPSHOTS_FOLDER "%s/%s", mount, id_hex(id).text, name);

	return path ? snapshot_file_open(path, file, err) : error_no_memory(err);
}

void snapshot_file_free(struct snapshot_file *file)
{
	if (!file)
		return;
	closep(&file->fd);
	free(file->mount);
	free(file->path);
	free(file);
}

int snapshot_file_open_beside(const struct snapshot_file *file, const char *name,
			      struct layerfs_error *err)
{
	char path[PATH_MAX];
	int fd = -ENAMETOOLONG;

	if (snprintf(path, sizeof(path), "snapshots/%s/%s", id_hex(&file->id).text, name) <
	    (int)sizeof(path))
		fd = mount_open(file->mount, path, 0);
	if (fd < 0)
		return error_cause(err, fd, "snapshot %s: cannot open %s", id_hex(&file->id).text,
				   name);
	return fd;
}

int mount_store_path(const char *mount, char **store, struct layerfs_error *err)
{
	struct stat st;
	int ret = stat(mount, &st) < 0 ? negative_errno() : 0;

	if (ret == 0)
		ret = st.st_ino == ROOT_INODE ? mount_table_store(st.st_dev, store) : -ENOENT;
	if (ret < 0)
		return error_cause(err, ret, "is %s a layerfs mount? Cannot find its store", mount);
	return 0;
}
