/* A clone's reads of the snapshot's file below its disk, and what they teach. Thread-safe. */
#pragma once

#include "fs/cache/prefetch.h"

#define MAX_READ_PAGES (MIB / PAGE_BYTES + 1)

/* To the detector and to the restore, it is one more open file. */
struct below {
	struct worker *worker;
	struct handle handle;
	struct open_file file;
	_Atomic uint64_t *was_read; /* a bit for each page */
};

/* In a zeroed @below, for the first snapshot that the disk lies on. Starts on its working set. */
void below_open(struct below *below, struct worker *worker, const struct locator *locator,
		struct content *content, struct prefetch *next);
void below_close(struct below *below);

/* @content is what the disk lies on now. */
int below_read(struct below *below, struct thread *thread, const struct content *content,
	       uint8_t *buf, size_t len, uint64_t offset, struct layerfs_error *err);
