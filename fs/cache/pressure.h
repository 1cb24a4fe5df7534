/* Whether the host is short of memory, so that a prefetch would push out what others use. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Start zeroed. */
struct pressure {
	uint64_t checked_at_ns, stalled_us;
};

/* Little is available, or tasks have waited much for some since the last call. */
bool pressure_is_high(struct pressure *pressure);
