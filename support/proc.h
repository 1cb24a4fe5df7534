/* The files of /proc and /sys. A @pid of 0 is this process. */
#pragma once

#include <dirent.h>
#include <limits.h>
#include <stdint.h>
#include <sys/types.h>

#include <layerfs/common.h>

struct proc_path {
	char text[64];
};

/* @pid; or, once that thread has ended and shows no memory and no files, another of its process. */
pid_t process_live_thread(pid_t pid);
/* /proc/PID/@name, of that thread. */
struct proc_path proc_path(pid_t pid, const char *name);
/* Returns a read-only descriptor of that file. */
int proc_open(pid_t pid, const char *name, struct layerfs_error *err);
/* All of that file, as read_to_end() gives it. */
int proc_read(pid_t pid, const char *name, char **text, size_t *len);

struct process_name {
	char text[16];
};

/* "?" if it cannot be read. */
struct process_name process_name(pid_t pid);
/* In clock ticks since the boot; 0 if it cannot be read. */
uint64_t process_start_time(pid_t pid);
/* Returns 1 and the next process or thread that the open folder @proc lists, or 0 at the end. */
int next_process(DIR *proc, pid_t *pid);

/* A path that leads to what @fd has open. */
struct proc_path descriptor_link(int fd);
/* The path by which @fd was opened, with its symlinks resolved. Returns 0 or a negative errno. */
int descriptor_path(int fd, char path[PATH_MAX]);
/* Cuts the " (deleted)" that /proc appends to a path. */
void path_strip_deleted(char *path);

/* The number in a file such as /proc/sys/vm/max_map_count, or -1 if the kernel has none there. */
long kernel_setting(const char *path);
