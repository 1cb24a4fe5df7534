/*
 * What every layerfs header shares.
 *
 * Calls return 0 or a negative errno, and fill an optional struct layerfs_error on failure.
 * -EBADMSG always means that stored bytes failed their check.
 *
 * A structure of options is valid when zeroed. Later releases give its reserved fields and unused
 * flags a meaning; until then, setting one is -EINVAL. No structure ever changes its size.
 */
#ifndef LAYERFS_COMMON_H
#define LAYERFS_COMMON_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define LAYERFS_API extern "C" __attribute__((visibility("default")))
#else
#define LAYERFS_API __attribute__((visibility("default")))
#endif

#define LAYERFS_PAGE_SIZE 4096
#define LAYERFS_NO_TIMEOUT UINT64_MAX

struct layerfs_error {
	int code;	    /* the negative errno that the call returned */
	char message[1020]; /* one printable line: what failed, on what, and why */
};

/* The Terrapin ID of a snapshot's manifest, of a layer's index or of a plain file. */
struct layerfs_id {
	uint8_t bytes[32];
};

struct layerfs_version {
	const char *release; /* like "1.2.3" */
	const char *hasher;  /* the code that computes SHA-256 on this CPU */
	uint64_t store_format;
	uint64_t reserved[4];
};

LAYERFS_API void layerfs_version(struct layerfs_version *version);

/* Follows the calls that it is given to, and can stop them. Free it after them; NULL is fine. */
struct layerfs_progress;

/* Runs often, on any thread. Both are bytes since the start; a pipe adds nothing to @total. */
typedef void layerfs_progress_fn(void *context, uint64_t done, uint64_t total);

/* @report may be NULL. */
LAYERFS_API int layerfs_progress_new(layerfs_progress_fn *report, void *context,
				     struct layerfs_progress **progress,
				     struct layerfs_error *error);
/* Those calls soon fail with -ECANCELED, and so do later ones. Safe in a signal handler. */
LAYERFS_API void layerfs_progress_cancel(struct layerfs_progress *progress);
LAYERFS_API void layerfs_progress_free(struct layerfs_progress *progress);

#endif
