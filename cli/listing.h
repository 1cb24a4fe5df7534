/* How reports name snapshots and layers. */
#pragma once

#include <layerfs/inspect.h>

#include "cli/output.h"
#include "support/cleanup.h"

#define UNTAGGED "-"

DEFINE_CLEANUP(struct layerfs_listing *, layerfs_listing_free)

/* The digits: a prefix for a terminal, which is narrow; all of them for a program. */
struct id_text shown_id(const struct layerfs_id *id);
int shown_id_width(void);

/* "base, warm" or UNTAGGED; the array "tags". @snapshot may be NULL. */
void print_tags(const struct layerfs_snapshot_info *snapshot);
json_t *json_tags(const struct layerfs_snapshot_info *snapshot);

/* "2024-05-01T12:00:00Z", or "-" for 0. */
struct phrase time_text(uint64_t us);
/* Each "KEY=VALUE" after @before, made printable. */
void print_labels(const char *before, const char *const *labels, size_t count);
json_t *json_labels(const char *const *labels, size_t count);

/* The members that describe a snapshot in any report. */
json_t *json_snapshot(const struct layerfs_listing *listing,
		      const struct layerfs_snapshot_info *snapshot);

/* The file that stands for a snapshot: memory, else the longest. Without files, an empty one. */
const struct layerfs_file_info *main_file(const struct layerfs_snapshot_info *snapshot);
