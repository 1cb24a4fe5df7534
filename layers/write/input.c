#include "layers/write/input.h"

#include <fcntl.h>
#include <inttypes.h>
#include <linux/fiemap.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <sys/ioctl.h>

#include <layerfs/verify.h>
#include <sys/vfs.h>

#include "layers/write/sniff.h"
#include "support/io.h"
#include "verify/terrapin.h"

#define EXTENTS_AT_ONCE 64

const char *input_name(const char *path)
{
	return strcmp(path, "-") == 0 ? "standard input" : path;
}

int input_stat(const char *path, struct stat *st, struct layerfs_error *err)
{
	if ((strcmp(path, "-") == 0 ? fstat(STDIN_FILENO, st) : stat(path, st)) < 0)
		return error_errno(err, "cannot read %s", input_name(path));
	return 0;
}

/* Any other name opens a regular file anew, also /dev/stdin. */
static bool is_read_once(const char *path, struct stat *st)
{
	return input_stat(path, st, NULL) == 0 && (S_ISFIFO(st->st_mode) || strcmp(path, "-") == 0);
}

int input_check_distinct(const char *source, const struct layerfs_import_file *files, size_t count,
			 struct layerfs_error *err)
{
	for (size_t i = 0; i < count; i++) {
		struct stat st, other;

		if (!is_read_once(files[i].path, &st))
			continue;
		for (size_t k = 0; k <= i; k++) {
			const char *path = k < i ? files[k].path : source;

			if (path && is_read_once(path, &other) && other.st_dev == st.st_dev &&
			    other.st_ino == st.st_ino)
				return error_set(
					err, -EINVAL,
					"only one file can come from %s, and '%s' would be "
					"a second",
					input_name(path), files[i].name);
		}
	}
	return 0;
}

int input_open_path(const char *path, struct layerfs_error *err)
{
	CLEANUP(freep) char *trimmed = strdup(path);
	int fd;

	if (!trimmed)
		return error_no_memory(err);
	for (size_t len = strlen(trimmed); len > 1 && trimmed[len - 1] == '/'; len--)
		trimmed[len - 1] = '\0';
	/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
	fd = strcmp(path, "-") == 0 ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)
				    : open(trimmed, O_RDONLY | O_NOCTTY | O_CLOEXEC);
	return fd < 0 ? error_errno(err, "cannot open %s", path) : fd;
}

int layerfs_id_of_file(const char *path, struct layerfs_progress *progress, struct layerfs_id *id,
		       struct layerfs_error *err)
{
	CLEANUP(closep) int fd = input_open_path(path, err);
	int ret = fd < 0 ? fd : terrapin_id_of_fd(fd, progress ? &progress->state : NULL, id, err);

	return ret < 0 && fd >= 0 ? error_context(err, ret, "%s", path) : ret;
}

int input_changed(const struct input *input, struct layerfs_error *err)
{
	return error_set(
		err, -EBUSY,
		"%s changed while it was read; pause the VM, or whatever writes to it, and "
		"try again",
		input->name);
}

static bool same_time(struct timespec a, struct timespec b)
{
	return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

bool input_state_differs(const struct stat *before, const struct stat *now)
{
	/* The change time catches a writer that puts the modification time back. */
	return now->st_size != before->st_size || !same_time(now->st_mtim, before->st_mtim) ||
	       (now->st_nlink == before->st_nlink && !same_time(now->st_ctim, before->st_ctim));
}

int input_check_unchanged(const struct input *input, const struct stat *before,
			  struct layerfs_error *err)
{
	struct stat now;

	if (!S_ISREG(before->st_mode))
		return 0;
	if (fstat(input->fd, &now) < 0)
		return error_errno(err, "cannot read %s", input->name);
	return input_state_differs(before, &now) ? input_changed(input, err) : 0;
}

/* Only some file systems keep a written page as data and an unwritten one as a hole. */
static int check_holes_are_exact(const struct input *input, const struct stat *st,
				 struct layerfs_error *err)
{
	const char *flaw = NULL;
	struct statfs fs;
	bool is_tmpfs;

	if (fstatfs(input->fd, &fs) < 0)
		return error_errno(err, "cannot read %s", input->name);
	is_tmpfs = fs.f_type == TMPFS_MAGIC;
	if (fs.f_type != EXT4_SUPER_MAGIC && fs.f_type != XFS_SUPER_MAGIC && !is_tmpfs &&
	    fs.f_type != BTRFS_SUPER_MAGIC && fs.f_type != F2FS_SUPER_MAGIC &&
	    fs.f_type != OVERLAYFS_SUPER_MAGIC)
		flaw = "that may turn written zeros into holes, or fill holes";
	else if ((size_t)(is_tmpfs ? st->st_blksize : fs.f_bsize) > PAGE_BYTES)
		flaw = "whose blocks are larger than a page, so that holes read as written zeros";
	if (!flaw)
		return 0;
	return error_set(
		err, -EINVAL,
		"the diff %s is on a file system %s; have the VMM write it to ext4, XFS or "
		"tmpfs, or pass --raw if you know its holes to be exact",
		input->name, flaw);
}

static bool has_unwritten_extents(int fd)
{
	union {
		struct fiemap map;
		uint8_t room[sizeof(struct fiemap) +
			     EXTENTS_AT_ONCE * sizeof(struct fiemap_extent)];
	} query = { .room = { 0 } };
	struct fiemap *map = &query.map;

	map->fm_length = FIEMAP_MAX_OFFSET;
	map->fm_extent_count = EXTENTS_AT_ONCE;
	while (ioctl(fd, FS_IOC_FIEMAP, map) == 0 && map->fm_mapped_extents > 0) {
		for (size_t i = 0; i < map->fm_mapped_extents; i++) {
			const struct fiemap_extent *extent = &map->fm_extents[i];

			if (extent->fe_flags & FIEMAP_EXTENT_UNWRITTEN)
				return true;
			map->fm_start = extent->fe_logical + extent->fe_length;
		}
	}
	return false;
}

/*
 * SEEK_DATA takes space that was allocated but never written for a hole only while it is not in
 * the page cache. Once anything has read it, readahead too, it would pass for written zeros.
 */
static void uncache_unwritten_space(int fd)
{
	if (!has_unwritten_extents(fd))
		return;
	posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM);
	fdatasync(fd);
	posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
}

static int open_diff(const struct input *input, const struct stat *st, uint64_t length,
		     struct page_source **source, struct layerfs_error *err)
{
	uint8_t head[SNIFF_BYTES];
	uint64_t start, end;
	ssize_t len;

	uncache_unwritten_space(input->fd);
	len = next_data(input->fd, 0, length, &start, &end);
	if (len == 0 && start == 0)
		len = pread_full(input->fd, head, sizeof(head), 0);
	if (len < 0)
		return error_cause(err, (int)len, "cannot read %s", input->name);
	if (input->decompress && sniff_is_zstd(head, (size_t)len))
		return error_set(
			err, -EINVAL,
			"the diff %s is compressed with zstd, which has lost its holes; import "
			"the original file",
			input->name);
	if (input->is_memory && sniff_check_memory(head, (size_t)len, input->name, err) < 0)
		return -EINVAL;
	if (length != input->parent_length && !input->may_resize)
		return error_set(err, -EINVAL,
				 "the diff %s is %s than its parent (%" PRIu64
				 " bytes against %" PRIu64
				 "), so it was cut or belongs to another; if the guest's memory "
				 "was resized, pass --resize",
				 input->name, length < input->parent_length ? "shorter" : "longer",
				 length, input->parent_length);
	if (length > 0 && start == 0 && end == length)
		return error_set(
			err, -EINVAL,
			"the diff %s has no hole at all: it was copied in a way that fills "
			"holes, or it is a full image; import the original, or a full image "
			"without --diff",
			input->name);
	if (!input->trusts_holes && check_holes_are_exact(input, st, err) < 0)
		return -EINVAL;
	return file_source_new(input, st, length, source, err);
}

static int open_seekable(const struct input *input, const struct stat *st,
			 struct page_source **source, struct layerfs_error *err)
{
	off_t length = S_ISBLK(st->st_mode) ? lseek(input->fd, 0, SEEK_END) : st->st_size;
	uint8_t head[SNIFF_BYTES];
	ssize_t len;

	if (length < 0 || lseek(input->fd, 0, SEEK_SET) < 0)
		return error_errno(err, "cannot read %s", input->name);
	if (input->diff_parent)
		return open_diff(input, st, (uint64_t)length, source, err);
	len = pread_full(input->fd, head, sizeof(head), 0);
	if (len < 0)
		return error_cause(err, (int)len, "cannot read %s", input->name);
	/* Files in /proc and the like have bytes but no size. */
	if ((length == 0 && len > 0) || (input->decompress && sniff_is_zstd(head, (size_t)len)))
		return stream_source_new(input, st, source, err);
	if (input->is_memory && sniff_check_memory(head, (size_t)len, input->name, err) < 0)
		return -EINVAL;
	return file_source_new(input, st, (uint64_t)length, source, err);
}

int input_open(const struct input *input, struct page_source **source, struct layerfs_error *err)
{
	struct stat st;

	if (fstat(input->fd, &st) < 0)
		return error_errno(err, "cannot read %s", input->name);
	if (S_ISDIR(st.st_mode))
		return error_set(err, -EISDIR, "%s is a directory, where a file is needed",
				 input->name);
	if (isatty(input->fd))
		return error_set(err, -EINVAL, "%s is a terminal; name a file, or pipe an image in",
				 input->name);
	if ((S_ISREG(st.st_mode) || S_ISBLK(st.st_mode)) && lseek(input->fd, 0, SEEK_CUR) == 0)
		return open_seekable(input, &st, source, err);
	if (input->diff_parent)
		return error_set(
			err, -EINVAL,
			"a diff cannot come from a pipe, which has no holes; name the sparse "
			"file itself instead of %s",
			input->name);
	return stream_source_new(input, &st, source, err);
}
