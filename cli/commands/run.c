#include <elf.h>
#include <fcntl.h>
#include <libgen.h>
#include <string.h>
#include <sys/xattr.h>

#include "cli/output.h"
#include "support/cleanup.h"
#include "support/io.h"

#define DEFAULT_PATH "/bin:/usr/bin"

static const char *variable_or(const char *name, const char *otherwise)
{
	const char *value = getenv(name);

	return value ? value : otherwise;
}

/* The file that execvp() will run. */
static bool find_program(const char *name, char path[PATH_MAX], struct stat *st)
{
	const char *folders = variable_or("PATH", DEFAULT_PATH);

	if (strchr(name, '/'))
		folders = "";
	for (const char *at = folders, *end;; at = end + 1) {
		end = strchrnul(at, ':');
		snprintf(path, PATH_MAX, "%.*s%s%s", (int)(end - at), at, end > at ? "/" : "",
			 name);
		if (stat(path, st) == 0 && S_ISREG(st->st_mode) && access(path, X_OK) == 0)
			return true;
		if (!*end)
			return false;
	}
}

static bool is_statically_linked(const char *path)
{
	CLEANUP(closep) int fd = open(path, O_RDONLY | O_CLOEXEC);
	Elf64_Ehdr file;
	Elf64_Phdr part;

	if (fd < 0 || pread_exact(fd, &file, sizeof(file), 0) < 0 ||
	    memcmp(file.e_ident, ELFMAG, SELFMAG) != 0 || file.e_ident[EI_CLASS] != ELFCLASS64)
		return false;
	for (size_t i = 0; i < file.e_phnum; i++)
		if (pread_exact(fd, &part, sizeof(part), file.e_phoff + i * file.e_phentsize) < 0 ||
		    part.p_type == PT_INTERP)
			return false;
	return true;
}

/* Fails if the loader will preload nothing into the program @name. */
static int check_program(const char *name, struct layerfs_error *err)
{
	char path[PATH_MAX];
	struct stat st;

	if (!find_program(name, path, &st))
		return 0;
	if (st.st_mode & (S_ISUID | S_ISGID))
		return error_set(err, -EPERM, "it is %s",
				 st.st_mode & S_ISUID ? "setuid" : "setgid");
	if (getuid() != 0 && getxattr(path, "security.capability", NULL, 0) > 0)
		return error_set(err, -EPERM, "it has file capabilities");
	if (is_statically_linked(path))
		return error_set(err, -ENOEXEC, "it is statically linked");
	return 0;
}

static int find_shim_folder(char folder[PATH_MAX], struct layerfs_error *err)
{
	char path[PATH_MAX + sizeof(SHIM_FOLDER "/" SHIM_NAME)];

	if (!realpath("/proc/self/exe", folder))
		return error_errno(err, "cannot tell where layerfs is installed");
	*strrchr(folder, '/') = '\0';
	snprintf(path, sizeof(path), "%s/" SHIM_FOLDER "/" SHIM_NAME, folder);
	if (access(path, R_OK) < 0 || !realpath(dirname(path), folder))
		return error_errno(err, "cannot use %s", path);
	if (strpbrk(folder, ":;$"))
		return error_set(err, -EINVAL, "the loader cannot load from a folder named %s",
				 folder);
	return 0;
}

/* Last, so that what the user preloads comes first and can pass its calls on. */
static int append_to_list(const char *variable, const char *item, struct layerfs_error *err)
{
	const char *list = variable_or(variable, "");
	CLEANUP(freep) char *longer = malloc(strlen(list) + strlen(item) + 2);

	if (!longer)
		return error_no_memory(err);
	sprintf(longer, "%s%s%s", list, *list ? ":" : "", item);
	/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
	return setenv(variable, longer, 1) < 0 ? error_no_memory(err) : 0;
}

static int preload_shim(struct layerfs_error *err)
{
	char folder[PATH_MAX], path[PATH_MAX + sizeof("/" SHIM_NAME)];
	int ret = find_shim_folder(folder, err);

	if (ret < 0)
		return ret;
	snprintf(path, sizeof(path), "%s/" SHIM_NAME, folder);
	if (!strchr(path, ' '))
		return append_to_list("LD_PRELOAD", path, err);
	/* A blank ends a name in LD_PRELOAD, but not in the search path. */
	ret = append_to_list("LD_LIBRARY_PATH", folder, err);
	return ret < 0 ? ret : append_to_list("LD_PRELOAD", SHIM_NAME, err);
}

static int run_program(const struct invocation *call, struct layerfs_error *err)
{
	const char *name = call->operands[0];
	struct layerfs_error obstacle;

	/* Preload in any case: the program may start others. */
	if (preload_shim(&obstacle) < 0 || check_program(name, &obstacle) < 0) {
		error_prepend(&obstacle, "cannot help %s to share RAM across snapshots", name);
		print_warning(NULL, obstacle.message);
	}
	execvp(name, call->operands);
	return error_errno(err, "cannot run %s", name);
}

const struct command run_command = {
	.name = "run",
	.group = GROUP_SERVE,
	.summary = "run a VMM so that it shares RAM across snapshots",
	.usage = "-- COMMAND [ARGUMENT]...",
	.description =
		"Becomes COMMAND, with a small library preloaded. That library builds each "
		"private mapping of a snapshot's file from the files of its layers, so that VMs "
		"on different snapshots share the layers that they have in common. Without it, "
		"only clones of one snapshot share. Every other mapping is left alone.\n"
		"The program sees the same bytes either way. Nothing can be preloaded into one "
		"that is statically linked or setuid; run then says so, and runs it as it is.",
	.example = "layerfs run -- qemu-system-x86_64 -M microvm,memory-backend=ram -m 512M \\\n"
		   "  -object memory-backend-file,id=ram,size=512M,share=off,mem-path=$RAM",
	.min_operands = 1,
	.max_operands = ANY_NUMBER,
	.completes = { COMPLETE_PROGRAM },
	.runs_program = true,
	.run = run_program,
};
