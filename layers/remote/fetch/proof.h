/* Checking the chunks of a layer's file against its ID, with the help of those in its copy. */
#pragma once

#include "layers/read/partial.h"

enum verdict {
	VERDICT_RIGHT,
	VERDICT_WRONG,
	VERDICT_OPEN, /* what would decide it is not here, or there is no memory */
};

/* What the tables of one copy say about its frames, once one is checked. Thread-safe. */
struct frame_key {
	pthread_mutex_t lock;
	uint32_t *data_pages; /* for each stored page, the first data page that it holds */
};

#define FRAME_KEY_EMPTY ((struct frame_key){ .lock = PTHREAD_MUTEX_INITIALIZER })
#define NO_DATA_PAGE UINT32_MAX

/* False unless the copy has its tables. Drops them if they have been damaged there. */
bool frame_key_load(struct frame_key *key, const struct partial *partial);
void frame_key_destroy(struct frame_key *key);

/* The ID does not cover these. They must match the header, and their frames must leave no gap. */
enum verdict proof_of_tables(const struct layer_header *header, const uint8_t *tables);
enum verdict proof_of_leaves(const struct layer_header *header, const uint8_t *leaves);
enum verdict proof_of_index_block(const struct partial *partial, const uint8_t *bytes,
				  struct section block);

/* Buffers for one thread, and for one copy. */
struct frame_prover;

/* @key is loaded. Without one, only checksums are compared. NULL without memory. */
struct frame_prover *frame_prover_new(const struct partial *partial, const struct frame_key *key);
void frame_prover_free(struct frame_prover *prover);

struct frame_verdict {
	struct section frame;
	enum verdict verdict;
};

#define MAX_FRAME_VERDICTS MAX_FRAME_PAGES

/*
 * Judges some frames from number @first on, as far as they lie within the bytes of @range. Returns
 * how many. A frame is right if its checksum is, and each of its pages has its hash.
 */
size_t proof_of_frames(struct frame_prover *prover, const uint8_t *bytes, struct section range,
		       uint64_t first, struct frame_verdict verdicts[MAX_FRAME_VERDICTS]);

/*
 * The first thing that the copy lacks for judging the chunks of @range, which is then no part of
 * it. Its size is 0 if there is none.
 */
struct section proof_next_need(struct frame_key *key, const struct partial *partial,
			       struct section range);
