/* Checking the chunks of a layer's file against its ID, with the help of those in its copy. */
#pragma once

#include "layers/lazy/copy/partial.h"

enum verdict {
	VERDICT_RIGHT,
	VERDICT_WRONG,
	VERDICT_OPEN, /* what would decide it is not here, or there is no memory */
};

/* The page table of one copy, turned around, once a frame is checked. Thread-safe. */
struct reverse_table {
	pthread_mutex_t lock;
	uint32_t *data_pages; /* for each stored page, the first data page that it holds */
};

#define REVERSE_TABLE_EMPTY ((struct reverse_table){ .lock = PTHREAD_MUTEX_INITIALIZER })
#define NO_DATA_PAGE UINT32_MAX

/* False unless the copy has its tables. Drops them if they have been damaged there. */
bool reverse_table_load(struct reverse_table *reverse, const struct partial *partial);
void reverse_table_destroy(struct reverse_table *reverse);

/* The ID does not cover these. They must match the header, and their frames must leave no gap. */
enum verdict chunk_check_tables(const struct layer_header *header, const uint8_t *tables);
enum verdict chunk_check_leaves(const struct layer_header *header, const uint8_t *leaves);
enum verdict chunk_check_index_block(const struct partial *partial, const uint8_t *bytes,
				     struct section block);

/* Buffers for one thread, and for one copy. */
struct frame_checker;

/* @reverse is loaded. Without one, only checksums are compared. NULL without memory. */
struct frame_checker *frame_checker_new(const struct partial *partial,
					const struct reverse_table *reverse);
void frame_checker_free(struct frame_checker *checker);

struct frame_verdict {
	struct section frame;
	enum verdict verdict;
};

#define MAX_FRAME_VERDICTS MAX_FRAME_PAGES

/*
 * Judges some frames from number @first on, as far as they lie within the bytes of @range. Returns
 * how many. A frame is right if its checksum is, and each of its pages has its hash.
 */
size_t chunk_check_frames(struct frame_checker *checker, const uint8_t *bytes, struct section range,
			  uint64_t first, struct frame_verdict verdicts[MAX_FRAME_VERDICTS]);

/*
 * The first thing that the copy lacks for judging the chunks of @range, which is then no part of
 * it. Its size is 0 if there is none.
 */
struct section chunk_check_next_need(struct reverse_table *reverse, const struct partial *partial,
				     struct section range);
