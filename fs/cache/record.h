/*
 * mount --record: notes the pages that the readers of each snapshot's file touch, for as long as
 * the worker lives, and saves them whenever the last reader has gone. Thread-safe.
 */
#pragma once

#include "fs/tree/worker.h"

/* Sets file->recording, if the open is for a snapshot's file. */
void record_open(struct worker *worker, struct open_file *file, const struct read_mode *mode);
void record_read(struct open_file *file, uint64_t offset, size_t len);
/* While @file still holds its lease. */
void record_close(struct worker *worker, struct open_file *file);

/* A set that is unsaved while no file is open could not be saved. */
size_t record_open_files(void);
size_t record_unsaved_sets(void);

/* At the end. An unmount does not wait for the last closes to be delivered. */
void record_save_all(struct worker *worker);
