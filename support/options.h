/* The structures of options that public calls take. */
#pragma once

#include "support/bytes.h"
#include "support/error.h"

/* Points a NULL @options at zeros. Yields -EINVAL if it sets what this release does not know. */
#define OPTIONS_CHECK(options, known_flags, err)                                                   \
	({                                                                                         \
		static const __typeof__(*(options)) defaults_;                                     \
		(options) = (options) ?: &defaults_;                                               \
		(options)->flags & ~(uint64_t)(known_flags) ||                                     \
				!bytes_are_zero((options)->reserved, sizeof((options)->reserved))  \
			? error_set(err, -EINVAL, "an option of %s needs a newer layerfs",         \
				    __func__)                                                      \
			: 0;                                                                       \
	})

/* A public timeout as the code within takes it, where 0 is for ever. */
static inline uint64_t timeout_or(uint64_t ms, uint64_t usual_ms)
{
	return ms == LAYERFS_NO_TIMEOUT ? 0 : ms ?: usual_ms;
}
