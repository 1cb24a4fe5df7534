/* layerfs_import(): what people bring, as the files of a draft. */
#include <fcntl.h>
#include <linux/openat2.h>
#include <sys/syscall.h>

#include "layers/mounted.h"
#include "layers/store/tag.h"
#include "layers/write/draft.h"
#include "layers/write/input.h"
#include "support/io.h"
#include "support/options.h"
#include "support/proc.h"

#define KNOWN_FLAGS                                                                                \
	(LAYERFS_IMPORT_DIFF | LAYERFS_IMPORT_DEDUP | LAYERFS_IMPORT_RAW | LAYERFS_IMPORT_IMAGE |  \
	 LAYERFS_IMPORT_RESIZE)

/* A file or a directory of the imported tree, before it was read. */
struct sighting {
	char *path;
	struct stat before;
};

struct import {
	struct layerfs_store *store;
	const struct layerfs_import_options *options;
	struct layerfs_snapshot *parent;
	struct draft *draft;
	const char *source;
	int source_fd;
	ARRAY(struct sighting) sightings;
};

/* Only memory is looked into. A VMM's other files are its own business, and stay byte for byte. */
static struct input input_for(const struct import *import, const char *path, int fd,
			      const char *shown)
{
	bool is_memory =
		!(import->options->flags & LAYERFS_IMPORT_RAW) && strcmp(path, MEMORY_FILE) == 0;

	return (struct input){ .fd = fd,
			       .name = input_name(shown),
			       .decompress = is_memory,
			       .is_memory = is_memory,
			       .store = import->store };
}

static int add_input(const struct import *import, const char *path, const struct input *input,
		     struct layerfs_error *err)
{
	return mounted_path_note(import->draft, import->store, descriptor_link(input->fd).text, err)
		       ?: draft_add_input(import->draft, path, input, err);
}

static int add_source_file(const struct import *import, struct layerfs_error *err)
{
	const char *path = import->options->name ? import->options->name : MEMORY_FILE;
	struct input input = input_for(import, path, import->source_fd, import->source);

	input.decompress = !(import->options->flags & LAYERFS_IMPORT_RAW);
	input.trusts_holes = import->options->flags & LAYERFS_IMPORT_RAW;
	if (import->options->flags & LAYERFS_IMPORT_DIFF) {
		int ret = snapshot_stack(import->parent, path, &input.diff_parent, err);

		if (ret < 0)
			return error_context(err, ret, "the diff's parent");
	}
	return add_input(import, path, &input, err);
}

static int add_further_file(const struct import *import, const struct layerfs_import_file *file,
			    struct layerfs_error *err)
{
	CLEANUP(closep) int fd = input_open_path(file->path, err);
	const struct input input = input_for(import, file->name, fd, file->path);

	return fd < 0 ? fd : add_input(import, file->name, &input, err);
}

static int note_sighting(struct import *import, const char *path, int fd, struct layerfs_error *err)
{
	struct sighting sighting;

	if (fstat(fd, &sighting.before) < 0)
		return error_errno(err, "cannot read %s/%s", import->source, path);
	sighting.path = array_reserve(&import->sightings, 1) < 0 ? NULL : strdup(path);
	if (!sighting.path)
		return error_no_memory(err);
	import->sightings.items[import->sightings.count++] = sighting;
	return 0;
}

/* Each file held still while it was read, but they must also be of one moment. */
static int check_tree_unchanged(const struct import *import, struct layerfs_error *err)
{
	for (size_t i = 0; i < import->sightings.count; i++) {
		const struct sighting *sighting = &import->sightings.items[i];
		char shown[PATH_MAX];
		struct stat now;

		if (fstatat(import->source_fd, sighting->path, &now, AT_EMPTY_PATH) == 0 &&
		    !input_state_differs(&sighting->before, &now))
			continue;
		snprintf(shown, sizeof(shown), "%s/%s", import->source, sighting->path);
		return input_changed(&(struct input){ .name = shown }, err);
	}
	return 0;
}

/* Follows a symlink only as far as it stays inside the imported directory. */
static int open_linked_file(const struct import *import, const char *path)
{
	struct open_how how = { .flags = O_PATH | O_CLOEXEC,
				.resolve = RESOLVE_BENEATH | RESOLVE_NO_MAGICLINKS };
	CLEANUP(closep)
	int target = (int)syscall(SYS_openat2, import->source_fd, path, &how, sizeof(how));
	struct stat st;
	int fd;

	if (target < 0 || fstat(target, &st) < 0 || !S_ISREG(st.st_mode))
		return -ELOOP;
	fd = open(descriptor_link(target).text, O_RDONLY | O_CLOEXEC);
	return fd < 0 ? negative_errno() : fd;
}

static int add_tree(struct import *import, int parent_fd, const char *name, const char *path,
		    struct layerfs_error *err);

static int add_tree_entry(struct import *import, int dir_fd, const char *name, const char *path,
			  struct layerfs_error *err)
{
	CLEANUP(closep) int fd = -EMEDIUMTYPE;
	char shown[PATH_MAX];
	struct input input;
	struct stat st;
	int ret;

	snprintf(shown, sizeof(shown), "%s/%s", import->source, path);
	if (fstatat(dir_fd, name, &st, AT_SYMLINK_NOFOLLOW) < 0)
		return error_errno(err, "cannot read %s", shown);
	if (S_ISDIR(st.st_mode)) {
		ret = draft_add_directory(import->draft, path, err);
		return ret < 0 ? ret : add_tree(import, dir_fd, name, path, err);
	}
	if (S_ISLNK(st.st_mode))
		fd = open_linked_file(import, path);
	else if (S_ISREG(st.st_mode))
		fd = open_regular(dir_fd, name, O_RDONLY, NULL);

	if (fd == -ELOOP)
		return error_set(
			err, -EINVAL,
			"%s is a symlink, and not a relative one to a regular file inside the "
			"directory; remove it, and pass what it names with --add",
			shown);
	if (fd == -EMEDIUMTYPE)
		return error_set(
			err, -EINVAL,
			"%s is a special file (a socket, FIFO or device), and a snapshot holds "
			"only regular files; remove it",
			shown);
	if (fd < 0)
		return error_cause(err, fd, "cannot open %s", shown);
	input = input_for(import, path, fd, shown);
	ret = note_sighting(import, path, fd, err);
	return ret < 0 ? ret : add_input(import, path, &input, err);
}

static bool is_store(const struct import *import, DIR *dir)
{
	struct stat a, b;

	return fstat(dirfd(dir), &a) == 0 && fstat(import->store->fd, &b) == 0 &&
	       a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

/* Adds what the directory @name holds. @path is its name in the snapshot, empty for the root. */
static int add_tree(struct import *import, int parent_fd, const char *name, const char *path,
		    struct layerfs_error *err)
{
	CLEANUP(closedirp) DIR *dir = open_directory(parent_fd, name);
	struct dirent *entry;
	int ret;

	if (!dir)
		return error_errno(err, "cannot open %s/%s", import->source, path);
	if (is_store(import, dir))
		return error_set(err, -EINVAL,
				 "%s holds the store itself; import a directory that does not",
				 import->source);
	ret = note_sighting(import, path, dirfd(dir), err);
	if (ret < 0)
		return ret;
	while ((ret = next_entry(dir, &entry)) > 0) {
		char child[MAX_PATH_BYTES + 1 + sizeof(entry->d_name)];

		snprintf(child, sizeof(child), "%s%s%s", path, *path ? "/" : "", entry->d_name);
		ret = add_tree_entry(import, dirfd(dir), entry->d_name, child, err);
		if (ret < 0)
			return ret;
	}
	return ret < 0 ? error_cause(err, ret, "cannot read %s/%s", import->source, path) : 0;
}

static int add_source(struct import *import, struct layerfs_error *err)
{
	struct stat st;

	if (fstat(import->source_fd, &st) < 0)
		return error_errno(err, "cannot read %s", import->source);
	if (!S_ISDIR(st.st_mode))
		return add_source_file(import, err);
	if (import->options->flags & LAYERFS_IMPORT_DIFF)
		return error_set(
			err, -EINVAL,
			"%s is a directory, and a diff is one sparse file; name that, and pass "
			"the others with --add",
			import->source);
	if (import->options->name)
		return error_set(err, -EINVAL,
				 "%s is a directory, whose files keep their names; drop --as",
				 import->source);
	return add_tree(import, import->source_fd, ".", "", err);
}

/* All that can be refused before a long read. */
static int check_request(const struct layerfs_store *store, const char *source, const char *tag,
			 const struct layerfs_import_options *options, struct layerfs_error *err)
{
	int ret = tagging_check(store, tag, options->tagging, err);

	if (options->flags & LAYERFS_IMPORT_DIFF && !options->parent)
		return error_set(
			err, -EINVAL,
			"a diff needs its parent, the VM's previous snapshot; pass --parent");
	for (size_t i = 0; ret == 0 && i < options->file_count; i++)
		ret = layerfs_file_name_check(options->files[i].name, err);
	return ret < 0 ? ret
		       : input_check_distinct(source, options->files, options->file_count, err);
}

static void import_destroy(struct import *import)
{
	for (size_t i = 0; i < import->sightings.count; i++)
		free(import->sightings.items[i].path);
	free(import->sightings.items);
	draft_free(import->draft);
	layerfs_snapshot_close(import->parent);
	closep(&import->source_fd);
}

int layerfs_import(struct layerfs_store *store, const char *source, const char *tag,
		   const struct layerfs_import_options *options, struct layerfs_id *id,
		   struct layerfs_error *err)
{
	int ret = OPTIONS_CHECK(options, KNOWN_FLAGS, err)
			  ?: check_request(store, source, tag, options, err);
	CLEANUP(import_destroy)
	struct import import = {
		.store = store, .options = options, .source = source, .source_fd = -1
	};
	CLEANUP(layerfs_snapshot_closep) struct layerfs_snapshot *snapshot = NULL;

	if (ret == 0 && options->parent)
		ret = layerfs_snapshot_open(store, options->parent, &import.parent, err);
	if (ret < 0)
		return ret;
	import.source_fd = input_open_path(source, err);
	if (import.source_fd < 0)
		return import.source_fd;
	ret = draft_begin(
		store,
		&(struct draft_options){ .parent = import.parent,
					 .tagging = options->tagging,
					 .compression = options->compression,
					 .dedup = options->flags & LAYERFS_IMPORT_DEDUP,
					 .resize = options->flags & LAYERFS_IMPORT_RESIZE,
					 .images = options->flags & LAYERFS_IMPORT_IMAGE },
		&import.draft, err);
	/* The small files first, so that a mistake in one shows at once. */
	for (size_t i = 0; ret == 0 && i < options->file_count; i++)
		ret = add_further_file(&import, &options->files[i], err);
	if (ret == 0)
		ret = add_source(&import, err);
	if (ret == 0)
		ret = check_tree_unchanged(&import, err);
	if (ret == 0)
		ret = draft_commit(import.draft, tag, &snapshot, err);
	if (ret == 0 && id)
		*id = *layerfs_snapshot_id(snapshot);
	return ret;
}
