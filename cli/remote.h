/* What ls, show, verify, rm and gc do when they are given a remote. */
#pragma once

#include <layerfs/verify.h>

#include "cli/transfer.h"

#define REMOTE_OPERAND_DESCRIPTION                                                                 \
	"REMOTE is oci://HOST/REPOSITORY, s3://BUCKET/PREFIX, http(s)://HOST/PATH, ./DIR or /DIR."

#define REMOTE_OPTIONS SECRET_OPTION, PLAIN_HTTP_OPTION, TIMEOUT_OPTION

/* No tag or ID looks like a remote. @operand may be NULL. */
bool is_remote(const char *operand);

/*
 * The one operand, as a store. With @snapshot, which is a name for it there, it must name one.
 * @flags are of enum layerfs_remote_flags.
 */
int open_remote(const struct invocation *call, uint64_t flags, struct layerfs_store **store,
		char snapshot[LAYERFS_ID_TEXT_SIZE], struct layerfs_error *err);

int remove_from_remote(const struct invocation *call, struct layerfs_error *err);
/* Reads --grace. */
int collect_remote(const struct invocation *call, bool dry_run, struct layerfs_gc_report *report,
		   struct layerfs_error *err);
