#include "support/proc.h"

#include <fcntl.h>
#include <string.h>

#include "support/cleanup.h"
#include "support/error.h"
#include "support/io.h"
#include "support/text.h"

/* Not /proc/self, which is empty once the first thread has ended. */
#define SELF "/proc/thread-self"
#define FIELDS_BEFORE_START_TIME 19 /* in /proc/PID/stat, after the name */

static struct proc_path path_of_thread(pid_t thread, const char *name)
{
	struct proc_path path;

	if (thread == 0)
		snprintf(path.text, sizeof(path.text), SELF "/%s", name);
	else
		snprintf(path.text, sizeof(path.text), "/proc/%d/%s", thread, name);
	return path;
}

static bool has_memory(pid_t thread)
{
	char byte;

	return readlink(path_of_thread(thread, "exe").text, &byte, 1) > 0;
}

pid_t process_live_thread(pid_t pid)
{
	CLEANUP(closedirp) DIR *threads = NULL;
	pid_t thread;

	if (pid == 0 || has_memory(pid))
		return pid;
	threads = open_directory(AT_FDCWD, path_of_thread(pid, "task").text);
	while (threads && next_process(threads, &thread) > 0)
		if (has_memory(thread))
			return thread;
	return pid;
}

struct proc_path proc_path(pid_t pid, const char *name)
{
	return path_of_thread(process_live_thread(pid), name);
}

struct process_name process_name(pid_t pid)
{
	CLEANUP(freep) char *line = NULL;
	struct process_name name = { "?" };

	if (read_whole_file(AT_FDCWD, path_of_thread(pid, "comm").text, KIB, &line, NULL) == 0)
		snprintf(name.text, sizeof(name.text), "%.*s", (int)strcspn(line, "\n"), line);
	return name;
}

uint64_t process_start_time(pid_t pid)
{
	CLEANUP(freep) char *stat = NULL;
	const char *at = NULL;

	if (read_whole_file(AT_FDCWD, path_of_thread(pid, "stat").text, MIB, &stat, NULL) == 0)
		at = strrchr(stat, ')');
	for (int i = 0; at && i <= FIELDS_BEFORE_START_TIME; i++)
		at = strchr(at + 1, ' ');
	return at ? strtoull(at, NULL, 10) : 0;
}

int proc_open(pid_t pid, const char *name, struct layerfs_error *err)
{
	const struct proc_path path = proc_path(pid, name);
	int fd = open(path.text, O_RDONLY | O_CLOEXEC);

	if (fd < 0 && errno == EACCES && pid == 0)
		return error_errno(
			err, "cannot open %s (after dropping privileges, set PR_SET_DUMPABLE)",
			path.text);
	if (fd < 0 && errno == EACCES)
		return error_errno(err,
				   "cannot open %s, which takes the right to trace process %d "
				   "(CAP_SYS_PTRACE)",
				   path.text, pid);
	return fd < 0 ? error_errno(err, "cannot open %s", path.text) : fd;
}

int proc_read(pid_t pid, const char *name, char **text, size_t *len)
{
	return read_whole_file(AT_FDCWD, proc_path(pid, name).text, 256 * MIB, text, len);
}

int next_process(DIR *proc, pid_t *pid)
{
	struct dirent *entry;
	uint64_t number;
	int ret;

	while ((ret = next_entry(proc, &entry)) > 0) {
		if (decimal_parse(entry->d_name, strlen(entry->d_name), &number)) {
			*pid = (pid_t)number;
			break;
		}
	}
	return ret;
}

struct proc_path descriptor_link(int fd)
{
	struct proc_path path;

	snprintf(path.text, sizeof(path.text), SELF "/fd/%d", fd);
	return path;
}

void path_strip_deleted(char *path)
{
	static const char suffix[] = " (deleted)";
	size_t len = strlen(path);

	if (len >= strlen(suffix) && strcmp(path + len - strlen(suffix), suffix) == 0)
		path[len - strlen(suffix)] = '\0';
}

int descriptor_path(int fd, char path[PATH_MAX])
{
	struct stat st;
	ssize_t len;

	len = readlink(descriptor_link(fd).text, path, PATH_MAX - 1);
	if (len < 0)
		return negative_errno();
	path[len] = '\0';
	/* The kernel says so too of a name that FUSE has only dropped from its cache. */
	if (strstr(path, " (deleted)") && stat(path, &st) < 0)
		path_strip_deleted(path);
	return 0;
}

long kernel_setting(const char *path)
{
	CLEANUP(closep) int fd = open(path, O_RDONLY | O_CLOEXEC);
	char text[24] = "";

	return fd >= 0 && read_full(fd, text, sizeof(text) - 1) > 0 ? strtol(text, NULL, 10) : -1;
}
