/* One page of the answer to S3's ListObjectsV2. No I/O. */
#pragma once

#include "layers/remote/backends/inventory.h"

struct continuation {
	char token[4096]; /* "" after the last page */
};

/*
 * Adds the keys that lie directly in @area under @prefix, which is "" or ends with a slash.
 * -EBADMSG unless the page is whole, and says whether another follows.
 */
int s3_listing_parse(const char *text, size_t len, const char *prefix, enum store_area area,
		     entry_list *entries, struct continuation *next, struct layerfs_error *err);
