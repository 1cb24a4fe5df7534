#include "layers/read/check.h"

#include <stdbool.h>
#include <string.h>

#include "support/macros.h"

uint64_t pages_check(const uint8_t *const *pages, uint8_t (*expected)[SHA256_BYTES], size_t count)
{
	const uint8_t *distinct[MAX_CHECKED_PAGES] = { 0 };
	uint8_t actual[MAX_CHECKED_PAGES][SHA256_BYTES];
	size_t hash_of[MAX_CHECKED_PAGES], hashed = 0;
	uint64_t wrong = 0;

	for (size_t i = 0; i < count; i++) {
		/* Guests have runs of equal pages, and comparing is much cheaper than hashing. */
		const bool repeats = i > 0 &&
				     memcmp(expected[i], expected[i - 1], SHA256_BYTES) == 0 &&
				     memcmp(pages[i], pages[i - 1], PAGE_BYTES) == 0;

		if (!repeats)
			distinct[hashed++] = pages[i];
		hash_of[i] = hashed - 1;
	}
	sha256_batch(distinct, hashed, PAGE_BYTES, actual);
	for (size_t i = 0; i < count; i++)
		if (memcmp(actual[hash_of[i]], expected[i], SHA256_BYTES) != 0)
			wrong |= (uint64_t)1 << i;
	return wrong;
}
