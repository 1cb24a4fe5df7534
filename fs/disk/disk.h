/*
 * The open disks of clones. Thread-safe, and each call may be repeated after a worker's death.
 *
 * One mount at a time has a clone's disks open, so only a capture changes them behind its back.
 * Each call looks at the clone's head first, and a write also afterwards.
 */
#pragma once

#include "fs/cache/prefetch.h"

struct disk;

/* The disk of @key, for all its handles. Nothing is loaded yet but the head. */
int disk_get(struct worker *worker, const struct node_key *key, struct disk **disk,
	     struct layerfs_error *err);
bool disk_is_open(const struct node_key *key);
/* Closes @file, which has given up this reference, or is NULL. The last one syncs the disk. */
void disk_close(struct disk *disk, struct open_file *file, struct thread *thread);

/* Comes before the calls below. @next is NULL for a disk that an earlier worker opened. */
int disk_load(struct disk *disk, struct thread *thread, struct prefetch *next,
	      struct layerfs_error *err);
uint64_t disk_length(const struct disk *disk);
/* Returns the bytes read, which fall short only at the end. @len is at most a MiB. */
ssize_t disk_read(struct disk *disk, struct thread *thread, void *buf, size_t len, uint64_t offset,
		  struct layerfs_error *err);
/* Within its length. A NULL @buf stands for zeros, which take no space. */
int disk_write(struct disk *disk, struct thread *thread, const void *buf, uint64_t len,
	       uint64_t offset, struct layerfs_error *err);
int disk_sync(struct disk *disk, struct thread *thread, struct layerfs_error *err);
/* Moves *@offset like content_seek(). */
int disk_seek(struct disk *disk, struct thread *thread, uint64_t *offset, bool hole,
	      struct layerfs_error *err);

/* Lets go of what captures have replaced, and deletes temporary clones. Call it now and then. */
void disks_tick(struct worker *worker);
/* At the end. An unmount does not wait for the last closes to be delivered. */
void disks_close_all(struct worker *worker);
