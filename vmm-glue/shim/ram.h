/* Guest RAM that the VMM takes for anonymous. See ram_variable.h. */
#pragma once

#include "vmm-glue/shim/map.h"

/* If @request is for the next part of the RAM: its file's path, and its @offset there. Else NULL.
 */
const char *shim_claim_ram(const struct map_request *request, uint64_t *offset);
/* Whether the range lies within a part that has been claimed. */
bool shim_is_ram(const void *address, size_t len);
