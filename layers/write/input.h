/*
 * Files, block devices and pipes as sources of pages.
 *
 * A file that changes while it is read is refused. Stores through a shared mapping need not change
 * its times, so one that anyone has open for writing is read a second time and compared.
 */
#pragma once

#include "layers/read/stack.h"
#include "layers/write/source.h"

struct input {
	int fd;				 /* the caller's, and open as long as the source */
	const char *name;		 /* for messages */
	bool decompress;		 /* if it is zstd */
	bool is_memory;			 /* refuse what is plainly something else */
	const struct stack *diff_parent; /* if it is a sparse diff */
	bool trusts_holes;		 /* of a diff, on any file system */
	uint64_t parent_length;		 /* 0 without a parent */
	bool may_resize; /* else a pipe is not shorter than that, and a diff just as long */
	const struct layerfs_store *store; /* for cancellation */
};

/* What messages call @path. */
const char *input_name(const char *path);
int input_stat(const char *path, struct stat *st, struct layerfs_error *err);
/* Refuses two of @files and @source (may be NULL) that are one stream: the second would be empty.
 */
int input_check_distinct(const char *source, const struct layerfs_import_file *files, size_t count,
			 struct layerfs_error *err);
/* Returns a descriptor of @path, or of standard input for "-". */
int input_open_path(const char *path, struct layerfs_error *err);
int input_open(const struct input *input, struct page_source **source, struct layerfs_error *err);

/* What input_open() picks from. @st is the file's state before its first byte was read. */
int file_source_new(const struct input *input, const struct stat *st, uint64_t length,
		    struct page_source **source, struct layerfs_error *err);
int stream_source_new(const struct input *input, const struct stat *st, struct page_source **source,
		      struct layerfs_error *err);

/* Whether a file or a directory was written to between two looks at it. */
bool input_state_differs(const struct stat *before, const struct stat *now);
/* -EBUSY, which says that the input changed while it was read. */
int input_changed(const struct input *input, struct layerfs_error *err);
/* That, if a regular file is no longer as in @before. */
int input_check_unchanged(const struct input *input, const struct stat *before,
			  struct layerfs_error *err);
