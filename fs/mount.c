#include "fs/mount.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <libgen.h>
#include <sys/resource.h>
#include <sys/statfs.h>
#include <time.h>

#include "fs/daemon/connection.h"
#include "fs/daemon/log.h"
#include "fs/daemon/mountpoint.h"
#include "fs/supervisor.h"
#include "fs/tree/access.h"
#include "layers/store/lease.h"
#include "support/io.h"
#include "support/options.h"

int mount_find_program(const char *given, char program[PATH_MAX], struct layerfs_error *err)
{
	CLEANUP(freep) char *path = NULL;
	char library[PATH_MAX];
	Dl_info own;

	if (given)
		path = path_absolute(given);
	else if (dladdr(mount_find_program, &own) && realpath(own.dli_fname, library))
		path = string_format("%s/" PROGRAM_FOLDER "/layerfs", dirname(library));
	if (!path)
		return error_errno(err, "cannot tell the path of the layerfs program");
	if (snprintf(program, PATH_MAX, "%s", path) >= PATH_MAX)
		return error_set(err, -ENAMETOOLONG, "the path of the layerfs program is too long");
	return 0;
}

static int parse_options(const struct layerfs_mount_options *given, struct mount_options *options,
			 struct layerfs_error *err)
{
	int ret = OPTIONS_CHECK(given, LAYERFS_MOUNT_RECORD | LAYERFS_MOUNT_FOREGROUND, err);

	mount_options_init(options);
	options->foreground = given->flags & LAYERFS_MOUNT_FOREGROUND;
	options->record = given->flags & LAYERFS_MOUNT_RECORD;
	for (const char *const *list = given->options; ret == 0 && list && *list; list++)
		ret = mount_options_parse(options, *list, err);
	for (const char *const *name = given->only; ret == 0 && name && *name; name++)
		ret = mount_options_set(options, "only", *name, err);
	return ret == 0 && given->trust ? mount_options_set(options, "trust", given->trust, err)
					: ret;
}

int layerfs_mount_check(const struct layerfs_mount_options *given, struct layerfs_error *err)
{
	CLEANUP(freep) struct mount_options *options = malloc(sizeof(*options));

	return options ? parse_options(given, options, err)
		       : error_no_memory(err); // NOLINT(clang-analyzer-unix.Malloc)
}

static bool lies_within(const char *path, const char *directory)
{
	size_t len = strlen(directory);

	return len == 1 || (strncmp(path, directory, len) == 0 && (!path[len] || path[len] == '/'));
}

/* -EBUSY if a daemon still serves there. */
static int detach_stale(const char *path, struct layerfs_error *err)
{
	dev_t device;
	int ret = 0;

	while (ret == 0 && mountpoint_device(path, &device, NULL) == 0) {
		if (!mountpoint_is_stale(path))
			return error_set(err, -EBUSY, "layerfs is already mounted at '%s'", path);
		ret = mountpoint_detach(path, true, err);
	}
	return ret;
}

int mount_make_room(const char *path, const char *store, struct layerfs_error *err)
{
	if (lies_within(store, path) || lies_within(path, store))
		return error_set(err, -EINVAL,
				 "the mount point '%s' and the store '%s' overlap: choose another",
				 path, store);
	return detach_stale(path, err);
}

static int prepare_state(struct mount_state *state, struct layerfs_store *store, const char *path,
			 struct layerfs_error *err)
{
	int ret = mountpoint_resolve(path, state->mountpoint, err);

	if (ret < 0)
		return ret;
	snprintf(state->store, sizeof(state->store), "%s", store->path);
	state->mounted_at = time(NULL);
	state->lease_fd = lease_holder_open(store, err);
	if (state->lease_fd < 0)
		return state->lease_fd;
	return access_resolve_only(store, &state->options, err);
}

static int attach(struct mount_state *state, struct layerfs_error *err)
{
	int ret = mount_make_room(state->mountpoint, state->store, err);

	if (ret < 0)
		return ret;
	state->device_fd = mountpoint_attach(state->mountpoint, state->store, &state->options, err);
	if (state->device_fd < 0)
		return state->device_fd;
	ret = connection_greet(state->device_fd, &state->options, err);
	if (ret == 0)
		ret = mountpoint_device(state->mountpoint, &state->device, err);
	if (ret < 0)
		mountpoint_detach(state->mountpoint, true, NULL);
	return ret;
}

static void raise_descriptor_limit(void)
{
	struct rlimit limit;

	if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
		limit.rlim_cur = limit.rlim_max;
		setrlimit(RLIMIT_NOFILE, &limit);
	}
}

/* A read that fails ends one VM. One that outlasts the kernel's timeout would end them all. */
static void stay_within_timeout(const struct layerfs_store *store, struct mount_options *options)
{
	uint32_t timeout = connection_timeout(), longest = timeout / 4 * 3;

	if (timeout == 0 || (options->fetch_timeout && options->fetch_timeout <= longest))
		return;
	options->fetch_timeout = longest;
	if (timeout < UINT16_MAX)
		store_warn(
			store,
			"fs.fuse.max_request_timeout is set, so a read fails once its remote has "
			"given nothing for %u s; 'layerfs doctor' says how to lift that",
			longest);
}

/* Else memory.oom.group kills supervisor and worker together. It takes CAP_SYS_RESOURCE. */
static void avoid_oom_killer(void)
{
	static const char never[] = "-1000";
	CLEANUP(closep) int fd = open("/proc/self/oom_score_adj", O_WRONLY | O_CLOEXEC);

	if (fd >= 0)
		write_all(fd, never, strlen(never));
}

/* Whoever reads a pipe that the caller passed down waits until the daemon has closed it too. */
static void drop_inherited_descriptors(void)
{
	CLEANUP(closedirp) DIR *open_now = opendir("/proc/self/fd");
	CLEANUP(closep) int null = open("/dev/null", O_RDWR | O_CLOEXEC);
	struct dirent *entry;

	while (open_now && next_entry(open_now, &entry) > 0) {
		int fd = (int)strtol(entry->d_name, NULL, 10);

		if (fd <= STDERR_FILENO)
			dup2(null, fd);
		else if (fcntl(fd, F_GETFD) == 0) /* ours are all close-on-exec */
			close(fd);
	}
}

static int supervise_in_background(const struct served_store *served, struct layerfs_error *err)
{
	struct mount_state *state = served->state;
	struct statfs unused;
	pid_t child = fork();
	int ret;

	if (child == 0) {
		setsid();
		drop_inherited_descriptors();
		_exit(supervisor_run(served, NULL) == 0 ? EXIT_SUCCESS : EXIT_FAILURE);
	}
	/* With the daemon as its only holder, the daemon's failure ends the wait. */
	close(state->device_fd);
	if (child > 0 && statfs(state->mountpoint, &unused) == 0)
		return 0;
	ret = error_errno(err, "the daemon for '%s' did not start (-f shows why)",
			  state->mountpoint);
	detach_stale(state->mountpoint, NULL);
	return ret;
}

int layerfs_mount_serve(struct layerfs_store *store, const char *path,
			const struct layerfs_mount_options *options, struct layerfs_error *err)
{
	CLEANUP(access_freep) struct access *access = NULL;
	struct served_store served = { .store = store };
	int ret = state_create(&served.state, err);

	if (ret == 0)
		ret = parse_options(options, &served.state->options, err)
			      ?: mount_find_program(options ? options->program : NULL,
						    served.state->program, err);
	if (ret < 0)
		return ret;
	log_start(served.state);
	raise_descriptor_limit();
	avoid_oom_killer();
	stay_within_timeout(store, &served.state->options);

	ret = prepare_state(served.state, store, path, err);
	if (ret == 0)
		ret = access_new(store, &served.state->options, false, &access, err);
	if (ret == 0)
		ret = attach(served.state, err);
	if (ret < 0)
		return ret;
	served.access = access;
	return served.state->options.foreground ? supervisor_run(&served, err)
						: supervise_in_background(&served, err);
}
