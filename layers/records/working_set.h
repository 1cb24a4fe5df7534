/*
 * The pages that a file's readers touched, as a record in AREA_WORKING_SETS that belongs to the top
 * layer of its stack. It holds their list and a compressed copy of them, so that all can be had
 * with one sequential read. Nothing in it is trusted: a wrong or damaged record costs only time.
 */
#pragma once

#include "layers/read/stack.h"

#define MAX_WORKING_SET_PAGES ((size_t)1 << 18)
/* The copy comes in batches. */
#define WORKING_SET_BATCH_PAGES ((size_t)64)

typedef ARRAY(uint64_t) page_list;

/* The position among @count ascending @pages of the first that is at least @page. */
size_t pages_search(const uint64_t *pages, size_t count, uint64_t page);

/* Immutable and thread-safe. */
struct working_set {
	uint64_t *pages; /* ascending */
	size_t count;
	uint64_t stored_bytes;

	int fd;
	uint64_t *batch_offsets; /* one more than there are batches */
};

/* The topmost of @file's layers that has a record, or NULL. So a child inherits its parent's. */
const struct layerfs_id *working_set_owner(const struct layerfs_store *store,
					   const struct manifest_entry *file);
/* The set for @file, without pages that lie past its end. -ENOENT if it has none. */
int working_set_open(const struct layerfs_store *store, const struct manifest_entry *file,
		     struct working_set **set, struct layerfs_error *err);
/* The same for the record of @owner, and a file of @length bytes. */
int working_set_open_of(const struct layerfs_store *store, const struct layerfs_id *owner,
			uint64_t length, struct working_set **set, struct layerfs_error *err);
void working_set_close(struct working_set *set);
DEFINE_CLEANUP(struct working_set *, working_set_close)

/* Whether the record in @fd is as it was written. That proves nothing about its pages. */
bool working_set_is_intact(int fd);

static inline size_t working_set_batches(const struct working_set *set)
{
	return div_round_up(set->count, WORKING_SET_BATCH_PAGES);
}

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

/*
 * Loads the hashes of @pages, which may wait for a remote. If that fails, give the prefetch up:
 * each page would meet the same damage or outage again, and take as long over it.
 */
int working_set_load_hashes(const struct stack *stack, const uint64_t *pages, size_t count,
			    const struct read_mode *mode);

/*
 * Returns a descriptor of @file's record, which holds no page that @file's layers lack. The stored
 * one may: it can have been recorded over other lower layers, which must not leave with it.
 */
int working_set_open_sendable(struct layerfs_store *store, const struct manifest_entry *file);

/* Makes @pages (ascending, at least one) the set of @stack, durably. Hold a lease on that. */
int working_set_save(struct layerfs_store *store, const struct stack *stack, const uint64_t *pages,
		     size_t count, struct layerfs_error *err);
/*
 * Gives the layer @heir the list of @file's set. Not the copy: that may hold overwritten pages,
 * which must not outlive their layer.
 */
int working_set_hand_down(struct layerfs_store *store, const struct manifest_entry *file,
			  const struct layerfs_id *heir, struct layerfs_error *err);
