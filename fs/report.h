/*
 * The two files that change, status and layers/HEX/info: "key value" lines, never cached.
 *
 * They are written anew for each read from offset 0, and their st_size is a nominal 4096.
 */
#pragma once

#include "fs/tree/worker.h"

/* A read at offset 0 writes the text anew. Returns the bytes read. */
ssize_t report_read(struct worker *worker, struct open_file *file, char *buf, size_t len,
		    uint64_t offset, const struct read_mode *mode, struct layerfs_error *err);

/* Counts a read that took so long. */
void report_latency(struct worker *worker, uint64_t nanoseconds);
/* Brings the counters of fetches up to date. Returns how many reads now wait out an outage. */
uint64_t report_count_fetches(struct worker *worker);

void report_status(struct worker *worker, struct control_status *status);
