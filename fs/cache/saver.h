/*
 * Working sets on their way to the store, which one thread writes. Restores find them here until
 * then, and for good if the store cannot be written. Thread-safe.
 */
#pragma once

#include "fs/cache/learn.h"
#include "fs/tree/worker.h"

/* Takes @set as that of the snapshot's file at @locator. */
void saver_put(struct worker *worker, const struct locator *locator, struct page_order *set);
/* Copies what was last put for @file, if it is still here. */
bool saver_get(const struct node_key *file, struct page_order *set);

/* How many sets wait to be written, and how many that a user recorded could not be. */
size_t saver_pending(void);
size_t saver_failed(void);
/* Returns when none waits. */
void saver_flush(void);
