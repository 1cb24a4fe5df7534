#include "vmm-glue/capture/disk_image.h"

#include <fcntl.h>
#include <jansson.h>
#include <signal.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "support/bytes.h"
#include "support/io.h"
#include "support/proc.h"
#include "support/text.h"

#define COPY_BYTES (256 * KIB)
#define CONVERTER "qemu-img"

static bool same_inode(const struct stat *a, const struct stat *b)
{
	return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

static bool may_be_called(const char *link, const char *name)
{
	char target[PATH_MAX] = "";

	/* The kernel's name for it has no "../", "./" or "//". */
	for (const char *part = name, *slash; (slash = strchr(part, '/')); part = slash + 1)
		if (slash - part <= 2 && part + strspn(part, ".") == slash)
			name = slash + 1;
	if (readlink(link, target, sizeof(target) - 1) < 0)
		return false;
	path_strip_deleted(target);
	return path_ends_with(target, name);
}

/*
 * Only what the VMM has open is read, since it could name any file. The name may lead nowhere by
 * now: the file was moved or deleted, or the VMM has left its directory. Then it may be a symbolic
 * link in ours.
 */
static int find_descriptor(pid_t pid, const char *name, struct proc_path *link, struct stat *st,
			   struct layerfs_error *err)
{
	CLEANUP(freep)
	char *path =
		string_format("%s/%s", proc_path(pid, *name == '/' ? "root" : "cwd").text, name);
	CLEANUP(closedirp) DIR *descriptors = open_directory(AT_FDCWD, proc_path(pid, "fd").text);
	struct stat named = { 0 }, here = { 0 }, open;
	struct dirent *entry;
	unsigned namesakes = 0;

	if (!descriptors || !path)
		return error_errno(err, "cannot list the files of process %d", pid);
	if (stat(path, &named) < 0 && *name != '/')
		stat(name, &here);
	while (next_entry(descriptors, &entry) > 0) {
		struct proc_path candidate;

		snprintf(candidate.text, sizeof(candidate.text), "%.40s/%.16s",
			 proc_path(pid, "fd").text, entry->d_name);
		if (stat(candidate.text, &open) < 0 ||
		    !(S_ISREG(open.st_mode) || S_ISBLK(open.st_mode)) ||
		    !(same_inode(&open, &named) || same_inode(&open, &here) ||
		      may_be_called(candidate.text, name)))
			continue;
		namesakes += namesakes == 0 || !same_inode(&open, st);
		*link = candidate;
		*st = open;
		if (same_inode(&open, &named))
			return 0;
	}
	if (namesakes == 1)
		return 0;
	return error_set(err, -ENOTSUP, "process %d has %s file open that is called %s", pid,
			 namesakes ? "more than one" : "no", name);
}

int disk_image_stat(pid_t pid, const struct vmm_disk *disk, struct stat *st,
		    struct layerfs_error *err)
{
	return find_descriptor(pid, disk->images.items[0].path, &(struct proc_path){ 0 }, st, err);
}

static int copy_data(int image, int copy)
{
	CLEANUP(freep) uint8_t *buf = malloc(COPY_BYTES);
	const off_t size = lseek(image, 0, SEEK_END);
	int ret = buf ? 0 : -ENOMEM;

	if (size < 0 || ftruncate(copy, size) < 0)
		return negative_errno(); /* NOLINT(clang-analyzer-unix.Malloc) */
	for (uint64_t at = 0, end = 0, len; ret == 0 && at < (uint64_t)size; at += len) {
		if (at == end)
			ret = next_data(image, end, (uint64_t)size, &at, &end);
		len = MIN(end - at, COPY_BYTES);
		if (ret == 0)
			ret = pread_exact(image, buf, len, at);
		if (ret == 0 && !bytes_are_zero(buf, len))
			ret = pwrite_all(copy, buf, len, at);
	}
	return ret;
}

static int copy_raw(pid_t pid, const char *name, int copy, struct layerfs_error *err)
{
	CLEANUP(closep) int image = -1;
	struct proc_path link;
	int ret = find_descriptor(pid, name, &link, &(struct stat){ 0 }, err);

	if (ret < 0)
		return ret;
	image = open(link.text, O_RDONLY | O_CLOEXEC);
	ret = image < 0 ? negative_errno() : copy_data(image, copy);
	return ret < 0 ? error_cause(err, ret, "cannot copy %s into the store", name) : 0;
}

/* Every link is spelled out, so that no image's header chooses a file. */
static int describe_chain(pid_t pid, const struct vmm_disk *disk, char **spec,
			  struct layerfs_error *err)
{
	json_auto_t *node = json_null();
	CLEANUP(freep) char *text = NULL;

	for (size_t i = disk->images.count; i-- > 0;) {
		const struct disk_image *image = &disk->images.items[i];
		json_auto_t *backing = TAKE_PTR(node);
		struct proc_path link;
		struct stat st;
		int ret = find_descriptor(pid, image->path, &link, &st, err);

		if (ret < 0)
			return ret;
		node = json_pack("{s:s, s:{s:s, s:s}, s:O*}", "driver",
				 image->is_qcow2 ? "qcow2" : "raw", "file", "driver",
				 S_ISBLK(st.st_mode) ? "host_device" : "file", "filename",
				 link.text, "backing", image->is_qcow2 ? backing : NULL);
		if (!node)
			return error_no_memory(err);
	}
	text = json_dumps(node, JSON_COMPACT);
	*spec = text ? string_format("json:%s", text) : NULL;
	return *spec ? 0 : error_no_memory(err);
}

static int convert(char *spec, int copy, struct layerfs_error *err)
{
	char *const argv[] = { CONVERTER, "convert", "--force-share", "-O",
			       "raw",	  spec,	     "/dev/stdout",   NULL };
	CLEANUP(closep) int log = memfd_create(CONVERTER, MFD_CLOEXEC);
	posix_spawn_file_actions_t actions;
	posix_spawnattr_t attributes;
	char said[256] = "";
	sigset_t none;
	int ret, status = 0;
	pid_t child;

	sigemptyset(&none);
	posix_spawnattr_init(&attributes);
	posix_spawnattr_setsigmask(&attributes, &none);
	posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
	posix_spawn_file_actions_init(&actions);
	ret = posix_spawn_file_actions_adddup2(&actions, copy, STDOUT_FILENO)
		      ?: posix_spawn_file_actions_adddup2(&actions, log, STDERR_FILENO);
	if (ret == 0)
		ret = posix_spawnp(&child, CONVERTER, &actions, &attributes, argv, environ);
	posix_spawn_file_actions_destroy(&actions);
	posix_spawnattr_destroy(&attributes);
	if (ret != 0)
		return error_cause(err, -ret, "cannot run " CONVERTER ", which reads qcow2");
	if (TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) < 0)
		return error_errno(err, "cannot wait for " CONVERTER);
	pread_full(log, said, sizeof(said) - 1, 0);
	return status == 0 ? 0
			   : error_set(err, -EIO, CONVERTER " failed: %.*s",
				       (int)strcspn(said, "\n"), said);
}

int disk_image_copy(pid_t pid, const struct vmm_disk *disk, int copy, struct layerfs_error *err)
{
	CLEANUP(freep) char *spec = NULL;

	if (!disk->images.items[0].is_qcow2)
		return copy_raw(pid, disk->images.items[0].path, copy, err);
	return describe_chain(pid, disk, &spec, err) ?: convert(spec, copy, err);
}
