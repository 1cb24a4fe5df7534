#include "layers/write/zstd_patch.h"

#include <sys/mman.h>
#include <zstd.h>
#include <zstd_errors.h>

#include "layers/write/sniff.h"
#include "support/macros.h"

#define LARGEST_WINDOW_BYTES ((size_t)1 << LARGEST_WINDOW_LOG)

/* The bytes that come out are wrong, so the checksum may be too. */
static bool decodes(ZSTD_DCtx *zstd, ZSTD_inBuffer in)
{
	uint8_t discarded[16 * KIB];
	ZSTD_outBuffer out = { .dst = discarded, .size = sizeof(discarded) };
	size_t left;

	do {
		out.pos = 0;
		left = ZSTD_decompressStream(zstd, &out, &in);
	} while (!ZSTD_isError(left) && (in.pos < in.size || out.pos == out.size));
	return !ZSTD_isError(left) || ZSTD_getErrorCode(left) == ZSTD_error_checksum_wrong;
}

/* Zeros stand in for the other file. */
bool zstd_is_patch(const void *bytes, size_t len)
{
	void *zeros =
		mmap(NULL, LARGEST_WINDOW_BYTES, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	ZSTD_DCtx *zstd = zeros == MAP_FAILED ? NULL : ZSTD_createDCtx();
	bool is_patch = false;

	if (zstd) {
		ZSTD_DCtx_setParameter(zstd, ZSTD_d_windowLogMax, LARGEST_WINDOW_LOG);
		ZSTD_DCtx_refPrefix(zstd, zeros, LARGEST_WINDOW_BYTES);
		is_patch = decodes(zstd, (ZSTD_inBuffer){ .src = bytes, .size = len });
	}
	ZSTD_freeDCtx(zstd);
	if (zeros != MAP_FAILED)
		munmap(zeros, LARGEST_WINDOW_BYTES);
	return is_patch;
}
