/* From changed pages to a snapshot in the mount's store, for every kind of capture. */
#pragma once

#include <layerfs/memory.h>

#include "layers/read/snapshot.h"
#include "layers/write/source.h"
#include "vmm-glue/compose/page_set.h"
#include "vmm-glue/compose/snapshot_file.h"

struct draft;

struct commit {
	const struct snapshot_file *parent; /* NULL for a base */
	const struct snapshot_file *mapped; /* by the process, if that may differ; or NULL */
	const char *name;
	uint64_t length;
	const struct source_run *runs;
	size_t run_count;
	/* The pages of the runs that are not zero, or NULL to read them from a paused process. */
	const uint8_t *packed;
	pid_t pid;
	uint64_t origin; /* the address of page 0 there */

	const page_set *touched; /* by the guest, for its working set; may be NULL */

	const struct layerfs_capture_file *files;
	size_t file_count;
	const struct layerfs_import_file *added; /* further files that are on disk */
	const struct stat *added_states;	 /* theirs, at the moment of the memory */
	size_t added_count;
	int (*add_more)(const void *context, struct draft *draft,
			struct layerfs_error *err); /* or NULL */
	const void *context;
	struct layerfs_compression compression;
	const struct layerfs_tag_options *tagging; /* may be NULL */
	const struct layerfs_id *chain;		   /* see last_capture.h; may be NULL */
	bool needs_sound_parent;
	const char *tag;	/* may be NULL */
	const char *later_tag;	/* in its place, one that the caller is going to set */
	const char *cold_mount; /* for a base: the mount that is to show it; may be NULL */
	bool resize;		/* see LAYERFS_IMPORT_RESIZE */
};

/*
 * Where @store lacks what it needs of a lazily pulled parent, this has the mount fetch it. An
 * --only mount gets a grant to show the result.
 */
int commit_write(struct layerfs_store *store, const struct commit *commit,
		 struct layerfs_snapshot **snapshot, struct layerfs_error *err);
