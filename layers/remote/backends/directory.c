/* The back end for another store's directory. Reading changes nothing in it. */
#include <fcntl.h>

#include "layers/records/signature.h"
#include "layers/remote/backends/store_layout.h"
#include "layers/remote/http/url.h"
#include "layers/store/lease.h"
#include "layers/store/staging.h"
#include "layers/store/tag.h"
#include "support/io.h"

#define COPY_BYTES (256 * KIB)
#define WRITEBACK_BYTES (4 * MIB)

struct directory {
	struct remote remote;
	/* Once something is written. */
	struct layerfs_store *store;
	int leases;
};

char *directory_absolute(const char *path)
{
	return path[0] == '/' ? strdup(path) : realpath(path, NULL) ?: path_absolute(path);
}

static int directory_open(struct remote *remote, struct layerfs_error *err)
{
	char *absolute = directory_absolute(remote->location);

	if (!absolute)
		return error_errno(err, "cannot tell the working directory");
	free(remote->location);
	remote->location = absolute;
	return 0;
}

static void directory_close(struct remote *remote)
{
	struct directory *directory = CONTAINER_OF(remote, struct directory, remote);

	if (directory->store) {
		closep(&directory->leases);
		layerfs_store_close(directory->store);
	}
}

/* Follows no symlink within the store. */
static int open_object(const struct remote *remote, const struct remote_object *object,
		       struct stat *st, struct layerfs_error *err)
{
	CLEANUP(closep)
	int root = open(location_directory(remote->location), O_PATH | O_DIRECTORY | O_CLOEXEC);
	CLEANUP(closep) int area = -1;
	const char *slash = strchr(object->path, '/');
	char area_name[sizeof(object->path)] = ".";
	int fd;

	/* Not -ENOENT: a mount waits for a file system that may come back. */
	if (root < 0)
		return error_set(err, -ENOLINK, "cannot open the directory: %s", strerror(errno));
	if (slash)
		snprintf(area_name, sizeof(area_name), "%.*s", (int)(slash - object->path),
			 object->path);
	area = openat(root, area_name, O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
	if (area < 0)
		return error_errno(err, "cannot open %s", object->path);
	fd = open_regular(area, slash ? slash + 1 : object->path, O_RDONLY, st);
	if (fd == -EMEDIUMTYPE)
		return error_set(err, -EBADMSG, "%s is not a regular file", object->path);
	return fd < 0 ? error_cause(err, fd, "cannot open %s", object->path) : fd;
}

static int directory_get(struct remote *remote, const struct remote_object *object, size_t limit,
			 byte_list *bytes, struct backoff *backoff, struct layerfs_error *err)
{
	CLEANUP(closep) int fd = open_object(remote, object, NULL, err);
	int ret;

	if (fd < 0)
		return fd;
	backoff->traffic->requests++;
	ret = read_to_end(fd, limit, &bytes->items, &bytes->count);
	bytes->capacity = bytes->count;
	return ret < 0 ? error_cause(err, ret, "cannot read %s", object->path) : 0;
}

static int read_range(int fd, struct section range, uint8_t *buf, const struct range_read *read,
		      struct backoff *backoff, struct layerfs_error *err)
{
	for (uint64_t done = 0; done < range.size; done += COPY_BYTES) {
		size_t len = (size_t)MIN(COPY_BYTES, range.size - done);
		int ret = pread_exact(fd, buf, len, range.offset + done);

		if (ret < 0)
			return error_cause(err, ret, "cannot read");
		backoff->since_ns = now_ns();
		ret = backoff_check(backoff, 0, err);
		if (ret == 0)
			ret = read->take(read->context, range.offset + done, buf, len, err);
		if (ret < 0)
			return ret;
	}
	return 0;
}

static int directory_read(struct remote *remote, const struct remote_object *object,
			  struct range_read *read, struct backoff *backoff,
			  struct layerfs_error *err)
{
	CLEANUP(freep) uint8_t *buf = malloc(COPY_BYTES);
	struct stat st = { 0 };
	CLEANUP(closep) int fd = open_object(remote, object, &st, err);
	int ret;

	if (fd < 0)
		/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
		return fd;
	if (!buf)
		return error_no_memory(err);
	backoff->traffic->requests++;
	ret = range_read_check_size(read, (uint64_t)st.st_size, err);
	for (size_t i = 0; ret == 0 && i < read->count; i++)
		ret = read_range(fd, read->ranges[i], buf, read, backoff, err);
	return ret;
}

static int directory_list(struct remote *remote, enum store_area area, const char *start,
			  entry_list *entries, const struct backoff *policy,
			  struct layerfs_error *err)
{
	CLEANUP(freep) char *path = string_format("%s/%s", remote->location, store_area_name(area));
	CLEANUP(closedirp) DIR *dir = path ? open_directory(AT_FDCWD, path) : NULL;
	struct dirent *file;
	int ret;

	(void)start;
	(void)policy;
	if (!dir)
		return errno == ENOENT ? 0 : error_errno(err, "cannot open the folder");
	while ((ret = next_entry(dir, &file)) > 0) {
		struct remote_entry entry = { .area = area };
		struct stat st;

		if (strlen(file->d_name) >= sizeof(entry.name) ||
		    fstatat(dirfd(dir), file->d_name, &st, AT_SYMLINK_NOFOLLOW) < 0)
			continue;
		memcpy(entry.name, file->d_name, strlen(file->d_name));
		entry.size = (uint64_t)st.st_size;
		entry.written_us = (uint64_t)MAX(st.st_mtim.tv_sec, 0) * 1000000 +
				   (uint64_t)st.st_mtim.tv_nsec / 1000;
		if (array_push(entries, entry) < 0)
			return error_no_memory(err);
	}
	return ret < 0 ? error_cause(err, ret, "cannot read the folder") : 0;
}

static int open_for_writing(struct directory *directory, struct layerfs_error *err)
{
	int ret;

	if (directory->store)
		return 0;
	directory->leases = -1;
	ret = layerfs_store_open(directory->remote.location, &directory->store, err);
	if (ret == 0)
		directory->leases = lease_holder_open(directory->store, err);
	return ret ?: MIN(directory->leases, 0);
}

static int directory_remove(struct remote *remote, const struct remote_object *object,
			    struct backoff *backoff, struct layerfs_error *err)
{
	struct directory *directory = CONTAINER_OF(remote, struct directory, remote);
	int ret =
		open_for_writing(directory, err)
			?: layerfs_tag_remove(directory->store, strchr(object->path, '/') + 1, err);

	(void)backoff;
	return ret == -ENOENT ? 0 : ret;
}

/* The leases keep that store's gc from what the push has put, or has found there. */
static int directory_begin_push(struct remote *remote, const struct manifest *manifest,
				const struct backoff *policy, struct layerfs_error *err)
{
	struct directory *directory = CONTAINER_OF(remote, struct directory, remote);
	int ret = open_for_writing(directory, err)
			  ?: lease_take(directory->leases, &manifest->id, err);

	(void)policy;
	for (size_t i = 0; ret == 0 && i < manifest->layer_count; i++)
		ret = lease_take(directory->leases, &manifest->layers[i], err);
	return ret;
}

static int write_body(int fd, const struct http_body *body, struct layerfs_error *err)
{
	CLEANUP(freep) uint8_t *buf = malloc(COPY_BYTES);

	if (!buf)
		return error_no_memory(err);
	for (uint64_t done = 0; done < body->size; done += COPY_BYTES) {
		size_t len = (size_t)MIN(COPY_BYTES, body->size - done);
		int ret = http_body_read(body, buf, len, done, err);

		if (ret < 0)
			return ret;
		ret = write_all(fd, buf, len);
		if (ret < 0)
			return error_cause(err, ret, "cannot write");
		/* The disk works while the next bytes are read and sealed. */
		if ((done + len) % WRITEBACK_BYTES == 0)
			sync_file_range(fd, (off_t)(done + len - WRITEBACK_BYTES), WRITEBACK_BYTES,
					SYNC_FILE_RANGE_WRITE);
		ret = progress_advance(body->progress, len, err);
		if (ret < 0)
			return ret;
	}
	/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
	return 0;
}

static enum store_area area_of(const struct remote_object *object)
{
	enum store_area area = 0;

	while (!string_starts(object->path, store_area_name(area)))
		area++;
	return area;
}

/* Under that store's lock, so that pushes and signers at once lose none of each other's. */
static int add_signatures(struct layerfs_store *store, const struct upload *upload,
			  struct layerfs_error *err)
{
	CLEANUP(array_freep) signer_list signers = { 0 };
	struct layerfs_id id;
	int ret;

	store_name_owner(strchr(upload->object->path, '/') + 1, &id);
	ret = signers_parse(&signers, upload->body.bytes, upload->body.size, &id, err);
	return ret < 0 ? ret : signers_save(&signers, store, &id, err);
}

static int directory_put(struct remote *remote, const struct upload *upload,
			 const struct backoff *policy, struct layerfs_error *err)
{
	struct directory *directory = CONTAINER_OF(remote, struct directory, remote);
	CLEANUP(staging_freep) struct staging *staging = NULL;
	CLEANUP(staged_file_close) struct staged_file file = { .fd = -1 };
	int ret;

	(void)policy;
	if (area_of(upload->object) == AREA_SIGNATURES && !upload->object->seal.is_set &&
	    !strchr(upload->object->path, '.'))
		return add_signatures(directory->store, upload, err);
	ret = open_for_writing(directory, err) ?: staging_begin(directory->store, &staging, err);
	if (ret == 0)
		ret = staging_create(staging, &file, err);
	if (ret < 0)
		return ret;
	upload->object->size = upload->body.size;
	ret = write_body(file.fd, &upload->body, err);
	if (ret == 0)
		ret = staging_keep(staging, &file, area_of(upload->object),
				   strchr(upload->object->path, '/') + 1, err);
	return ret < 0 ? ret : staging_publish(staging, err);
}

/* What the tag names now may have got there by an import, and so lack the tag of its ID. */
static int keep_displaced(struct directory *directory, const char *tag,
			  const struct backoff *policy, struct layerfs_error *err)
{
	struct layerfs_id id;
	int ret;

	if (tag_read(directory->store, tag, &id, NULL) < 0)
		return 0;
	ret = lease_take(directory->leases, &id, err);
	if (ret < 0 || !store_has(directory->store, AREA_SNAPSHOTS, &id))
		return ret;
	return store_layout_put_tag(&directory->remote, tag_of_id(&id).text, &id, policy, err);
}

/* A layer that was found there may be from a push that died between its rename and its sync. */
static int directory_commit(struct remote *remote, const struct inventory *inventory,
			    const char *tag, const struct backoff *policy,
			    struct layerfs_error *err)
{
	struct directory *directory = CONTAINER_OF(remote, struct directory, remote);
	int ret = store_sync(directory->store, AREA_LAYERS, err);

	if (ret == 0)
		ret = keep_displaced(directory, tag, policy, err);
	return ret < 0 ? ret : store_layout_commit(remote, inventory, tag, policy, err);
}

struct key_search {
	const struct layerfs_id *id;
	key_name_list *keys;
};

static int note_key(void *context, const char *name, struct layerfs_error *err)
{
	const struct key_search *search = context;
	struct layerfs_id owner;
	struct key_name key;

	if (!store_name_owner(name, &owner) || !id_equal(&owner, search->id) ||
	    name[ID_HEX_DIGITS] != '.' ||
	    !key_name_parse(name + ID_HEX_DIGITS + 1, strlen(name) - ID_HEX_DIGITS - 1, &key))
		return 0;
	return array_push(search->keys, key) < 0 ? error_no_memory(err) : 0;
}

/* Only encrypted signatures lie one by one, and only a push needs to find them all. */
static int directory_list_signatures(struct remote *remote, const struct layerfs_id *id,
				     key_name_list *keys, struct backoff *backoff,
				     struct layerfs_error *err)
{
	const struct layerfs_store *store = CONTAINER_OF(remote, struct directory, remote)->store;

	(void)backoff;
	return store ? store_each(store, AREA_SIGNATURES, note_key,
				  &(struct key_search){ id, keys }, err)
		     : 0;
}

const struct remote_ops directory_ops = {
	.size = sizeof(struct directory),
	.open = directory_open,
	.close = directory_close,
	.resolve = store_layout_resolve,
	.ping = store_layout_ping,
	.get = directory_get,
	.read = directory_read,
	.list = directory_list,
	.remove = directory_remove,
	.begin_push = directory_begin_push,
	.put = directory_put,
	.commit = directory_commit,
	.get_signature = store_layout_get_signature,
	.list_signatures = directory_list_signatures,
};
