/* Tells what `zstd --patch-from` writes from damaged zstd. Its header does not say which it is. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Whether these first bytes of a stream, which do not decode alone, decode after another file. */
bool zstd_is_patch(const void *bytes, size_t len);
