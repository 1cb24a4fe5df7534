/*
 * The system calls that change mappings, past libc. The preload shim wraps libc's, and must see
 * neither its own nor those of a program that links the library.
 */
#pragma once

#include <stdint.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "support/array.h"
#include "support/macros.h"

/* One that another process is to make. */
struct system_call {
	uint64_t number;
	uint64_t arguments[6];
};

typedef ARRAY(struct system_call) call_list;

static inline void *pointer_to(uint64_t address)
{
	return (void *)(uintptr_t)address;
}

static inline void *kernel_mmap(void *address, size_t len, int prot, int flags, int fd,
				uint64_t offset)
{
	return (void *)syscall(SYS_mmap, address, len, (long)prot, (long)flags, (long)fd, offset);
}

static inline int kernel_munmap(void *address, size_t len)
{
	return (int)syscall(SYS_munmap, address, len);
}

static inline int kernel_madvise(void *address, size_t len, int advice)
{
	return (int)syscall(SYS_madvise, address, len, (long)advice);
}

static inline void *kernel_mremap(void *old, size_t old_len, size_t len, int flags, void *address)
{
	return (void *)syscall(SYS_mremap, old, old_len, len, (long)flags, address);
}
