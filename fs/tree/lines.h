/*
 * The text of MAPS/FILE and of extents. It can be long, so it is written as it is read.
 *
 * A map names layers/HEX/flat for the bottom layer and for copies, and layers/HEX/pages for a
 * delta. Holes under 2 MiB count as part of the bottom layer's flat, so that they cost no mapping
 * each.
 */
#pragma once

#include "layers/read/stack.h"

#define MAX_LINE_BYTES 160

struct line_mark {
	uint64_t offset, cursor;
};

/* Immutable and thread-safe. It borrows its stack or layer. */
struct lines {
	/* Writes the line at @cursor and moves past it. Returns its length, or 0 at the end. */
	size_t (*next)(const void *source, uint64_t *cursor, char line[MAX_LINE_BYTES]);
	const void *source;
	ARRAY(struct line_mark) marks; /* where some lines start */
	uint64_t size;
};

/* Free the zeroed @lines afterwards, also after a failure. */
int lines_of_map(const struct stack *stack, struct lines *lines, struct layerfs_error *err);
int lines_of_extents(const struct layer *layer, struct lines *lines, struct layerfs_error *err);
void lines_free(struct lines *lines);

/* These bytes must lie within the text. */
void lines_read(const struct lines *lines, char *buf, size_t len, uint64_t offset);
