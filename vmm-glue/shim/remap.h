/* mremap() of a composed range, which the kernel takes for many mappings. */
#pragma once

#include "vmm-glue/shim/map.h"

struct remap_request {
	uint8_t *old;
	size_t old_len, len;
	int flags;
	uint8_t *address; /* with MREMAP_FIXED */
};

/* The pages @composed are in the old range. Sets errno. */
void *shim_remap(const struct remap_request *request, const page_set *composed);
