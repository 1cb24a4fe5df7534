/* Checked bytes out of the store and into plain files, sparse where they can be. */
#include <fcntl.h>
#include <libgen.h>

#include "layers/read/snapshot.h"
#include "layers/write/source_stack.h"
#include "support/io.h"

struct output {
	int fd;
	const char *name;
	bool sparse;	 /* zeros can be seeked over */
	uint64_t length; /* of the file that is exported */
	uint64_t done;
	struct progress *progress;
};

static int write_failure(const struct output *out, int code, struct layerfs_error *err)
{
	return error_cause(err, code, "cannot write %s", out->name);
}

static int skip_to(struct output *out, uint64_t offset, struct layerfs_error *err)
{
	static uint8_t zeros[256 * KIB];

	while (out->done < offset) {
		uint64_t len =
			out->sparse ? offset - out->done : MIN(offset - out->done, sizeof(zeros));
		int ret = 0;

		if (!out->sparse)
			ret = write_all(out->fd, zeros, len);
		else if (lseek(out->fd, (off_t)len, SEEK_CUR) < 0)
			ret = negative_errno();
		if (ret < 0)
			return write_failure(out, ret, err);
		out->done += len;
		if (progress_advance(out->progress, len, err) < 0)
			return -ECANCELED;
	}
	return 0;
}

static int write_batch(void *context, const struct page_batch *batch, struct layerfs_error *err)
{
	struct output *out = context;
	const uint8_t *bytes = batch->bytes;

	for (size_t i = 0; i < batch->run_count; i++) {
		uint64_t offset = batch->runs[i].page * PAGE_BYTES;
		size_t len = MIN(batch->runs[i].count * PAGE_BYTES, out->length - offset);
		int ret = skip_to(out, offset, err);

		if (ret < 0)
			return ret;
		ret = write_all(out->fd, bytes, len);
		if (ret < 0)
			return write_failure(out, ret, err);
		bytes += len;
		out->done += len;
	}
	return 0;
}

/* Whatever the umask, or the mode of a file that was opened for us. Not everyone may change it. */
static int make_private(int fd)
{
	struct stat st;

	if (fstat(fd, &st) < 0)
		return negative_errno();
	if (S_ISREG(st.st_mode) && fchmod(fd, 0600) < 0 && errno != EPERM && errno != EOPNOTSUPP &&
	    errno != ENOSYS)
		return negative_errno();
	return 0;
}

/* What was exported may be the only copy a moment later. A pipe has nothing to sync. */
static int sync_output(int fd)
{
	return fsync(fd) < 0 && errno != EINVAL && errno != EROFS ? negative_errno() : 0;
}

/* One that may be written to but not read cannot be opened for this. */
static int sync_directory_of(const char *path, struct layerfs_error *err)
{
	CLEANUP(closep) int fd = open(dirname(strdupa(path)), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	int ret = fd >= 0 ? sync_output(fd) : errno == EACCES ? 0 : negative_errno();

	return ret < 0 ? error_cause(err, ret, "cannot sync the directory of %s", path) : 0;
}

/* Seeking leaves zeros only at the end of a regular file. */
static bool can_leave_holes(int fd)
{
	struct stat st;

	return fstat(fd, &st) == 0 && S_ISREG(st.st_mode) && !(fcntl(fd, F_GETFL) & O_APPEND) &&
	       lseek(fd, 0, SEEK_CUR) >= st.st_size;
}

static int write_file(struct layerfs_snapshot *snapshot, const char *file, int fd, const char *name,
		      struct layerfs_error *err)
{
	struct output out = { .fd = fd,
			      .name = name,
			      .sparse = can_leave_holes(fd),
			      .progress = snapshot_store(snapshot)->progress };
	CLEANUP(source_freep) struct page_source *source = NULL;
	const struct stack *stack;
	int ret = snapshot_stack(snapshot, file, &stack, err);

	if (ret == 0)
		ret = stack_source_new(stack, stack->length, NULL, &source, err);
	if (ret < 0)
		return ret;
	ret = make_private(fd);
	if (ret < 0)
		return write_failure(&out, ret, err);
	out.length = stack->length;
	progress_expect(out.progress, out.length);
	ret = source_drain(source, out.progress, write_batch, &out, err);
	if (ret == 0)
		ret = skip_to(&out, out.length, err);
	if (ret < 0)
		return ret;
	ret = out.sparse && ftruncate(fd, lseek(fd, 0, SEEK_CUR)) < 0 ? negative_errno()
								      : sync_output(fd);
	return ret < 0 ? write_failure(&out, ret, err) : 0;
}

int layerfs_export_fd(struct layerfs_snapshot *snapshot, const char *file, int fd,
		      struct layerfs_error *err)
{
	return write_file(snapshot, file, fd, "the output", err);
}

/* Writes beside @path and renames, so that no partial file ever has that name. */
static int write_and_rename(struct layerfs_snapshot *snapshot, const char *file, const char *path,
			    struct layerfs_error *err)
{
	const char *slash = strrchr(path, '/');
	CLEANUP(freep) char *temporary = NULL;
	int fd, ret;

	if (asprintf(&temporary, "%.*s.layerfs-%d-%lx", slash ? (int)(slash + 1 - path) : 0, path,
		     gettid(), (unsigned long)now_ns()) < 0) {
		temporary = NULL;
		return error_no_memory(err);
	}
	fd = open(temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	if (fd < 0)
		return error_errno(err, "cannot create %s", path);
	ret = write_file(snapshot, file, fd, path, err);
	if ((close(fd) < 0 && ret == 0) || (ret == 0 && rename(temporary, path) < 0))
		ret = error_errno(err, "cannot write %s", path);
	if (ret < 0)
		unlink(temporary);
	return ret < 0 ? ret : sync_directory_of(path, err);
}

/* A rename would not reach the descriptor that such a path names. */
static bool names_descriptor(const char *path)
{
	static const char *const prefixes[] = { "/dev/std", "/dev/fd/", "/proc/" };

	for (size_t i = 0; i < ARRAY_SIZE(prefixes); i++)
		if (strncmp(path, prefixes[i], strlen(prefixes[i])) == 0)
			return true;
	return false;
}

static int export_file(struct layerfs_snapshot *snapshot, const char *file, const char *destination,
		       struct layerfs_error *err)
{
	CLEANUP(freep) char *path = NULL;
	CLEANUP(closep) int fd = -1;
	struct stat st;

	if (stat(destination, &st) < 0)
		return write_and_rename(snapshot, file, destination, err);
	if (S_ISDIR(st.st_mode)) {
		path = string_format("%s/%s", destination,
				     strrchr(file, '/') ? strrchr(file, '/') + 1 : file);
		if (path && stat(path, &st) == 0 && S_ISDIR(st.st_mode))
			return error_set(err, -EISDIR, "%s is a directory", path);
		return path ? export_file(snapshot, file, path, err) : error_no_memory(err);
	}
	if (S_ISREG(st.st_mode) && !names_descriptor(destination))
		path = realpath(destination, NULL);
	if (path)
		return write_and_rename(snapshot, file, path, err);
	fd = open(destination, O_WRONLY | O_TRUNC | O_NOCTTY | O_CLOEXEC);
	if (fd < 0)
		return error_errno(err, "cannot open %s", destination);
	return write_file(snapshot, file, fd, destination, err);
}

/* Makes those above it too. */
static int make_private_directory(const char *path, struct layerfs_error *err)
{
	const char *parent = dirname(strdupa(path));
	int ret = 0;

	if (strcmp(parent, path) != 0 && access(parent, F_OK) < 0 && errno == ENOENT)
		ret = make_private_directory(parent, err);
	if (ret < 0)
		return ret;
	/* A name like new/. or new/../new is there by now. */
	if (mkdir(path, 0700) < 0)
		return errno == EEXIST ? 0 : error_errno(err, "cannot create %s", path);
	chmod(path, 0700); /* only gives back what the umask took */
	return sync_directory_of(path, err);
}

/* Returns 1 if it made the directory, and 0 if it found it empty. */
static int prepare_directory(const char *directory, struct layerfs_error *err)
{
	CLEANUP(closedirp) DIR *dir = opendir(directory);
	struct dirent *entry;
	int ret;

	if (!dir && errno == ENOENT && *directory)
		return make_private_directory(directory, err) ?: 1;
	ret = dir ? next_entry(dir, &entry) : negative_errno();
	if (ret > 0)
		return error_set(
			err, -ENOTEMPTY,
			"%s is not empty, and old files must not mix with a snapshot's; export "
			"to a new or empty directory",
			directory);
	return ret < 0 ? error_cause(err, ret, "cannot export to %s", directory) : 0;
}

static int export_entry(struct layerfs_snapshot *snapshot, const struct manifest_entry *entry,
			const char *directory, struct layerfs_error *err)
{
	CLEANUP(freep) char *path = string_format("%s/%s", directory, entry->path);

	if (!path)
		return error_no_memory(err);
	if (!entry->is_directory)
		return write_and_rename(snapshot, entry->path, path, err);
	return make_private_directory(path, err);
}

static int export_tree(struct layerfs_snapshot *snapshot, const char *directory,
		       struct layerfs_error *err)
{
	const struct manifest *manifest = snapshot_manifest(snapshot);
	int made = prepare_directory(directory, err), ret = MIN(made, 0);
	size_t done = 0;

	while (ret == 0 && done < manifest->entry_count) {
		ret = export_entry(snapshot, &manifest->entries[done], directory, err);
		done += ret == 0;
	}
	while (ret < 0 && done > 0) {
		CLEANUP(freep)
		char *path = string_format("%s/%s", directory, manifest->entries[--done].path);

		if (path)
			remove(path);
	}
	if (ret < 0 && made > 0)
		rmdir(directory);
	return ret;
}

int layerfs_export(struct layerfs_snapshot *snapshot, const char *file, const char *destination,
		   struct layerfs_error *err)
{
	return file ? export_file(snapshot, file, destination, err)
		    : export_tree(snapshot, destination, err);
}
