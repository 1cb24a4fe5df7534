/* Turns a read of a sealed file into one of its chunks, and opens those as they arrive. No I/O. */
#pragma once

#include "layers/remote/backends/inventory.h"
#include "layers/remote/http/ranges.h"
#include "verify/cipher.h"

struct unsealer {
	struct range_read stored; /* for the back end */
	struct section ranges[MAX_REQUEST_RANGES];
	size_t next_range;
	uint64_t next_byte; /* of the stored file */

	const struct remote_object *object;
	struct range_read *plain;
	size_t next_plain_range;
	struct cipher cipher;
	struct sealed_chunk chunk;
};

void unsealer_start(struct unsealer *unsealer, const struct remote_object *object,
		    struct range_read *read);
/* Takes what the back end's read() returned. 0 only if every range arrived. */
int unsealer_finish(struct unsealer *unsealer, int result, struct layerfs_error *err);
