#include "layers/store/staging.h"

#include <fcntl.h>
#include <sys/random.h>

#include "layers/store/lease.h"
#include "layers/store/tag.h"
#include "support/io.h"

struct kept_file {
	unsigned number;
	enum store_area area;
	char *name;
};

struct staging {
	struct layerfs_store *store;
	struct layerfs_id id; /* random: the folder's name, and what its lease is on */
	int lease, fd;
	atomic_uint file_count;
	pthread_mutex_t lock; /* for @kept */
	ARRAY(struct kept_file) kept;
};

struct number_name {
	char text[16];
};

static struct number_name number_name(unsigned number)
{
	struct number_name name;

	snprintf(name.text, sizeof(name.text), "%u", number);
	return name;
}

int staging_failure(const struct staging *staging, int code, struct layerfs_error *err)
{
	if (code == -ENOSPC || code == -EDQUOT)
		return error_set(
			err, code,
			"cannot write to store %s: %s; free some space, or run 'layerfs gc'",
			staging->store->path, strerror(-code));
	return error_cause(err, code, "cannot write to store %s", staging->store->path);
}

static int create_folder(struct staging *staging)
{
	int tmp_fd = staging->store->area_fds[AREA_TMP];
	struct id_hex name = id_hex(&staging->id);

	if (tmp_fd < 0)
		return -EROFS;
	if (mkdirat(tmp_fd, name.text, 0700) < 0)
		return negative_errno();
	staging->fd = openat(tmp_fd, name.text, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
	return staging->fd < 0 ? negative_errno()
			       : store_inherit_access(staging->store, AREA_TMP, staging->fd);
}

int staging_begin(struct layerfs_store *store, struct staging **out, struct layerfs_error *err)
{
	CLEANUP(staging_freep) struct staging *staging = malloc(sizeof(*staging));
	int ret;

	if (!staging)
		return error_no_memory(err);
	*staging = (struct staging){
		.store = store, .lease = -1, .fd = -1, .lock = PTHREAD_MUTEX_INITIALIZER
	};
	if (getrandom(&staging->id, sizeof(staging->id), 0) != sizeof(staging->id))
		return error_errno(err, "cannot get random bytes");
	staging->lease = lease_holder_open(store, err);
	ret = staging->lease < 0 ? staging->lease : lease_take(staging->lease, &staging->id, err);
	if (ret < 0)
		return ret;
	ret = create_folder(staging);
	if (ret < 0)
		return staging_failure(staging, ret, err);
	*out = TAKE_PTR(staging);
	return 0;
}

void staging_free(struct staging *staging)
{
	if (!staging)
		return;
	closep(&staging->fd);
	/* What this fails to remove, gc will. */
	remove_tree(staging->store->area_fds[AREA_TMP], id_hex(&staging->id).text);
	closep(&staging->lease);
	for (size_t i = 0; i < staging->kept.count; i++)
		free(staging->kept.items[i].name);
	free(staging->kept.items);
	free(staging);
}

int staging_create(struct staging *staging, struct staged_file *file, struct layerfs_error *err)
{
	file->number = staging->file_count++;
	file->fd = openat(staging->fd, number_name(file->number).text,
			  O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	return file->fd < 0 ? staging_failure(staging, negative_errno(), err) : 0;
}

int staging_take(struct staging *staging, enum store_area area, const char *name,
		 struct staged_file *file, struct layerfs_error *err)
{
	file->number = staging->file_count++;
	if (renameat(staging->store->area_fds[area], name, staging->fd,
		     number_name(file->number).text) < 0)
		return staging_failure(staging, negative_errno(), err);
	return 0;
}

static int note_kept(struct staging *staging, unsigned number, enum store_area area,
		     const char *name, struct layerfs_error *err)
{
	struct kept_file kept = { number, area, strdup(name) };
	LOCK_SCOPE(&staging->lock);

	if (kept.name && array_push(&staging->kept, kept) == 0)
		return 0;
	free(kept.name);
	return error_no_memory(err);
}

int staging_keep(struct staging *staging, const struct staged_file *file, enum store_area area,
		 const char *name, struct layerfs_error *err)
{
	int ret = store_inherit_access(staging->store, area, file->fd);

	if (ret == 0 && fsync(file->fd) < 0)
		ret = negative_errno();
	if (ret < 0)
		return staging_failure(staging, ret, err);
	/* Pages belong in RAM once, as the mount serves them, and not compressed beside that. */
	if (area == AREA_LAYERS)
		posix_fadvise(file->fd, 0, 0, POSIX_FADV_DONTNEED);
	return note_kept(staging, file->number, area, name, err);
}

int staging_put(struct staging *staging, enum store_area area, const char *name, const void *bytes,
		size_t len, struct layerfs_error *err)
{
	CLEANUP(staged_file_close) struct staged_file file = { .fd = -1 };
	int ret = staging_create(staging, &file, err);

	if (ret < 0)
		return ret;
	ret = write_all(file.fd, bytes, len);
	if (ret < 0)
		return staging_failure(staging, ret, err);
	return staging_keep(staging, &file, area, name, err);
}

int staging_put_private(struct staging *staging, enum store_area area, const char *name,
			const void *bytes, size_t len, struct layerfs_error *err)
{
	CLEANUP(staged_file_close) struct staged_file file = { .fd = -1 };
	int ret = staging_create(staging, &file, err);

	if (ret < 0)
		return ret;
	ret = store_inherit_access(staging->store, area, file.fd);
	if (ret == 0 && fchmod(file.fd, 0600) < 0)
		ret = negative_errno();
	if (ret == 0)
		ret = write_all(file.fd, bytes, len);
	if (ret == 0 && fsync(file.fd) < 0)
		ret = negative_errno();
	return ret < 0 ? staging_failure(staging, ret, err)
		       : note_kept(staging, file.number, area, name, err);
}

int staging_put_tag(struct staging *staging, const char *tag, const struct layerfs_id *id,
		    struct layerfs_error *err)
{
	char text[sizeof(ID_PREFIX) + ID_HEX_DIGITS + 1];
	int ret = layerfs_tag_check(tag, err);

	snprintf(text, sizeof(text), ID_PREFIX "%s\n", id_hex(id).text);
	return ret < 0 ? ret : staging_put(staging, AREA_TAGS, tag, text, strlen(text), err);
}

static int publish_file(struct staging *staging, const struct kept_file *file)
{
	struct number_name from = number_name(file->number);
	int area_fd = staging->store->area_fds[file->area];

	if (renameat(staging->fd, from.text, area_fd, file->name) == 0)
		return 0;
	/* A directory in an object's place is damage like any other, which a good copy repairs. */
	if (errno != EISDIR ||
	    renameat2(staging->fd, from.text, area_fd, file->name, RENAME_EXCHANGE) < 0)
		return negative_errno();
	return 0;
}

static int publish_area(struct staging *staging, enum store_area area, struct layerfs_error *err)
{
	bool changed = false;
	int ret;

	for (size_t i = 0; i < staging->kept.count; i++) {
		if (staging->kept.items[i].area != area)
			continue;
		ret = publish_file(staging, &staging->kept.items[i]);
		if (ret < 0)
			return staging_failure(staging, ret, err);
		changed = true;
	}
	ret = changed ? store_sync(staging->store, area, err) : 0;
	if (ret < 0 && area == AREA_TAGS)
		return error_context(err, ret, "the tag has moved, but a crash may move it back");
	return ret;
}

int staging_publish(struct staging *staging, struct layerfs_error *err)
{
	CLEANUP(lease_end_turnp) int turn = lease_exclude_gc(staging->store, err);
	int ret = turn < 0 ? turn : progress_advance(staging->store->progress, 0, err);

	/* The areas themselves may be new. This costs little when they are not. */
	if (ret == 0 && fsync(staging->store->fd) < 0)
		ret = staging_failure(staging, negative_errno(), err);
	for (enum store_area area = 0; ret == 0 && area < AREA_COUNT; area++)
		ret = publish_area(staging, area, err);
	while (ret == 0 && staging->kept.count > 0)
		free(staging->kept.items[--staging->kept.count].name);
	return ret;
}
