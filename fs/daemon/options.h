/* The options of a mount, as -o and fstab spell them. */
#pragma once

#include <limits.h>

#include "layers/store/limits.h"
#include "support/error.h"

#define MAX_ONLY_SNAPSHOTS 256
#define MAX_SERVING_THREADS 256

struct only_snapshot {
	char name[MAX_TAG_BYTES + 1]; /* as given; once resolved, its tag or nothing */
	struct layerfs_id id;
};

/* Part of struct mount_state, so it holds no pointer. */
struct mount_options {
	bool foreground;
	bool read_only;
	bool allow_other;
	bool record;
	bool prefetch;
	bool fill;
	bool no_learning;
	uint32_t threads;	/* 0: by the number of cores */
	uint32_t max_read;	/* bytes */
	uint32_t readahead;	/* bytes */
	uint32_t fetch_timeout; /* seconds; 0 waits for ever */
	uint32_t only_count;
	struct only_snapshot only[MAX_ONLY_SNAPSHOTS];
	char trust[PATH_MAX];	 /* absolute, or empty */
	char kernel_flags[1024]; /* each with a comma before it */
};

void mount_options_init(struct mount_options *options);

/* Each fails with -EINVAL. */
int mount_options_parse(struct mount_options *options, const char *list, struct layerfs_error *err);
/* One option; @value is NULL for a flag. */
int mount_options_set(struct mount_options *options, const char *name, const char *value,
		      struct layerfs_error *err);
