#include "cli/preload.h"

#include <elf.h>
#include <fcntl.h>
#include <libgen.h>
#include <string.h>
#include <sys/xattr.h>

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

int preload_for(const char *program, struct layerfs_error *err)
{
	return preload_shim(err) ?: check_program(program, err);
}
