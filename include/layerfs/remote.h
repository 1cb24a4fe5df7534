/*
 * Snapshots to and from registries, buckets, web servers and directories. Link with
 * `pkg-config --libs layerfs-admin`.
 *
 * A remote is written as on the command line: a place, then :TAG, @ID, both or neither. Every
 * @timeout_ms is of getting nowhere: 0 for 30 s, or LAYERFS_NO_TIMEOUT.
 */
#ifndef LAYERFS_REMOTE_H
#define LAYERFS_REMOTE_H

#include <layerfs/inspect.h>

#define LAYERFS_MAX_MIRRORS 7

/* -EINVAL, with the rule that @remote breaks, or @tag would if @remote names no snapshot. */
LAYERFS_API int layerfs_remote_check(const char *remote, const char *tag,
				     struct layerfs_error *error);

/* Writes a new secret to a file of mode 0600. -EEXIST if @path exists. */
LAYERFS_API int layerfs_keygen(const char *path, struct layerfs_error *error);

enum layerfs_transfer_flags {
	LAYERFS_TRANSFER_PLAIN_HTTP = 1 << 0, /* reach registries without TLS */
	LAYERFS_PUSH_FORCE = 1 << 1,	      /* also send what the remote seems to have */
	LAYERFS_PULL_LAZY = 1 << 2,	      /* leave the pages to be fetched when they are read */
	LAYERFS_PUSH_DECLASSIFY = 1 << 3,     /* send in the clear even what is confidential */
};

struct layerfs_push_options {
	uint64_t timeout_ms;
	uint64_t flags;		 /* enum layerfs_transfer_flags */
	const char *secret;	 /* a file from layerfs_keygen(), or a pipe: encrypt with it */
	const char *public_base; /* with @secret: a snapshot whose layers stay in the clear */
	uint64_t reserved[6];
};

/* Its lists end with NULL, and may be NULL. An empty @trust accepts nothing. */
struct layerfs_pull_options {
	const char *const *trust;   /* PEM files: demand a signature by one of their keys */
	const char *const *mirrors; /* remotes to ask for layers first, in this order */
	const struct layerfs_tag_options *tagging; /* its labels add to those from the remote */
	uint64_t timeout_ms;
	uint64_t flags;	    /* enum layerfs_transfer_flags */
	const char *secret; /* the file of the secret that the snapshot was pushed with */
	uint64_t reserved[7];
};

struct layerfs_transfer_report {
	struct layerfs_id id;
	uint64_t layers;
	uint64_t layers_moved; /* or, by a lazy pull, left to be fetched */
	uint64_t bytes;
	uint64_t reserved[8];
};

/**
 * layerfs_push() - Check and send what @remote lacks of a snapshot, and name it there last
 * @snapshot: its name. If that is a tag, it is also the tag of a @remote that names none.
 * @options, @report: may be NULL
 *
 * A snapshot that is pushed or pulled with a secret is confidential from then on, as is all that
 * descends from it.
 *
 * Return: 0, -EBADMSG for a damaged layer or another pinned ID, -ENOKEY for a bad secret or if
 * something confidential would go in the clear, or another negative errno.
 */
LAYERFS_API int layerfs_push(struct layerfs_store *store, const char *snapshot, const char *remote,
			     const struct layerfs_push_options *options,
			     struct layerfs_transfer_report *report, struct layerfs_error *error);

/**
 * layerfs_pull() - Fetch and check what the store lacks of a snapshot, and move @tag to it last
 * @tag: also that of a @remote that names no snapshot
 * @options, @report: may be NULL
 *
 * Calling it again goes on after an interruption, completes a lazy pull, and repairs damage.
 *
 * Return: 0, -ENOENT if the remote has no such tag or ID, -EBADMSG if the bytes or the signature
 * fail or the tag names another than the pinned ID, -ENOKEY for a wrong or missing secret, or
 * another negative errno.
 */
LAYERFS_API int layerfs_pull(struct layerfs_store *store, const char *remote, const char *tag,
			     const struct layerfs_pull_options *options,
			     struct layerfs_transfer_report *report, struct layerfs_error *error);

enum layerfs_remote_flags {
	/* And LAYERFS_TRANSFER_PLAIN_HTTP. */
	LAYERFS_REMOTE_ALONE = 1 << 8,	   /* open: leave out all but the named snapshot */
	LAYERFS_REMOTE_DRY_RUN = 1 << 9,   /* remove, gc: report, but change nothing */
	LAYERFS_REMOTE_NO_GRACE = 1 << 10, /* gc: spare nothing for its age */
};

struct layerfs_remote_options {
	struct layerfs_progress *progress;
	void (*warn)(void *context, const char *message); /* runs on any thread */
	/* remove: gets each tag, with its @id if that is sound; then each retired @id without one.
	 */
	void (*removed)(void *context, const char *tag, const struct layerfs_id *id);
	void *context;
	const char *secret; /* its file. Without, what is encrypted goes by its alias. */
	const struct layerfs_selector *selector; /* remove */
	uint64_t grace_us;			 /* gc: spare what is younger; 0 for a day */
	uint64_t timeout_ms;
	uint64_t flags; /* enum layerfs_remote_flags */
	uint64_t reserved[8];
};

/**
 * layerfs_remote_open() - Open a remote as it is now, for layerfs_list() and layerfs_verify()
 * @options: may be NULL
 * @store: only for looking. It has files under $TMPDIR until layerfs_store_close().
 * @snapshot: gets the ID that @remote names; NULL if, and only if, it names none
 *
 * Only that snapshot can be read, described and verified. Its bytes come from the remote.
 *
 * Return: 0, -ENOENT, -ENOKEY, -EOPNOTSUPP for a whole web server, or another negative errno.
 */
LAYERFS_API int layerfs_remote_open(const char *remote,
				    const struct layerfs_remote_options *options,
				    struct layerfs_store **store, struct layerfs_id *snapshot,
				    struct layerfs_error *error);

/**
 * layerfs_remote_remove() - Remove tags from a remote, or none if one of them is not there
 * @remotes: one place, each time with :TAG or @ID, ending with NULL. With a selector, the place.
 * @options: may be NULL
 *
 * A snapshot that loses its last tag, or is named by its ID, is retired: gc may then delete it.
 *
 * Return: 0, -ENOENT, -EBUSY for the ID of a snapshot that keeps a tag, -ESTALE if :TAG@ID does
 * not hold, -EROFS, -EOPNOTSUPP if a registry does not delete, or another negative errno.
 */
LAYERFS_API int layerfs_remote_remove(const char *const *remotes,
				      const struct layerfs_remote_options *options,
				      struct layerfs_error *error);

/**
 * layerfs_remote_gc() - Delete retired snapshots, and what no other needs. Safe beside pushes.
 * @options, @report: may be NULL
 *
 * A registry frees layers itself.
 *
 * Return: 0, -EBADMSG if a tag or a manifest cannot be read, or another negative errno.
 */
LAYERFS_API int layerfs_remote_gc(const char *remote, const struct layerfs_remote_options *options,
				  struct layerfs_gc_report *report, struct layerfs_error *error);

/**
 * layerfs_store_fetch_on_demand() - Let calls on @store fetch what a lazy pull has left out
 *
 * They would fail with -EREMOTE. Call it once, before the store is used. It lasts until close.
 */
LAYERFS_API int layerfs_store_fetch_on_demand(struct layerfs_store *store, uint64_t timeout_ms,
					      struct layerfs_error *error);

enum layerfs_check_flags {
	LAYERFS_CHECK_QUICK = 1 << 0, /* ask once, and for no further layer after half the time */
};

struct layerfs_check_options {
	const char *const *snapshots; /* names, ending with NULL; none for the whole store */
	layerfs_damage_fn *on_damage; /* gets each layer that is gone or unreachable */
	void *context;
	uint64_t timeout_ms;
	uint64_t flags; /* enum layerfs_check_flags */
	uint64_t reserved[8];
};

struct layerfs_check_report {
	uint64_t gone, unreachable, unasked; /* layers */
	uint64_t reserved[8];
};

/**
 * layerfs_check_remotes() - Ask whether what is missing of lazily pulled layers can still be had
 * @listing: of @store
 * @options: may be NULL
 *
 * Return: 0 once @report has the answers, or a negative errno.
 */
LAYERFS_API int layerfs_check_remotes(struct layerfs_store *store,
				      const struct layerfs_listing *listing,
				      const struct layerfs_check_options *options,
				      struct layerfs_check_report *report,
				      struct layerfs_error *error);

struct layerfs_evict_report {
	uint64_t layers, bytes; /* that were evicted */
	uint64_t bytes_left;	/* of lazily pulled layers */
	uint64_t reserved[8];
};

/**
 * layerfs_evict() - Drop fetched pages of lazily pulled layers, down to @keep_bytes
 * @options: may be NULL
 *
 * The least recently used go first. A layer stays if its remotes do not answer for it now.
 */
LAYERFS_API int layerfs_evict(struct layerfs_store *store, uint64_t keep_bytes,
			      const struct layerfs_gc_options *options,
			      struct layerfs_evict_report *report, struct layerfs_error *error);

#endif
