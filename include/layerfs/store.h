/* A store of snapshots: import into it, read checked bytes out of it, name and collect them. */
#ifndef LAYERFS_STORE_H
#define LAYERFS_STORE_H

#include <layerfs/common.h>

/* The file of a snapshot that holds a guest's RAM. */
#define LAYERFS_MEMORY_FILE "memory"

/* Thread-safe, and any number of processes may share one directory. */
struct layerfs_store;
/* An open snapshot. gc leaves it alone until it is closed. Close it before its store. */
struct layerfs_snapshot;

enum layerfs_codec {
	LAYERFS_CODEC_ZSTD,
	LAYERFS_CODEC_NONE,
};

struct layerfs_compression {
	int32_t codec; /* enum layerfs_codec */
	int32_t level; /* of zstd; 0 for the default */
};

/* Reads "zstd", "zstd:LEVEL" or "none". Like the two below: -EINVAL, with the rule that it breaks.
 */
LAYERFS_API int layerfs_compression_parse(const char *text, struct layerfs_compression *compression,
					  struct layerfs_error *error);
LAYERFS_API int layerfs_tag_check(const char *tag, struct layerfs_error *error);
LAYERFS_API int layerfs_file_name_check(const char *name, struct layerfs_error *error);

/**
 * layerfs_store_open() - Open a store, creating it on first use
 * @path: NULL for $LAYERFS_STORE, else /var/lib/layerfs for root and $XDG_DATA_HOME/layerfs for
 *        others
 *
 * Return: 0, -EPROTONOSUPPORT for a store of a newer format, or another negative errno.
 */
LAYERFS_API int layerfs_store_open(const char *path, struct layerfs_store **store,
				   struct layerfs_error *error);
LAYERFS_API void layerfs_store_close(struct layerfs_store *store);

enum layerfs_store_flags {
	/* A store that is not there opens as new and empty, and nothing can be added to it. */
	LAYERFS_STORE_NO_CREATE = 1 << 0,
};

struct layerfs_store_options {
	struct layerfs_progress *progress; /* of all calls on this handle: open one for each job */
	void (*warn)(void *context, const char *message); /* runs on any thread */
	void *context;
	uint64_t flags; /* enum layerfs_store_flags */
	uint64_t reserved[8];
};

/* layerfs_store_open(), with @options, which may be NULL. */
LAYERFS_API int layerfs_store_open_with(const char *path,
					const struct layerfs_store_options *options,
					struct layerfs_store **store, struct layerfs_error *error);
/* Absolute, and valid until close. */
LAYERFS_API const char *layerfs_store_path(const struct layerfs_store *store);
/* Whether there was no store before this was opened. */
LAYERFS_API bool layerfs_store_is_new(const struct layerfs_store *store);

enum layerfs_tag_flags {
	LAYERFS_TAG_IF_NONE = 1 << 0, /* only if the tag does not exist */
};

/*
 * How a call moves its tag. If the tag is not as expected, the call fails with -ESTALE and stores
 * nothing; that is atomic against all other writers.
 */
struct layerfs_tag_options {
	/*
	 * Each "KEY=VALUE", ending with NULL. They belong to this tag on this snapshot, and add to
	 * those that it has there. A tag that moves leaves them behind.
	 */
	const char *const *labels;
	const struct layerfs_id *if_tag; /* only if the tag names this now */
	uint64_t flags;			 /* enum layerfs_tag_flags */
	uint64_t reserved[8];
};

/* Picks the tags that meet all of its conditions. */
struct layerfs_selector {
	const char *const *labels; /* each "KEY=VALUE", ending with NULL */
	uint64_t older_than_us;	   /* since it came to its snapshot; an unknown age is not older */
	uint64_t flags;		   /* none yet */
	uint64_t reserved[8];
};

/* -EINVAL, with the rule that it breaks. */
LAYERFS_API int layerfs_label_check(const char *label, struct layerfs_error *error);
LAYERFS_API int layerfs_tag_options_check(const struct layerfs_tag_options *options,
					  struct layerfs_error *error);

/* A further file of a snapshot. */
struct layerfs_import_file {
	const char *name;
	const char *path;
};

enum layerfs_import_flags {
	/* The source is a sparse diff: holes inherit from the parent, written bytes replace. */
	LAYERFS_IMPORT_DIFF = 1 << 0,
	/* A changed page that exists anywhere in the parent's bottom layer refers to it. */
	LAYERFS_IMPORT_DEDUP = 1 << 1,
	/* Take the bytes as they are, even if they look compressed or like another format. */
	LAYERFS_IMPORT_RAW = 1 << 2,
	/* Also record the Terrapin tree of each file's bytes, for the mount's images/. */
	LAYERFS_IMPORT_IMAGE = 1 << 3,
	/* Allow a pipe that is empty or shorter than the parent's, and a diff of any length. */
	LAYERFS_IMPORT_RESIZE = 1 << 4,
};

struct layerfs_import_options {
	const char *parent; /* store only what differs from this snapshot */
	const char *name;   /* of the source in the snapshot; NULL for "memory" */
	const struct layerfs_import_file *files;
	size_t file_count;
	struct layerfs_compression compression;
	uint64_t flags; /* enum layerfs_import_flags */
	const struct layerfs_tag_options *tagging;
	uint64_t reserved[7];
};

/**
 * layerfs_import() - Store a file, a directory tree or "-" (standard input) as a snapshot
 * @tag: moved to the new snapshot; may be NULL
 * @options: may be NULL
 * @id: may be NULL
 *
 * On success the snapshot is durable. On failure no snapshot has changed, and no tag unless
 * the very last step, syncing it, failed; the message then says so.
 */
LAYERFS_API int layerfs_import(struct layerfs_store *store, const char *source, const char *tag,
			       const struct layerfs_import_options *options, struct layerfs_id *id,
			       struct layerfs_error *error);

/**
 * layerfs_snapshot_open() - Open a snapshot by tag, by ID or by a unique prefix of an ID
 *
 * Return: 0, -ENOENT if nothing has that name, -ENOTUNIQ for an ambiguous prefix, -EBADMSG if the
 * manifest fails its check, or another negative errno.
 */
LAYERFS_API int layerfs_snapshot_open(struct layerfs_store *store, const char *name,
				      struct layerfs_snapshot **snapshot,
				      struct layerfs_error *error);
LAYERFS_API void layerfs_snapshot_close(struct layerfs_snapshot *snapshot);
LAYERFS_API const struct layerfs_id *layerfs_snapshot_id(const struct layerfs_snapshot *snapshot);

/* The name of file number @index, in order of name, or NULL past the last. Valid until close. */
LAYERFS_API const char *layerfs_snapshot_file_name(const struct layerfs_snapshot *snapshot,
						   size_t index);
LAYERFS_API int layerfs_snapshot_file_size(const struct layerfs_snapshot *snapshot,
					   const char *file, uint64_t *size,
					   struct layerfs_error *error);

/**
 * layerfs_snapshot_read() - Copy checked bytes out of one file of a snapshot
 * @buf: holds nothing usable after a failure
 *
 * Thread-safe.
 *
 * Return: 0 once all @len bytes are copied, -ERANGE if they pass the end, -EBADMSG if a page fails
 * its check, -EREMOTE for a lazily pulled page that is not here yet, or another negative errno.
 */
LAYERFS_API int layerfs_snapshot_read(struct layerfs_snapshot *snapshot, const char *file,
				      void *buf, size_t len, uint64_t offset,
				      struct layerfs_error *error);

/**
 * layerfs_export() - Write checked bytes to plain files, which are sparse, private and synced
 * @file: NULL for all, and then @destination is a directory that is new or empty
 *
 * A file at @destination is replaced only once the new one is whole. As with cp, a directory there
 * gets a file of the same name. A failure leaves no file behind.
 */
LAYERFS_API int layerfs_export(struct layerfs_snapshot *snapshot, const char *file,
			       const char *destination, struct layerfs_error *error);
/* The same for one file, at the position of @fd. */
LAYERFS_API int layerfs_export_fd(struct layerfs_snapshot *snapshot, const char *file, int fd,
				  struct layerfs_error *error);

struct layerfs_flatten_options {
	const char *onto; /* make one delta over this snapshot */
	struct layerfs_compression compression;
	const struct layerfs_tag_options
		*tagging; /* a tag that names the original keeps its labels */
	uint64_t flags;	  /* none yet */
	uint64_t reserved[8];
};

/**
 * layerfs_flatten() - Store the bytes of @snapshot again, with one layer for each file
 * @tag, @options, @id: as for layerfs_import()
 */
LAYERFS_API int layerfs_flatten(struct layerfs_snapshot *snapshot, const char *tag,
				const struct layerfs_flatten_options *options,
				struct layerfs_id *id, struct layerfs_error *error);

struct layerfs_compress_report {
	uint64_t layers, bytes_before, bytes_after;
	uint64_t reserved[8];
};

/* Stores each layer of @snapshot anew. No ID changes, and no reader is disturbed. */
LAYERFS_API int layerfs_compress(struct layerfs_snapshot *snapshot,
				 struct layerfs_compression compression,
				 struct layerfs_compress_report *report,
				 struct layerfs_error *error);

/* Adds a signature by the Ed25519 private key in the PEM file @key_path, which may be a pipe. */
LAYERFS_API int layerfs_sign(struct layerfs_snapshot *snapshot, const char *key_path,
			     struct layerfs_error *error);

/* What @tag names now. -ENOENT if there is no such tag, -EBADMSG if it is damaged. */
LAYERFS_API int layerfs_tag_get(struct layerfs_store *store, const char *tag, struct layerfs_id *id,
				struct layerfs_error *error);
/* Point @tag at @snapshot, atomically and durably. */
LAYERFS_API int layerfs_tag_set(struct layerfs_snapshot *snapshot, const char *tag,
				struct layerfs_error *error);
/* The same, with @options, which may be NULL. */
LAYERFS_API int layerfs_tag_set_with(struct layerfs_snapshot *snapshot, const char *tag,
				     const struct layerfs_tag_options *options,
				     struct layerfs_error *error);
/* Forget a name. The snapshot stays until gc. -ENOENT if there is no such tag. */
LAYERFS_API int layerfs_tag_remove(struct layerfs_store *store, const char *tag,
				   struct layerfs_error *error);
/* Forgets each that @selector picks at that moment. -EINVAL if it is empty. @removed may be NULL.
 */
LAYERFS_API int layerfs_tag_remove_selected(struct layerfs_store *store,
					    const struct layerfs_selector *selector,
					    void (*removed)(void *context, const char *tag),
					    void *context, struct layerfs_error *error);

enum layerfs_gc_flags {
	LAYERFS_GC_DRY_RUN = 1 << 0, /* count, but delete nothing */
};

struct layerfs_gc_options {
	uint64_t flags; /* enum layerfs_gc_flags */
	uint64_t reserved[8];
};

struct layerfs_gc_report {
	uint64_t snapshots;
	uint64_t layers;
	uint64_t leftovers; /* of interrupted writers, and records of what was deleted */
	uint64_t bytes;
	uint64_t reserved[8];
};

/**
 * layerfs_gc() - Delete what no tag and no open snapshot reaches
 * @options: may be NULL
 * @report: what was deleted; may be NULL
 *
 * Safe beside any other use of the store. Deletes nothing if it cannot read a tag, or the manifest
 * of a snapshot that it must keep.
 */
LAYERFS_API int layerfs_gc(struct layerfs_store *store, const struct layerfs_gc_options *options,
			   struct layerfs_gc_report *report, struct layerfs_error *error);

#endif
