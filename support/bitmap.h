/* A bit for each of some numbers. A large one takes memory only where it is used. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

/* All clear, or NULL. Release it with free(). */
static inline uint64_t *bitmap_new(uint64_t bits)
{
	return calloc(bits / 64 + 1, sizeof(uint64_t));
}

static inline bool bitmap_has(const uint64_t *bitmap, uint64_t bit)
{
	return bitmap[bit / 64] >> (bit % 64) & 1;
}

/* Returns what it was before. */
static inline bool bitmap_set(uint64_t *bitmap, uint64_t bit)
{
	const bool was_set = bitmap_has(bitmap, bit);

	bitmap[bit / 64] |= (uint64_t)1 << (bit % 64);
	return was_set;
}

static inline void bitmap_clear(uint64_t *bitmap, uint64_t bit)
{
	bitmap[bit / 64] &= ~((uint64_t)1 << (bit % 64));
}
