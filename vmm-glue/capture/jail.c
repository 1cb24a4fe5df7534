#include "vmm-glue/capture/jail.h"

#include <fcntl.h>
#include <linux/openat2.h>
#include <sched.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "support/cleanup.h"
#include "support/error.h"
#include "support/mount_table.h"
#include "support/proc.h"
#include "support/text.h"
#include "support/thread.h"

#define SCRATCH_PREFIX ".layerfs-state-"

/* No symlink of the VMM's leads us out of its root. Returns a descriptor, or -1 and errno. */
static int open_folder(pid_t pid, const char *path)
{
	const bool is_absolute = *path == '/';
	CLEANUP(closep)
	int start = open(proc_path(pid, is_absolute ? "root" : "cwd").text, O_PATH | O_CLOEXEC);
	struct open_how how = { .flags = O_PATH | O_DIRECTORY | O_CLOEXEC,
				.resolve = is_absolute ? RESOLVE_IN_ROOT : RESOLVE_NO_SYMLINKS };

	return start < 0 ? -1 : (int)syscall(SYS_openat2, start, path, &how, sizeof(how));
}

static const char *scratch_name(const struct scratch_file *file)
{
	return strrchr(file->path, '/') + 1;
}

int scratch_file_create(struct scratch_file *file, pid_t pid, const char *folder, const char *name)
{
	struct stat owner;
	int ret;

	*file = (struct scratch_file){ .folder = open_folder(pid, folder), .fd = -1 };
	if (file->folder < 0)
		return negative_errno();
	if (name) {
		snprintf(file->path, sizeof(file->path), "%s/%s", folder, name);
	} else {
		snprintf(file->path, sizeof(file->path), "%s/" SCRATCH_PREFIX "%d", folder, pid);
		/* A capture that was killed has left it. */
		unlinkat(file->folder, scratch_name(file), 0);
	}
	file->fd = openat(file->folder, scratch_name(file), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC,
			  0600);
	if (file->fd >= 0 && stat(proc_path(pid, "").text, &owner) == 0 &&
	    fchmod(file->fd, 0600) == 0 && fchown(file->fd, owner.st_uid, (gid_t)-1) == 0)
		return 0;
	ret = negative_errno();
	scratch_file_remove(file);
	return ret;
}

void scratch_file_remove(struct scratch_file *file)
{
	if (!*file->path)
		return;
	if (file->fd >= 0)
		unlinkat(file->folder, scratch_name(file), 0);
	closep(&file->fd);
	closep(&file->folder);
	*file->path = '\0';
}

static bool same_inode(const struct stat *a, const struct stat *b)
{
	return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

static bool leads_to(pid_t pid, const char *path, const struct stat *snapshot)
{
	CLEANUP(closep) int fd = open_folder(pid, path);
	struct stat st;

	return fd >= 0 && fstat(fd, &st) == 0 && same_inode(&st, snapshot);
}

/* @inner is the snapshot's path from the root of the mount. */
static bool find_shown(pid_t pid, const char *inner, const struct stat *snapshot,
		       char path[PATH_MAX])
{
	CLEANUP(mount_table_free) struct mount_table table = { 0 };

	mount_table_read(pid, &table, NULL);
	FOR_EACH_MOUNT (mount, &table) {
		if (mount->device != snapshot->st_dev || !string_starts(inner, mount->root))
			continue;
		snprintf(path, PATH_MAX, "%s%s", mount->path,
			 inner + (mount->root[1] ? strlen(mount->root) : 0));
		if (leads_to(pid, path, snapshot))
			return true;
	}
	return false;
}

struct binding {
	int tree, namespace, point;
	int result;
};

/* On a thread of its own, which does not come back from that namespace. */
static void *attach(void *argument)
{
	struct binding *binding = argument;

	if (unshare(CLONE_FS) < 0 || setns(binding->namespace, CLONE_NEWNS) < 0 ||
	    move_mount(binding->tree, "", binding->point, "",
		       MOVE_MOUNT_F_EMPTY_PATH | MOVE_MOUNT_T_EMPTY_PATH) < 0)
		binding->result = negative_errno();
	return NULL;
}

static int make_folder(int parent, const char *name)
{
	if (parent >= 0 && mkdirat(parent, name, 0755) == 0)
		fchmodat(parent, name, 0755, AT_SYMLINK_NOFOLLOW);
	else if (errno != EEXIST)
		return -1;
	return openat(parent, name, O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
}

/* At the path that it has in the mount, by which a capture knows the snapshot at once. */
static int bind_folder(pid_t pid, int namespace, const char *folder, const char *inner)
{
	const char *area = strndupa(inner + 1, strcspn(inner + 1, "/"));
	CLEANUP(closep) int tree = open_tree(AT_FDCWD, folder, OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC);
	CLEANUP(closep) int root = tree < 0 ? -1 : open_folder(pid, "/");
	CLEANUP(closep) int parent = root < 0 ? -1 : make_folder(root, area);
	CLEANUP(closep) int point = parent < 0 ? -1 : make_folder(parent, basename(folder));
	struct binding binding = { tree, namespace, point, 0 };
	pthread_t thread;
	int ret = point < 0 ? negative_errno() : thread_start(&thread, attach, &binding);

	if (ret == 0)
		pthread_join(thread, NULL);
	return ret ?: binding.result;
}

int jail_show(pid_t pid, const char *folder, char path[PATH_MAX], struct layerfs_error *err)
{
	const char *inner = memrchr(folder, '/', (size_t)(basename(folder) - 1 - folder));
	CLEANUP(closep) int namespace = -1;
	struct stat snapshot, theirs, ours;
	int ret;

	if (stat(folder, &snapshot) < 0)
		return error_errno(err, "cannot reach %s", folder);
	namespace = open(proc_path(pid, "ns/mnt").text, O_RDONLY | O_CLOEXEC);
	/* Of a VMM that is closed to us, we can only hope that it sees what we do. */
	snprintf(path, PATH_MAX, "%s", folder);
	if (namespace < 0 || leads_to(pid, path, &snapshot) ||
	    find_shown(pid, inner, &snapshot, path))
		return 0;
	if (fstat(namespace, &theirs) < 0 || stat("/proc/thread-self/ns/mnt", &ours) < 0 ||
	    same_inode(&theirs, &ours))
		return error_set(err, -ENOENT,
				 "process %d cannot see %s; bind that folder into its root", pid,
				 folder);
	ret = bind_folder(pid, namespace, folder, inner);
	if (ret < 0)
		return error_cause(err, ret,
				   "cannot bind %s into the jail of process %d, which takes "
				   "CAP_SYS_ADMIN",
				   folder, pid);
	snprintf(path, PATH_MAX, "%s", inner);
	return 0;
}
