/* A process's mappings. A @pid of 0 is this process. */
#pragma once

#include <sys/types.h>

#include <layerfs/memory.h>

struct vma {
	uint64_t start, end;
	uint64_t offset;
	dev_t device;
	ino_t inode; /* 0 for private anonymous memory */
	int prot;
	bool shared;
	const char *path; /* valid during the visit; without " (deleted)"; may be empty */
	/* From process_each_usage() alone. */
	struct layerfs_usage usage;
	char flags[128]; /* as VmFlags has them: two letters each, between blanks */
};

/* Returns 0 to go on. Anything else ends the visits, and is its result. */
typedef int (*vma_visitor)(void *context, const struct vma *vma, struct layerfs_error *err);

/* Visits the mappings that overlap [@start, @end), in order, each cut to that range. */
int process_each_vma(pid_t pid, uint64_t start, uint64_t end, vma_visitor visit, void *context,
		     struct layerfs_error *err);
/* The same with their usage, which is not cut. The kernel walks their page tables for it. */
int process_each_usage(pid_t pid, uint64_t start, uint64_t end, vma_visitor visit, void *context,
		       struct layerfs_error *err);
/* The same for the text of maps or smaps in @fd, which it takes. */
int process_parse_vmas(int fd, uint64_t start, uint64_t end, vma_visitor visit, void *context,
		       struct layerfs_error *err);
/* How many overlap [@start, @end); 0 if that cannot be told. */
size_t process_count_vmas(pid_t pid, uint64_t start, uint64_t end);
