#include "fs/daemon/mountpoint.h"

#include <fcntl.h>
#include <spawn.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/statfs.h>
#include <sys/wait.h>

#include "fs/daemon/libfuse.h"
#include "support/cleanup.h"

bool mountpoint_shows(dev_t device)
{
	CLEANUP(mount_table_free) struct mount_table table = { 0 };

	mount_table_read(0, &table, NULL);
	FOR_EACH_MOUNT (mount, &table)
		if (mount->device == device)
			return true;
	return false;
}

bool mountpoint_is_stale(const char *path)
{
	struct statfs unused;

	/* Not stat(), which the kernel answers from its cache. */
	return statfs(path, &unused) < 0 && (errno == ENOTCONN || errno == ECONNABORTED);
}

static struct fuse_session *new_session(const char *store, const struct mount_options *options)
{
	static const struct fuse_lowlevel_ops none;
	CLEANUP(freep) char *list = NULL;
	char source[PATH_MAX + 8], flags[sizeof(options->kernel_flags) + 128];
	struct fuse_args args = FUSE_ARGS_INIT(0, NULL);
	struct fuse_session *session = NULL;

	snprintf(source, sizeof(source), "fsname=%s", store);
	snprintf(flags, sizeof(flags), "subtype=layerfs,nosuid,nodev,max_read=%u%s%s%s",
		 options->max_read, options->read_only ? ",ro" : "",
		 options->allow_other ? ",allow_other" : "", options->kernel_flags);
	if (fuse_opt_add_opt(&list, flags) == 0 && fuse_opt_add_opt_escaped(&list, source) == 0 &&
	    fuse_opt_add_arg(&args, "layerfs") == 0 && fuse_opt_add_arg(&args, "-o") == 0 &&
	    fuse_opt_add_arg(&args, list) == 0)
		session = fuse_session_new(&args, &none, sizeof(none), NULL);
	fuse_opt_free_args(&args);
	return session;
}

int mountpoint_attach(const char *path, const char *store, const struct mount_options *options,
		      struct layerfs_error *err)
{
	/* Kept for good, with its descriptor: libfuse frees all of it only by unmounting. */
	static struct fuse_session *volatile session;

	session = new_session(store, options);
	/* libfuse or fusermount3 has printed the cause. */
	if (!session || fuse_session_mount(session, path) != 0)
		return error_set(err, -EIO,
				 "cannot mount at '%s'; 'layerfs doctor' says what this host lacks",
				 path);
	fcntl(fuse_session_fd(session), F_SETFD, FD_CLOEXEC);
	return fuse_session_fd(session);
}

static int run_fusermount(const char *path, bool lazy, struct layerfs_error *err)
{
	const char *argv[] = { "fusermount3", lazy ? "-uz" : "-u", "--", path, NULL };
	int status = 0;
	pid_t child;
	int ret = -posix_spawnp(&child, argv[0], NULL, NULL, (char **)argv, environ);

	if (ret < 0)
		return error_cause(err, ret, "cannot run fusermount3 to unmount '%s'", path);
	/* A caller of the library that ignores SIGCHLD leaves no status. */
	if (TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) < 0)
		status = mountpoint_device(path, &(dev_t){ 0 }, NULL) == 0;
	if (status != 0)
		return error_set(err, -EBUSY,
				 "cannot unmount '%s'; if it is this user's and nothing holds it, "
				 "'layerfs doctor' says what this host lacks",
				 path);
	return 0;
}

int mountpoint_detach(const char *path, bool lazy, struct layerfs_error *err)
{
	if (umount2(path, UMOUNT_NOFOLLOW | (lazy ? MNT_DETACH : 0)) == 0)
		return 0;
	if (errno == EPERM)
		return run_fusermount(path, lazy, err);
	return error_errno(err, "cannot unmount '%s'", path);
}
