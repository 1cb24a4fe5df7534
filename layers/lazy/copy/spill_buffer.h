/* A buffer whose size a remote has chosen. A large one is a nameless file in the store. */
#pragma once

#include "layers/store/store.h"

/* Start zeroed. */
struct spill_buffer {
	uint8_t *bytes;
	size_t size;
};

/* Makes it hold at least @size bytes; what it held may be lost. Returns 0 or a negative errno. */
int spill_buffer_reserve(struct spill_buffer *buffer, const struct layerfs_store *store,
			 size_t size);
void spill_buffer_free(struct spill_buffer *buffer);
