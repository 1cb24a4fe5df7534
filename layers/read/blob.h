/* The untrusted bytes of one encoding of a layer, wherever they are kept. */
#pragma once

#include "layers/store/store.h"

struct blob;

/* How one request wants its bytes, all the way down to where they are stored. */
struct read_mode {
	bool no_wait;		      /* -EAGAIN rather than wait for a network */
	bool one_try;		      /* -EAGAIN rather than wait out an outage */
	const atomic_bool *cancelled; /* may be NULL; ends any wait with -ECANCELED */
	bool is_random;		      /* one of many scattered reads, whose neighbours may follow */
	uint64_t ahead;		      /* so many of the next pages will be read too */
};

#define BLOB_WAIT (&(const struct read_mode){ .no_wait = false })
#define BLOB_NO_WAIT (&(const struct read_mode){ .no_wait = true })

/* All are thread-safe. */
struct blob_ops {
	/* All @len bytes, or a failure: -EBADMSG if the blob is shorter or has changed. */
	int (*read)(struct blob *blob, void *buf, size_t len, uint64_t offset,
		    const struct read_mode *mode, struct layerfs_error *err);
	/* May be NULL. These bytes took part in a failed check, so they must not be kept. */
	void (*reject)(struct blob *blob, uint64_t offset, uint64_t len);
	void (*close)(struct blob *blob);
};

struct blob {
	const struct blob_ops *ops;
	uint64_t size;
	bool is_lazy; /* a read may fetch */
};

/* What a reader wants of a layer, to be tried on any copy of it. */
struct blob_check {
	/* Takes @blob. It stays open after a success, until the opener has returned. */
	int (*run)(struct blob_check *check, struct blob *blob, struct layerfs_error *err);
};

/* Whether another copy of the layer could do better. */
static inline bool is_damage(int code)
{
	return code == -EBADMSG || code == -EIO;
}

struct blob_opener {
	/* Runs @check on one copy after another, while it finds damage and another is to be had. */
	int (*try_copies)(struct blob_opener *opener, struct layerfs_store *store,
			  const struct layerfs_id *id, const struct read_mode *mode,
			  struct blob_check *check, struct layerfs_error *err);
};

typedef int blob_open_function(struct layerfs_store *store, const struct layerfs_id *id,
			       struct blob **blob, struct layerfs_error *err);

/* The store's whole file. */
blob_open_function blob_open_stored;
/* try_copies() for what @open gives. It tries again, since a repair may have replaced the file. */
int blob_try(blob_open_function *open, struct layerfs_store *store, const struct layerfs_id *id,
	     struct blob_check *check, struct layerfs_error *err);
/* Any file, up to @limit. The blob reads through its own copy of @fd. */
int blob_open_fd(int fd, uint64_t limit, struct blob **blob, struct layerfs_error *err);

/* Whether blobs of a kind that has @held descriptors may keep another, of its 1/@share of all. */
bool blob_may_keep_fd(size_t held, unsigned share);

static inline void blob_close(struct blob *blob)
{
	if (blob)
		blob->ops->close(blob);
}
DEFINE_CLEANUP(struct blob *, blob_close)
