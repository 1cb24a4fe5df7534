/* Arrays that grow. */
#pragma once

#include <stddef.h>

/* A zeroed ARRAY is empty. Release it with free(array.items), or with CLEANUP(array_freep). */
#define ARRAY(type)                                                                                \
	struct {                                                                                   \
		__typeof__(type) *items;                                                           \
		size_t count, capacity;                                                            \
	}

/* Makes room for @more items after the last. Yields 0 or -ENOMEM. */
#define array_reserve(array, more)                                                                 \
	array_grow(&(array)->items, &(array)->capacity, (array)->count + (more),                   \
		   sizeof(__typeof__(*(array)->items)))

/* Appends one item. Yields 0 or -ENOMEM. */
#define array_push(array, ...)                                                                     \
	({                                                                                         \
		int grown_ = array_reserve(array, 1);                                              \
		if (grown_ == 0)                                                                   \
			(array)->items[(array)->count++] = (__VA_ARGS__);                          \
		grown_;                                                                            \
	})

/* Appends @count items. Yields 0 or -ENOMEM. */
#define array_append(array, more, more_count)                                                      \
	({                                                                                         \
		const size_t count_ = (more_count);                                                \
		int grown_ = array_reserve(array, count_);                                         \
		for (size_t i_ = 0; grown_ == 0 && i_ < count_; i_++)                              \
			(array)->items[(array)->count++] = (more)[i_];                             \
		grown_;                                                                            \
	})

int array_grow(void *items_pointer, size_t *capacity, size_t needed, size_t item_size);
void array_freep(void *array);
/* qsort() without system calls: glibc's asks for sysinfo(), which a VMM's filter may forbid. */
void array_sort(void *items, size_t count, size_t size, int (*compare)(const void *, const void *));
