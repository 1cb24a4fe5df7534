/*
 * How fast pages are prefetched. A fault queues behind them, and they take cores that a guest may
 * need. So a set goes at full speed only for a guest that waits for it, or that does nothing.
 */
#pragma once

#include "fs/cache/restores.h"

struct pace {
	size_t room; /* for pages that are asked for and not yet there */

	/* Private. */
	const struct restore *restore;
	size_t cores, position, checked_at;
	uint64_t faults;
};

struct pace pace_of_scan(void);
/* From @position on in the set of @restore. */
struct pace pace_of_set(const struct restore *restore, size_t position);

/* After so many @pages were asked for. It may sleep, and makes no other call. */
void pace_advance(struct pace *pace, size_t pages);
