/* Finding, creating and opening a store's directory. */
#include <fcntl.h>
#include <inttypes.h>
#include <sys/file.h>

#include "layers/lazy/copy/partial.h"
#include "support/address.h"
#include "support/io.h"
#include "support/options.h"
#include "verify/sha256.h"

#define NEW_FORMAT_FILE FORMAT_FILE ".new"

static int default_path(char **path, struct layerfs_error *err)
{
	const char *chosen = environment("LAYERFS_STORE");
	const char *data = environment("XDG_DATA_HOME");
	const char *home = environment("HOME");

	if (chosen)
		*path = strdup(chosen);
	else if (geteuid() == 0)
		*path = strdup("/var/lib/layerfs");
	else if (data && *data == '/')
		*path = string_format("%s/layerfs", data);
	else if (home)
		*path = string_format("%s/.local/share/layerfs", home);
	else
		return error_set(err, -EINVAL, "no store: $HOME is not set; set $LAYERFS_STORE");
	return *path ? 0 : error_no_memory(err);
}

/* Leaves store->fd at -1 if there is no such directory and none is to be made. */
static int open_root(struct layerfs_store *store, const char *path, bool create,
		     struct layerfs_error *err)
{
	struct address meant;

	if (address_is_likely(path, &meant))
		return error_set(
			err, -EDESTADDRREQ,
			"a store is a local directory, not a remote; did you mean 'layerfs "
			"pull %s TAG'? For a directory, put ./ before its name",
			meant.url);
	store->path = realpath(path, NULL);
	if (!store->path && errno == ENOENT && *path) {
		int ret = create ? make_directories(path, 0700) : 0;

		if (ret < 0)
			return error_cause(err, ret, "store %s: cannot create it", path);
		store->path = create ? realpath(path, NULL) : path_absolute(path);
		if (store->path && !create)
			return 0;
	}
	if (store->path)
		store->fd = open(store->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	return store->fd < 0 ? error_errno(err, "store %s: cannot open it", path) : 0;
}

/* -ENOENT if the directory is not a store yet. */
static int check_format(const struct layerfs_store *store, struct layerfs_error *err)
{
	CLEANUP(closep) int fd = open_regular(store->fd, FORMAT_FILE, O_RDONLY, NULL);
	const size_t prefix = strlen(FORMAT_PREFIX);
	char text[64] = "";
	ssize_t len = fd < 0 ? fd : read_full(fd, text, sizeof(text) - 1);
	uint64_t format;

	if (len < 0 && len != -EMEDIUMTYPE)
		return error_cause(err, (int)len, "store %s: cannot read its format", store->path);
	if (strncmp(text, FORMAT_PREFIX, prefix) != 0 ||
	    !decimal_parse(text + prefix, strcspn(text + prefix, "\n"), &format) || format == 0)
		return error_set(err, -EINVAL,
				 "store %s: its file '" FORMAT_FILE
				 "' is damaged, or this is not a "
				 "layerfs store",
				 store->path);
	if (format > STORE_FORMAT)
		return error_set(err, -EPROTONOSUPPORT,
				 "store %s has format %" PRIu64
				 ", newer than format %d, which this "
				 "layerfs reads; upgrade layerfs",
				 store->path, format, STORE_FORMAT);
	return 0;
}

static int write_format(const struct layerfs_store *store)
{
	CLEANUP(closep) int fd = -1;
	CLEANUP(closep) int parent = openat(store->fd, "..", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	char text[32];
	int ret;

	unlinkat(store->fd, NEW_FORMAT_FILE, 0);
	fd = openat(store->fd, NEW_FORMAT_FILE, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	if (fd < 0)
		return negative_errno();
	snprintf(text, sizeof(text), FORMAT_PREFIX "%d\n", STORE_FORMAT);
	ret = write_all(fd, text, strlen(text));
	if (ret < 0)
		return ret;
	if (fsync(fd) < 0 || (parent >= 0 && fsync(parent) < 0) ||
	    renameat(store->fd, NEW_FORMAT_FILE, store->fd, FORMAT_FILE) < 0)
		return negative_errno();
	return 0;
}

/* Call with the directory locked. -ENOENT if it is no store, and is not to become one. */
static int settle_format(const struct layerfs_store *store, bool create, struct layerfs_error *err)
{
	int ret = check_format(store, err);

	if (ret != -ENOENT)
		return ret;
	/* gc would delete another program's files from a directory of such a name. */
	for (enum store_area area = 0; area < AREA_COUNT; area++)
		if (faccessat(store->fd, store_area_name(area), F_OK, AT_SYMLINK_NOFOLLOW) == 0)
			return error_set(
				err, -ENOTEMPTY,
				"%s is not a layerfs store: it holds '%s' but no file '" FORMAT_FILE
				"'; choose a new or empty directory",
				store->path, store_area_name(area));
	if (!create)
		return -ENOENT;
	ret = write_format(store);
	if (ret < 0) {
		unlinkat(store->fd, NEW_FORMAT_FILE, 0);
		return error_cause(err, ret, "store %s: cannot create it", store->path);
	}
	return 0;
}

static int open_area(struct layerfs_store *store, enum store_area area, struct layerfs_error *err)
{
	const int flags = O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC;
	const char *name = store_area_name(area);
	int fd = openat(store->fd, name, flags);
	struct stat like;

	if (fd < 0 && errno == ENOENT) {
		if (mkdirat(store->fd, name, 0700) == 0 || errno == EEXIST)
			fd = openat(store->fd, name, flags);
		else if (errno == EROFS || errno == EACCES ||
			 (!store->is_new && (errno == ENOSPC || errno == EDQUOT)))
			return 0;
		/* Root may be the first to open a user's store that lacks it. */
		if (fd >= 0 && store_inherit_owner(store->fd, fd) < 0)
			return error_errno(err, "store %s: cannot create '%s'", store->path, name);
		/* Who could list an older store before may still. */
		if (fd >= 0 && area == AREA_PROVENANCE &&
		    fstat(store->area_fds[AREA_IMAGES], &like) == 0)
			fchmod(fd, like.st_mode & 07777);
	}
	/* A store that is shared for reading need not share these. */
	if (fd < 0 && errno == EACCES &&
	    (area == AREA_LEARNT || area == AREA_PROVENANCE || area == AREA_CAPTURES ||
	     area == AREA_CLONES))
		return 0;
	if (fd < 0 && (errno == ELOOP || errno == ENOTDIR))
		return error_set(err, -ENOTDIR,
				 "store %s: '%s' is a symlink or a file, and must be a directory",
				 store->path, name);
	if (fd < 0)
		return error_errno(err, "store %s: cannot open '%s'", store->path, name);
	store->area_fds[area] = fd;
	return 0;
}

void store_renew_area(const struct layerfs_store *store, enum store_area area)
{
	struct layerfs_store anew = { .fd = store->fd, .path = store->path };
	struct stat st;

	if (fstat(store->area_fds[area], &st) < 0 || st.st_nlink > 0)
		return;
	memset(anew.area_fds, -1, sizeof(anew.area_fds));
	open_area(&anew, area, NULL);
	/* Under the same number, for the other threads. */
	dup3(anew.area_fds[area], store->area_fds[area], O_CLOEXEC);
	closep(&anew.area_fds[area]);
}

static int open_contents(struct layerfs_store *store, bool create, struct layerfs_error *err)
{
	int ret = store->fd < 0 ? -ENOENT : check_format(store, err);

	store->is_new = ret == -ENOENT;
	if (store->is_new && store->fd >= 0) {
		while (flock(store->fd, LOCK_EX) < 0 && errno == EINTR)
			;
		ret = settle_format(store, create, err);
		flock(store->fd, LOCK_UN);
	}
	store->is_absent = ret == -ENOENT && !create;
	if (store->is_absent)
		return 0;
	for (enum store_area area = 0; ret == 0 && area < AREA_COUNT; area++)
		ret = open_area(store, area, err);
	return ret;
}

int store_open(const char *path, bool create, struct layerfs_store **out, struct layerfs_error *err)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = calloc(1, sizeof(*store));
	CLEANUP(freep) char *chosen = NULL;
	int ret;

	if (!store)
		return error_no_memory(err);
	store->fd = -1;
	store->opener = &offline_opener;
	memset(store->area_fds, -1, sizeof(store->area_fds));
	pthread_mutex_init(&store->layers_lock, NULL);

	ret = path ? 0 : default_path(&chosen, err);
	if (ret == 0)
		/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
		ret = open_root(store, path ? path : chosen, create, err);
	if (ret == 0)
		ret = open_contents(store, create, err);
	if (ret == 0)
		*out = TAKE_PTR(store);
	return ret;
}

int layerfs_store_open(const char *path, struct layerfs_store **store, struct layerfs_error *err)
{
	return store_open(path, true, store, err);
}

int layerfs_store_open_with(const char *path, const struct layerfs_store_options *options,
			    struct layerfs_store **store, struct layerfs_error *err)
{
	int ret = OPTIONS_CHECK(options, LAYERFS_STORE_NO_CREATE, err);

	if (ret == 0)
		ret = store_open(path, !(options->flags & LAYERFS_STORE_NO_CREATE), store, err);
	if (ret != 0)
		return ret;
	(*store)->progress = options->progress ? &options->progress->state : NULL;
	(*store)->warn = options->warn;
	(*store)->warn_context = options->context;
	return 0;
}

int store_reopen(const struct layerfs_store *store, struct layerfs_store **again,
		 struct layerfs_error *err)
{
	const struct layerfs_store_options options = {
		.progress = (struct layerfs_progress *)store->progress,
		.warn = store->warn,
		.context = store->warn_context,
		.flags = LAYERFS_STORE_NO_CREATE,
	};

	return layerfs_store_open_with(store->path, &options, again, err);
}

const char *layerfs_store_path(const struct layerfs_store *store)
{
	return store->path;
}

bool layerfs_store_is_new(const struct layerfs_store *store)
{
	return store->is_new;
}

void layerfs_version(struct layerfs_version *version)
{
	*version = (struct layerfs_version){ LAYERFS_VERSION, sha256_hasher_name(),
					     .store_format = STORE_FORMAT };
}

void layerfs_store_close(struct layerfs_store *store)
{
	if (!store)
		return;
	if (store->fetcher)
		store->stop_fetcher(store->fetcher);
	for (size_t area = 0; area < AREA_COUNT; area++)
		closep(&store->area_fds[area]);
	closep(&store->fd);
	pthread_mutex_destroy(&store->layers_lock);
	free(store->path);
	free(store);
}
