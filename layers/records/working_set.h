/*
 * The pages that a file's readers touch, in the order of first touch. Its record holds their list
 * and may hold a compressed copy of them, so that all can be had with one sequential read. Nothing
 * in it is trusted: a wrong or damaged record costs only time.
 *
 * A record is "lfswset1"; the count of its pages (4 bytes); flags (4: 1 learnt, 2 in doubt); the
 * XXH3-64 of all other bytes (8); each page's number, in order of first touch (4); for each 64
 * pages the size of their copy, or 0 (4); those copies, each one zstd frame, up to 60 MiB in all;
 * and the numbers of pages that lately left the set (4).
 *
 * A recorded set is working-sets/HEX, for the stacks that hold the layer HEX. A learnt one is
 * learnt/HEX, where HEX starts as the bottom layer's ID, and for each layer above becomes the
 * SHA-256 of itself and that one's ID. On a remote, both kinds are working-sets/HEX.
 */
#pragma once

#include "layers/read/stack.h"

/* The copy comes in batches. */
#define WORKING_SET_BATCH_PAGES ((size_t)64)
#define WORKING_SET_MAGIC "lfswset1"
#define WORKING_SET_COUNT_AT 8
#define WORKING_SET_FLAGS_AT 12
#define WORKING_SET_CHECKSUM_AT 16
#define WORKING_SET_HEADER_BYTES ((size_t)24)
#define WORKING_SET_NUMBER_BYTES ((size_t)4)

enum working_set_flags {
	SET_LEARNT = 1 << 0,  /* and not recorded by a user */
	SET_DOUBTED = 1 << 1, /* it is a guess, or the last restore used little of it */
};

typedef ARRAY(uint64_t) page_list;

/*
 * A recorded set belongs to the top layer of its file. A learnt one belongs to all the layers up to
 * that one, so that gc deletes its copy of their pages with any of them.
 */
struct set_name {
	enum store_area area;
	struct layerfs_id id;
	size_t layers; /* of the file, up to the one that it belongs to */
};

struct set_name working_set_name(const struct manifest_entry *file, uint32_t flags);
/* From the ID of a learnt set to that of the file that has @layer on top too. */
struct layerfs_id working_set_id_over(const struct layerfs_id *below,
				      const struct layerfs_id *layer);
/* The topmost record for @file, so that a child inherits its parent's. */
bool working_set_find(const struct layerfs_store *store, const struct manifest_entry *file,
		      struct set_name *name);

/* Immutable and thread-safe. */
struct working_set {
	struct set_name name;
	page_list pages;   /* any numbers, also past the end of the file */
	page_list dropped; /* lately, from a learnt one */
	uint32_t flags;
	uint64_t stored_bytes;

	int fd;
	uint64_t *batch_offsets; /* one more than there are batches */
};

/* -ENOENT if @file has none. */
int working_set_open(const struct layerfs_store *store, const struct manifest_entry *file,
		     struct working_set **set, struct layerfs_error *err);
void working_set_close(struct working_set *set);
DEFINE_CLEANUP(struct working_set *, working_set_close)

/* Adds those of @all that a file of @length bytes has. Returns 0 or -ENOMEM. */
int pages_within(const page_list *all, uint64_t length, page_list *pages);

static inline size_t working_set_batches(const struct working_set *set)
{
	return div_round_up(set->pages.count, WORKING_SET_BATCH_PAGES);
}

static inline bool working_set_has_copy(const struct working_set *set)
{
	return set->batch_offsets[working_set_batches(set)] > set->batch_offsets[0];
}

/* Of the header, the list and the sizes of the batches. */
size_t working_set_front_bytes(size_t count);
/* Of all the record in @fd but the checksum's own bytes. */
int working_set_checksum(int fd, uint8_t checksum[8]);
/* Whether the record in @fd is as it was written. That proves nothing about its pages. */
bool working_set_is_intact(int fd);

/* For one thread at a time. */
struct batch_buffer {
	uint8_t pages[WORKING_SET_BATCH_PAGES][PAGE_BYTES];
	struct ZSTD_DCtx_s *zstd;
	uint8_t stored[];
};

struct batch_buffer *batch_buffer_new(void);
void batch_buffer_free(struct batch_buffer *buffer);
/* Returns how many pages the copy of a batch has. They are not checked. */
size_t working_set_unpack(const struct working_set *set, size_t batch, struct batch_buffer *buffer);
