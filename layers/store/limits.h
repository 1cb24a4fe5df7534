/* What a store holds at most. Writers and readers refuse more before they allocate for it. */
#pragma once

#include "support/macros.h"

#define STORE_FORMAT 1

#define MAX_FILE_BYTES ((uint64_t)16 << 40)
#define MAX_STACK_LAYERS ((size_t)65536)
#define MAX_LAYER_EXTENTS ((uint64_t)1 << 26)
#define MAX_SNAPSHOT_ENTRIES ((size_t)65536)
#define MAX_MANIFEST_BYTES (64 * MIB)
#define MAX_PATH_BYTES ((size_t)1024)
#define MAX_PATH_DEPTH 32
#define MAX_NAME_BYTES ((size_t)255)
#define MAX_TAG_BYTES ((size_t)255)
#define MAX_FRAME_PAGES ((size_t)64)
