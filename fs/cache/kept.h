/*
 * Checked pages of the layers below clones' disks, once for all clones. Thread-safe.
 *
 * The kernel would cache them for each clone's inode, and a worker cannot wait for its own mount to
 * read the snapshot's. So they lie in the worker's memory, which the kernel may take back at any
 * moment, as it does the page cache.
 */
#pragma once

#include "layers/read/stack.h"

/* Fills the pages of @buf that are kept or zeros. Says for each whether it is still missing. */
void kept_read(const struct stack *stack, struct page_range pages, uint8_t *buf, bool *is_missing);
/* Those of a scan are kept only when they come a second time. */
void kept_add(const struct stack *stack, struct page_range pages, const uint8_t *buf, bool is_scan);
/* Drops the layers that nobody has read for long. Call it now and then. */
void kept_expire(void);
