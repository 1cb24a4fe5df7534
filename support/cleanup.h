/* Resources that are released when their variable leaves scope, unless TAKE_*() moved them on. */
#pragma once

#include <dirent.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <layerfs/store.h>

#define CLEANUP(function) __attribute__((cleanup(function)))

/* Defines FUNCTIONp, for CLEANUP() on a pointer that FUNCTION releases. */
#define DEFINE_CLEANUP(type, function)                                                             \
	static inline void function##p(__typeof__(type) *pointer)                                  \
	{                                                                                          \
		if (*pointer)                                                                      \
			function(*pointer);                                                        \
	}

#define TAKE_VALUE(variable, empty)                                                                \
	({                                                                                         \
		__typeof__(variable) taken_ = (variable);                                          \
		(variable) = (empty);                                                              \
		taken_;                                                                            \
	})
#define TAKE_PTR(pointer) TAKE_VALUE(pointer, NULL)
#define TAKE_FD(fd) TAKE_VALUE(fd, -1)

static inline void freep(void *pointer)
{
	free(*(void **)pointer);
}

static inline void closep(const int *fd)
{
	int saved = errno;

	if (*fd >= 0)
		close(*fd);
	errno = saved;
}

DEFINE_CLEANUP(FILE *, fclose)
DEFINE_CLEANUP(DIR *, closedir)
DEFINE_CLEANUP(struct layerfs_store *, layerfs_store_close)
DEFINE_CLEANUP(struct layerfs_snapshot *, layerfs_snapshot_close)
DEFINE_CLEANUP(pthread_mutex_t *, pthread_mutex_unlock)

/* Holds @mutex until the end of the scope. */
#define LOCK_SCOPE(mutex)                                                                          \
	CLEANUP(pthread_mutex_unlockp)                                                             \
	__attribute__((unused)) pthread_mutex_t *locked_ = (pthread_mutex_lock(mutex), (mutex))
