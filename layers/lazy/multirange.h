/* Fetching many scattered ranges of a layer in few round trips. */
#pragma once

#include "layers/lazy/fetch.h"

/*
 * Sorts @ranges and joins them over the gaps between them, narrowest first, until at most @enough
 * are left or they would grow by more than @spare_percent. No I/O.
 */
void ranges_join(section_list *ranges, size_t enough, unsigned spare_percent);

/* Fetches what is missing of @wanted, without waiting out an outage. It may leave some out. */
int fetch_ranges(const struct fetch *fetch, const struct partial *partial, section_list *wanted,
		 struct layerfs_error *err);
