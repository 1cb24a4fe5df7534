#include "layers/store/store.h"

#include <fcntl.h>
#include <stdarg.h>

#include "support/io.h"

const char *store_area_name(enum store_area area)
{
	static const char *const names[AREA_COUNT] = {
		[AREA_LAYERS] = "layers",
		[AREA_PARTIAL] = "partial",
		[AREA_WORKING_SETS] = "working-sets",
		[AREA_LEARNT] = "learnt",
		[AREA_SIGNATURES] = "signatures",
		[AREA_IMAGES] = "images",
		[AREA_PROVENANCE] = "provenance",
		[AREA_CAPTURES] = "captures",
		[AREA_SNAPSHOTS] = "snapshots",
		[AREA_TAGS] = "tags",
		[AREA_TMP] = "tmp",
		[AREA_CLONES] = "clones",
	};

	return names[area];
}

void store_warn(const struct layerfs_store *store, const char *format, ...)
{
	char text[1024], printable[sizeof(text)];
	va_list values;

	if (!store->warn)
		return;
	va_start(values, format);
	vsnprintf(text, sizeof(text), format, values);
	va_end(values);
	store->warn(store->warn_context, text_printable(printable, sizeof(printable), text));
}

static int read_failure(const struct layerfs_store *store, enum store_area area, const char *name,
			int code, struct layerfs_error *err)
{
	if (code == -EMEDIUMTYPE)
		return error_set(err, -EBADMSG, "%s/%s/%s is not a regular file", store->path,
				 store_area_name(area), name);
	return error_cause(err, code, "cannot read %s/%s/%s", store->path, store_area_name(area),
			   name);
}

int store_open_object(const struct layerfs_store *store, enum store_area area, const char *name,
		      struct stat *st, struct layerfs_error *err)
{
	int dir_fd = store->area_fds[area];
	int fd = dir_fd < 0 ? -ENOENT : open_regular(dir_fd, name, O_RDONLY, st);

	return fd < 0 ? read_failure(store, area, name, fd, err) : fd;
}

int store_inherit_owner(int dir_fd, int fd)
{
	struct stat dir;

	if (fstat(dir_fd, &dir) < 0)
		return negative_errno();
	/* A file system without owners or modes refuses to set them, and loses nothing by it. */
	if (geteuid() == 0 && dir.st_uid != 0 && fchown(fd, dir.st_uid, dir.st_gid) < 0 &&
	    errno != EPERM)
		return negative_errno();
	return 0;
}

int store_inherit_access(const struct layerfs_store *store, enum store_area area, int fd)
{
	int ret = store_inherit_owner(store->area_fds[area], fd);
	struct stat dir, own;

	if (ret < 0)
		return ret;
	if (fstat(store->area_fds[area], &dir) < 0 || fstat(fd, &own) < 0)
		return negative_errno();
	if (!S_ISDIR(own.st_mode) && fchmod(fd, 0600 | (dir.st_mode & 0044)) < 0 && errno != EPERM)
		return negative_errno();
	return 0;
}

int store_sync(const struct layerfs_store *store, enum store_area area, struct layerfs_error *err)
{
	if (fsync(store->area_fds[area]) < 0)
		return error_errno(err, "cannot sync %s/%s", store->path, store_area_name(area));
	return 0;
}

int store_read(const struct layerfs_store *store, enum store_area area, const char *name,
	       size_t limit, char **bytes, size_t *len, struct layerfs_error *err)
{
	struct stat st = { 0 };
	CLEANUP(closep) int fd = store_open_object(store, area, name, &st, err);
	int ret;

	if (fd < 0)
		return fd;
	ret = (uint64_t)st.st_size > limit ? -EFBIG : read_to_end(fd, limit, bytes, len);
	return ret < 0 ? read_failure(store, area, name, ret, err) : 0;
}

bool store_has(const struct layerfs_store *store, enum store_area area, const struct layerfs_id *id)
{
	struct stat st;

	return fstatat(store->area_fds[area], id_hex(id).text, &st, AT_SYMLINK_NOFOLLOW) == 0;
}

int store_each(const struct layerfs_store *store, enum store_area area,
	       int (*visit)(void *context, const char *name, struct layerfs_error *err),
	       void *context, struct layerfs_error *err)
{
	CLEANUP(closedirp) DIR *dir = NULL;
	struct dirent *entry;
	int ret;

	if (store->area_fds[area] < 0)
		return 0;
	dir = open_directory(store->area_fds[area], ".");
	if (!dir)
		return read_failure(store, area, "", negative_errno(), err);
	while ((ret = next_entry(dir, &entry)) > 0) {
		ret = visit(context, entry->d_name, err);
		if (ret != 0)
			return ret;
	}
	return ret < 0 ? read_failure(store, area, "", ret, err) : 0;
}

bool store_name_owner(const char *name, struct layerfs_id *id)
{
	return hex_decode(id->bytes, name, sizeof(id->bytes));
}

void id_list_sort(id_list *ids)
{
	size_t kept = 1;

	if (ids->count == 0)
		return;
	qsort(ids->items, ids->count, sizeof(*ids->items), id_compare);
	for (size_t i = 1; i < ids->count; i++)
		if (!id_equal(&ids->items[i], &ids->items[kept - 1]))
			ids->items[kept++] = ids->items[i];
	ids->count = kept;
}

struct layerfs_id *id_list_find(const id_list *ids, const struct layerfs_id *id)
{
	return ids->count ? bsearch(id, ids->items, ids->count, sizeof(*id), id_compare) : NULL;
}

int id_list_merge(id_list *ids, size_t *sorted, const struct layerfs_id *more, size_t count)
{
	if (array_reserve(ids, count) < 0)
		return -ENOMEM;
	for (size_t i = 0; i < count; i++)
		if (!bsearch(&more[i], ids->items, *sorted, sizeof(*more), id_compare))
			ids->items[ids->count++] = more[i];
	if (ids->count > 2 * *sorted) {
		id_list_sort(ids);
		*sorted = ids->count;
	}
	return 0;
}

static int add_owner(void *ids, const char *name, struct layerfs_error *err)
{
	struct layerfs_id id;

	if (store_name_owner(name, &id) && array_push((id_list *)ids, id) < 0)
		return error_no_memory(err);
	return 0;
}

int store_list(const struct layerfs_store *store, enum store_area area, id_list *ids,
	       struct layerfs_error *err)
{
	int ret = store_each(store, area, add_owner, ids, err);

	id_list_sort(ids);
	return ret;
}
