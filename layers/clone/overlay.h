/*
 * What was written to one disk of a clone: for each generation a sparse file with the pages at
 * their offsets, and a map of which pages it has. A page that it has in a hole is zeros.
 *
 * After a power failure a map must not claim a page whose bytes were lost, since they stood for
 * those of the snapshot too. So the map is kept twice. The synced copy is written only after the
 * pages are durable. The live copy is written at once, for the next worker and for captures, and
 * counts only while its writer, a mount, holds a lease on the ID that it stamped there.
 *
 * A generation that has written to a disk has the files GENERATION.DISK.pages and .map. DISK is the
 * XXH3-64 of the disk's path in 16 hex digits, seeded with the first 8 bytes of the clone's ID. A
 * page comes from the highest generation whose map has its bit, at its own offset in .pages, and
 * else from the snapshot. A capture raises the top, stores what lies below it, and then raises the
 * bottom.
 *
 * A map is in blocks of 4,096 bytes. The first starts with the ID of its writer. Then come two for
 * each 32,768 pages, lowest bit first: bits that were set after their pages were synced, and bits
 * that count only while the writer's ID has a lease. An empty file has no bits.
 */
#pragma once

#include "layers/clone/clone.h"

/* Calls that take it as const may run side by side. */
struct overlay;

/* Of the file @disk of the snapshot in @head. If the head has changed afterwards, open it again. */
int overlay_open(const struct clone *clone, const struct clone_head *head,
		 const struct manifest_entry *disk, struct overlay **overlay,
		 struct layerfs_error *err);
void overlay_free(struct overlay *overlay);
DEFINE_CLEANUP(struct overlay *, overlay_free)

bool overlay_has(const struct overlay *overlay, uint64_t page);
/* Whether the top generation has it, so that a part of it can be written. */
bool overlay_top_has(const struct overlay *overlay, uint64_t page);

struct overlay_run {
	uint64_t page, count;
	bool is_hole;
};

/* The first pages from @page on that it has. Their count is 0 if there are none. */
int overlay_next_run(const struct overlay *overlay, uint64_t page, struct overlay_run *run,
		     struct layerfs_error *err);
/* Fills those parts of @buf that it has, and leaves the others. */
int overlay_read(const struct overlay *overlay, void *buf, size_t len, uint64_t offset,
		 struct layerfs_error *err);

/*
 * Writes whole pages, or within pages that the top has. A NULL @buf stands for zeros, and frees
 * their space. The caller leases @writer. After a failure, each page is as before or as asked.
 */
int overlay_write(struct overlay *overlay, const struct layerfs_id *writer, const void *buf,
		  uint64_t len, uint64_t offset, struct layerfs_error *err);
/* Whether it has pages that would go with their writer. */
bool overlay_needs_sync(const struct overlay *overlay);
/* Makes all durable. It may run beside the const calls. */
int overlay_sync(struct overlay *overlay, struct layerfs_error *err);

/* Deletes the files of the generations below @clone's bottom one. */
void overlay_prune(const struct clone *clone);

struct overlay_usage {
	uint64_t bytes;
	struct timespec changed_at;
};

/* Of all its disks together. */
struct overlay_usage overlay_usage(const struct clone *clone);
