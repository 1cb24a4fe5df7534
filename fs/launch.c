/* layerfs_mount(): a daemon forks, which a caller with threads cannot, so the program is run. */
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "fs/mount.h"
#include "layers/store/store.h"
#include "support/io.h"
#include "support/options.h"

#define FAILURE_PREFIX "layerfs: "
#define WARNING_PREFIX "layerfs: warning: "

typedef ARRAY(const char *) word_list;

/* Each of @values, after @option. */
static int add_words(word_list *words, const char *option, const char *const *values)
{
	for (; values && *values; values++)
		if ((option && array_push(words, option) < 0) || array_push(words, *values) < 0)
			return -ENOMEM;
	return 0;
}

#define WORDS(...) ((const char *const[]){ __VA_ARGS__, NULL })

/* The daemon must not speak to the caller's service manager in its name. */
static int copy_environment(word_list *variables)
{
	for (char **variable = environ; variable && *variable; variable++)
		if (!string_starts(*variable, "NOTIFY_SOCKET=") &&
		    array_push(variables, *variable) < 0)
			return -ENOMEM;
	return array_push(variables, NULL);
}

static int spawn(const char **argv, const char **variables, int output, pid_t *child)
{
	posix_spawn_file_actions_t files;
	posix_spawnattr_t attributes;
	sigset_t none, all;
	int ret;

	sigemptyset(&none);
	sigfillset(&all);
	posix_spawnattr_init(&attributes);
	posix_spawnattr_setsigmask(&attributes, &none);
	posix_spawnattr_setsigdefault(&attributes, &all);
	posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF |
						      POSIX_SPAWN_SETSID);
	posix_spawn_file_actions_init(&files);
	for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
		posix_spawn_file_actions_adddup2(&files, output, fd);
	ret = posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO + 1);
	if (ret == 0)
		ret = posix_spawn(child, argv[0], &files, &attributes, (char **)argv,
				  (char **)variables);
	posix_spawn_file_actions_destroy(&files);
	posix_spawnattr_destroy(&attributes);
	return -ret;
}

/* A caller that ignores SIGCHLD, or reaps every child, leaves no status: the mount tells too. */
static int await_outcome(const struct layerfs_store *store, const char *path, pid_t child,
			 int output, struct layerfs_error *err)
{
	CLEANUP(freep) char *text = NULL;
	const char *failure = NULL;
	int status = 0;

	TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
	lseek(output, 0, SEEK_SET);
	read_to_end(output, MIB, &text, NULL);
	for (char *rest = text, *line; (line = strsep(&rest, "\n"));) {
		if (string_starts(line, WARNING_PREFIX))
			store_warn(store, "%s", line + strlen(WARNING_PREFIX));
		else if (string_starts(line, FAILURE_PREFIX))
			failure = line + strlen(FAILURE_PREFIX);
		else if (*line)
			store_warn(store, "%s", line);
	}
	if (status == 0 && mountpoint_device(path, &(dev_t){ 0 }, NULL) == 0)
		return 0;
	return error_set(err, WEXITSTATUS(status) == 3 ? -EBADMSG : -EIO, "%s",
			 failure ?: "the layerfs program failed to mount");
}

int layerfs_mount(struct layerfs_store *store, const char *mountpoint,
		  const struct layerfs_mount_options *options, struct layerfs_error *err)
{
	CLEANUP(array_freep) word_list argv = { 0 };
	CLEANUP(array_freep) word_list variables = { 0 };
	CLEANUP(closep) int output = memfd_create("layerfs-mount", MFD_CLOEXEC);
	char program[PATH_MAX], path[PATH_MAX];
	int ret = output < 0 ? error_errno(err, "cannot mount")
			     : OPTIONS_CHECK(options, LAYERFS_MOUNT_RECORD, err);
	pid_t child = 0;

	if (ret == 0)
		ret = layerfs_mount_check(options, err)
			      ?: mount_find_program(options->program, program, err);
	if (ret == 0)
		ret = mountpoint_resolve(mountpoint, path, err)
			      ?: mount_make_room(path, store->path, err);
	if (ret != 0)
		return ret;
	if (add_words(&argv, NULL,
		      WORDS(program, "mount", "--store", store->path, path,
			    options->flags & LAYERFS_MOUNT_RECORD ? "--record" : NULL)) < 0 ||
	    add_words(&argv, "--options", options->options) < 0 ||
	    add_words(&argv, "--only", options->only) < 0 ||
	    add_words(&argv, "--trust", WORDS(options->trust)) < 0 || array_push(&argv, NULL) < 0 ||
	    copy_environment(&variables) < 0)
		return error_no_memory(err);
	ret = spawn(argv.items, variables.items, output, &child);
	if (ret < 0)
		return error_cause(err, ret, "cannot run %s, which serves mounts", program);
	return await_outcome(store, path, child, output, err);
}
