/* Opening a lazily pulled layer as a blob that fetches what it lacks. */
#pragma once

#include "layers/lazy/fetch.h"

/* As struct blob_opener says, for any layer of the store. @network must outlast all reads. */
int lazy_blob_try(struct network *network, const struct layerfs_id *id,
		  const struct read_mode *mode, struct blob_check *check,
		  struct layerfs_error *err);

/* The copy behind @blob, or NULL if it is a blob of another kind. */
const struct partial_blob *lazy_blob_copy(const struct blob *blob);
/* A fetch from the source that such a blob prefers. */
struct fetch lazy_blob_fetch(const struct blob *blob, const struct read_mode *mode);
