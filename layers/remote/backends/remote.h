/* Another store, whatever serves it. Nothing that it says is trusted. */
#pragma once

#include "layers/remote/backends/artifact.h"
#include "layers/remote/backends/name.h"
#include "layers/remote/backends/sidecar.h"
#include "layers/remote/http/http.h"
#include "layers/remote/http/ranges.h"
#include "layers/store/manifest.h"

struct remote;

struct upload {
	struct remote_object *object; /* put() sets its size and, for a registry, its digest */
	struct http_body body;
	const struct sidecar_key *sidecar; /* of a layer; else NULL */
	bool force;			   /* even if the remote says that it has these bytes */
};

/* From put(): nothing had to be sent. */
#define ALREADY_THERE 1
/* From commit(): the tag is immutable, and names the same snapshot by another artifact. */
#define TAG_UNCHANGED 1

/* Is shown one snapshot on a remote after another, for as long as it returns -ENOENT. */
struct snapshot_visitor {
	int (*visit)(void *context, const struct inventory *inventory, struct layerfs_error *err);
	void *context;
	bool likely_only;
};

/*
 * One for each back end. All are thread-safe. Those that read make one try, so that the caller can
 * turn to a mirror after REMOTE_AWAY. Those that write try until the timeout.
 */
struct remote_ops {
	size_t size; /* of the back end's structure, which begins with a struct remote */
	int (*open)(struct remote *remote, struct layerfs_error *err);
	void (*close)(struct remote *remote); /* also after a failed open(); may be NULL */

	/* Finds the snapshot with @tag or, if that is "", with the ID @pin. -ENOENT if none is. */
	int (*resolve)(struct remote *remote, const char *tag, const struct layerfs_id *pin,
		       struct inventory *inventory, struct backoff *backoff,
		       struct layerfs_error *err);
	/* May be NULL. Finds its only snapshot, where that need not have a tag. */
	int (*resolve_sole)(struct remote *remote, struct inventory *inventory,
			    struct backoff *backoff, struct layerfs_error *err);
	/* Goes through its snapshots, the @likely ones first. NULL where paths find all objects. */
	int (*search)(struct remote *remote, const id_list *likely, struct snapshot_visitor visitor,
		      struct backoff *backoff, struct layerfs_error *err);
	/* May be NULL. After a failure: drops what it has cached, since that may be to blame. */
	void (*forget)(struct remote *remote);
	/* 0 if a store or a registry answers there at all. */
	int (*ping)(struct remote *remote, struct backoff *backoff, struct layerfs_error *err);
	/* A whole object, into the empty @bytes. -ENOENT, or -EFBIG past @limit. */
	int (*get)(struct remote *remote, const struct remote_object *object, size_t limit,
		   byte_list *bytes, struct backoff *backoff, struct layerfs_error *err);
	int (*read)(struct remote *remote, const struct remote_object *object,
		    struct range_read *read, struct backoff *backoff, struct layerfs_error *err);
	/* For parts_read(), where a layer may lie in parts: read() of one blob. */
	int (*read_blob)(struct remote *remote, const struct remote_object *object,
			 struct range_read *read, struct backoff *backoff,
			 struct layerfs_error *err);
	/* May be NULL. -ENOENT if the layer lies in parts, and one of them is missing. */
	int (*check_parts)(struct remote *remote, const struct remote_object *object,
			   struct backoff *backoff, struct layerfs_error *err);
	/* For web_get() and web_read(): http_send() of a GET, once it has a URL and credentials. */
	int (*request)(struct remote *remote, const struct remote_object *object,
		       struct http_request *request, struct http_response *response,
		       struct backoff *backoff, struct layerfs_error *err);

	/*
	 * NULL for a web server. Adds all files of @area, or at least those whose names begin with
	 * @start, and tries until the timeout. A registry has only tags.
	 */
	int (*list)(struct remote *remote, enum store_area area, const char *start,
		    entry_list *entries, const struct backoff *policy, struct layerfs_error *err);

	/* These are NULL if the remote is read-only. */
	/* One try; 0 also if it was not there. Only a bucket deletes other objects than tags. */
	int (*remove)(struct remote *remote, const struct remote_object *object,
		      struct backoff *backoff, struct layerfs_error *err);
	int (*begin_push)(struct remote *remote, const struct manifest *manifest,
			  const struct backoff *policy, struct layerfs_error *err);
	int (*put)(struct remote *remote, const struct upload *upload, const struct backoff *policy,
		   struct layerfs_error *err);
	/* May be NULL. Asks it to take an object from the remote @from itself. True if it has. */
	bool (*mount_blob)(struct remote *remote, const char *from, const struct digest *digest,
			   const struct backoff *policy);
	/* Names the snapshot, all of whose objects are there. @tag may be "". */
	int (*commit)(struct remote *remote, const struct inventory *inventory, const char *tag,
		      const struct backoff *policy, struct layerfs_error *err);

	/* Each may be NULL. The record of one signature alone; see layers/remote/signatures.h. */
	int (*put_signature)(struct remote *remote, const struct layerfs_id *id,
			     const struct key_name *key, const char *record,
			     const struct backoff *policy, struct layerfs_error *err);
	int (*get_signature)(struct remote *remote, const struct layerfs_id *id,
			     const struct key_name *key, byte_list *record, struct backoff *backoff,
			     struct layerfs_error *err);
	int (*list_signatures)(struct remote *remote, const struct layerfs_id *id,
			       key_name_list *keys, struct backoff *backoff,
			       struct layerfs_error *err);
};

extern const struct remote_ops directory_ops, http_store_ops, oci_ops, oci_layout_ops, s3_ops;

/* As users write one. @tag, which may be NULL, stands in if @text names no snapshot. */
int remote_parse(const char *text, const char *tag, struct remote_name *name,
		 struct layerfs_error *err);
bool is_oci_layout(const char *location);
/* A new string for a mount, which has another working directory. NULL and errno. */
char *directory_absolute(const char *path);

/* All that it takes to reach a remote again, but for credentials. */
struct remote_settings {
	const char *location;
	bool plain_http;
	const char *endpoint, *region; /* of S3; NULL to take them from the environment */
};

struct remote {
	const struct remote_ops *ops;
	enum remote_kind kind; /* REMOTE_OCI also for an OCI layout: both find objects by digest */
	char *location, *endpoint, *region;
	struct http_client *http;
	/* May be NULL. Hears what the server wants its user to know. */
	void (*warn)(const void *listener, const struct remote *remote, const char *warning);
	const void *listener;

	/* What it has shown of itself so far. */
	atomic_bool plain_http, one_range_only, ignores_ranges;
	_Atomic(struct part_list *) part_lists; /* which never change */
	_Atomic uint64_t failed_at_ns;		/* 0 while it answers */
	_Atomic uint64_t silent_at_ns, used_at_ns;
	_Atomic uint64_t reported_at_ns, reported_cause;
	atomic_bool reported_away;
};

/* Sends nothing yet. */
int remote_open(const struct remote_settings *settings, struct remote **remote,
		struct layerfs_error *err);
void remote_close(struct remote *remote);
DEFINE_CLEANUP(struct remote *, remote_close)

/* read(), which opens the chunks of an @object that has a seal. */
int remote_read(struct remote *remote, const struct remote_object *object, struct range_read *read,
		struct backoff *backoff, struct layerfs_error *err);
/* Reads the first @len bytes, in one try. *@size is as the file_size of a struct range_read. */
int remote_read_start(struct remote *remote, const struct remote_object *object, void *buf,
		      size_t len, uint64_t *size, struct backoff *backoff,
		      struct layerfs_error *err);
/* 0 if @object has the size and the first bytes of @body, -EBADMSG if not. One try. */
int remote_compare_start(struct remote *remote, const struct remote_object *object,
			 const struct http_body *body, struct backoff *backoff);
/* Reads and decodes the header of layer @id, in one try. Sets object->size. */
int remote_read_header(struct remote *remote, struct remote_object *object,
		       const struct layerfs_id *id, uint8_t header[LAYER_HEADER_BYTES],
		       struct backoff *backoff, struct layerfs_error *err);
/* 0 if all of layer @id seems to be there, by its header and its parts. One try. */
int remote_find_layer(struct remote *remote, struct remote_object *object,
		      const struct layerfs_id *id, struct backoff *backoff,
		      struct layerfs_error *err);
/* get(), for an object that need not exist unless an artifact lists it: @bytes stays empty. */
int remote_get_optional(struct remote *remote, const struct remote_object *object, size_t limit,
			byte_list *bytes, struct backoff *backoff, struct layerfs_error *err);

/* get() and read() for a back end that has request(). */
int web_get(struct remote *remote, const struct remote_object *object, size_t limit,
	    byte_list *bytes, struct backoff *backoff, struct layerfs_error *err);
int web_read(struct remote *remote, const struct remote_object *object, struct range_read *read,
	     struct backoff *backoff, struct layerfs_error *err);

int body_digest(const struct http_body *body, struct digest *digest, struct layerfs_error *err);
