/* Tells by their first bytes the files that people mistake for flat memory. */
#pragma once

#include <layerfs/common.h>

#define SNIFF_BYTES ((size_t)512)
#define LARGEST_WINDOW_LOG 31 /* as zstd --long can write */

bool sniff_is_zstd(const uint8_t *head, size_t len);
/* -EINVAL, with what the file called @name is and what to do about it. */
int sniff_check_memory(const uint8_t *head, size_t len, const char *name,
		       struct layerfs_error *err);
