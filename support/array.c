#include "support/array.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "support/macros.h"

int array_grow(void *items_pointer, size_t *capacity, size_t needed, size_t item_size)
{
	size_t larger = MAX(needed, *capacity * 2);
	void *items;

	if (needed <= *capacity)
		return 0;
	memcpy(&items, items_pointer, sizeof(items));
	items = reallocarray(items, larger, item_size);
	if (!items)
		return -ENOMEM;
	memcpy(items_pointer, &items, sizeof(items));
	*capacity = larger;
	return 0;
}

void array_freep(void *array)
{
	void *items;

	memcpy(&items, array, sizeof(items));
	free(items);
}

static void swap(uint8_t *a, uint8_t *b, size_t size)
{
	for (size_t i = 0; i < size; i++) {
		uint8_t byte = a[i];

		a[i] = b[i];
		b[i] = byte;
	}
}

/* Heapsort: the first count / 2 rounds build the heap, and each further one takes its top. */
void array_sort(void *items, size_t count, size_t size, int (*compare)(const void *, const void *))
{
	uint8_t *heap = items;

	for (size_t top = count / 2; count > 1;) {
		if (top > 0)
			top--;
		else
			swap(heap, heap + --count * size, size);
		for (size_t at = top, child; (child = 2 * at + 1) < count; at = child) {
			if (child + 1 < count &&
			    compare(heap + child * size, heap + (child + 1) * size) < 0)
				child++;
			if (compare(heap + at * size, heap + child * size) >= 0)
				break;
			swap(heap + at * size, heap + child * size, size);
		}
	}
}
