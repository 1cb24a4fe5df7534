/* How reports name snapshots and layers. */
#pragma once

#include "cli/output.h"
#include "layers/catalog.h"

#define UNTAGGED "-"

/* A prefix for a terminal, which is narrow; all digits for a program. */
struct id_hex shown_id(const struct layerfs_id *id);
int shown_id_width(void);

/* "base, warm" or UNTAGGED; the array "tags". @snapshot may be NULL. */
void print_tags(const struct catalog_snapshot *snapshot);
json_t *json_tags(const struct catalog_snapshot *snapshot);

/* The members that describe a snapshot in any report. */
json_t *json_snapshot(const struct catalog_snapshot *snapshot);

/* The file that stands for a snapshot: memory, else the longest. NULL if there is none. */
const struct manifest_entry *main_file(const struct manifest *manifest);
