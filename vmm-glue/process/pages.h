/* A process's pages: which are private, and their bytes. A @pid of 0 is this process. */
#pragma once

#include <sys/types.h>

#include "vmm-glue/compose/page_set.h"

/*
 * Adds the private pages, resident or swapped, among @count from @address on. The page at @address
 * is number @page. Those that map the kernel's page of zeros go to @zeros, from Linux 6.7 on.
 */
int process_private_pages(pid_t pid, uint64_t address, uint64_t page, uint64_t count,
			  page_set *pages, page_set *zeros, struct layerfs_error *err);
/* The same for all that it has touched. The kernel maps cached neighbours of those too. */
int process_touched_pages(pid_t pid, uint64_t address, uint64_t page, uint64_t count,
			  page_set *pages);

/*
 * For a range that a userfaultfd watches asynchronously: write-protects its private pages; and adds
 * the resident ones that are still protected, and so unwritten. They return 0 or a negative errno.
 */
int process_protect_pages(pid_t pid, uint64_t address, uint64_t count);
int process_protected_pages(pid_t pid, uint64_t address, uint64_t page, uint64_t count,
			    page_set *pages);

/*
 * Copies @runs to @packed, whatever their protection, skipping the zero ones. Page 0 is at @origin.
 * Thread-safe. A page that cannot be read is an error, never a signal.
 */
int process_read(pid_t pid, uint64_t origin, const struct source_run *runs, size_t count,
		 uint8_t *packed, struct layerfs_error *err);

/*
 * Faults in @count pages of this process. Returns how many come before the first that cannot be
 * read, and then sets errno.
 */
uint64_t process_fault_in(const void *address, uint64_t count);
