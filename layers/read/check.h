/* The one comparison of pages with their hashes. No byte is served, kept or sent on without it. */
#pragma once

#include <stdint.h>

#include "verify/sha256.h"

/* One bit of the result stands for each. */
#define MAX_CHECKED_PAGES ((size_t)64)

/* Returns a bit for each of @pages that does not have its hash in @expected; so 0 if all do. */
uint64_t pages_check(const uint8_t *const *pages, uint8_t (*expected)[SHA256_BYTES], size_t count);
