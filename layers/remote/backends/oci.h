/* What the files of the registry's back end share. */
#pragma once

#include "layers/remote/backends/credentials.h"
#include "layers/remote/backends/parts.h"

#define OCI_LINKS 16
#define OCI_WARNINGS 8

/* Where a registry redirected the request for a blob: asking there saves a round trip. */
struct oci_link {
	struct digest digest;
	char *url;
};

struct oci {
	struct remote remote;
	struct location_parts name;  /* the host and the repository */
	char *tls_root, *plain_root; /* "https://HOST/v2/" */
	atomic_bool scheme_known;
	bool pushing;
	struct credential_cache *credentials;
	atomic_bool lacks_challenge; /* the last refusal did */
	_Atomic uint64_t part_bytes; /* the most that a push puts into one blob of a layer */

	pthread_mutex_t lock;	    /* for all below */
	struct challenge challenge; /* the last */
	struct oci_link links[OCI_LINKS];
	size_t next_link;
	struct digest warnings[OCI_WARNINGS]; /* of those that have been passed on */
};

static inline struct oci *oci_of(struct remote *remote)
{
	return CONTAINER_OF(remote, struct oci, remote);
}

/*
 * http_send(), which logs in when it is asked to. request->url is a whole URL, or a path below the
 * repository, like "tags/list".
 */
int oci_send(struct oci *oci, const struct http_request *request, struct http_response *response,
	     struct backoff *backoff, struct layerfs_error *err);

/* "https://HOST/v2/" or "http://HOST/v2/", once a request has been answered. */
const char *oci_root(const struct oci *oci);

int oci_ping(struct remote *remote, struct backoff *backoff, struct layerfs_error *err);

/* Keeps what oci_log_in() must know of a refusal. */
void oci_save_challenge(struct oci *oci, const struct http_response *response);
/* Anonymous until the registry has refused a request. */
obtain_credentials oci_log_in;

/* The bearer token in a token server's answer, and its lifetime. No I/O. */
int oci_token_parse(const char *text, size_t len, struct credentials *credentials,
		    struct layerfs_error *err);
/* The scopes that a challenge has @asked for and, since Quay names too few, those of a push. */
char *oci_scopes(const char *asked, const char *repository, bool pushing);

/* The session that a push has @saved, as a new string, if it is of these and on @root. */
char *oci_session_unpack(const char *saved, const char *location, const struct digest *digest,
			 const char *root);

/* By tag or by digest, in one try. */
int oci_get_manifest(struct remote *remote, const char *reference, struct http_response *response,
		     struct backoff *backoff, struct layerfs_error *err);
/* Calls @visit until it returns other than 0, in one try. Unless it is @strict, a refusal to list
 * is an empty list. */
int oci_each_tag(struct oci *oci, bool strict,
		 int (*visit)(void *context, const char *tag, struct layerfs_error *err),
		 void *context, struct backoff *backoff, struct layerfs_error *err);
/* Succeeds also if an immutable @tag has this manifest already. -EEXIST if it has another. */
int oci_put_tag(struct oci *oci, const char *tag, const char *text, const struct backoff *policy,
		struct layerfs_error *err);

#define BLOB_TOO_LARGE (-EMSGSIZE)

/* put() and mount_blob(), for one blob. */
int oci_put_blob(struct remote *remote, const struct upload *upload, const struct backoff *policy,
		 struct layerfs_error *err);
bool oci_mount_blob(struct remote *remote, const char *from, const struct digest *digest,
		    const struct backoff *policy);

int oci_choose_part_size(struct oci *oci, struct layerfs_error *err);

/* Those of its remote_ops that have files of their own. */
bool oci_mount(struct remote *remote, const char *from, const struct digest *digest,
	       const struct backoff *policy);
int oci_put(struct remote *remote, const struct upload *upload, const struct backoff *policy,
	    struct layerfs_error *err);
int oci_list(struct remote *remote, enum store_area area, const char *start, entry_list *entries,
	     const struct backoff *policy, struct layerfs_error *err);
int oci_remove(struct remote *remote, const struct remote_object *object, struct backoff *backoff,
	       struct layerfs_error *err);
int oci_commit(struct remote *remote, const struct inventory *inventory, const char *tag,
	       const struct backoff *policy, struct layerfs_error *err);
int oci_put_signature(struct remote *remote, const struct layerfs_id *id,
		      const struct key_name *key, const char *record, const struct backoff *policy,
		      struct layerfs_error *err);
int oci_get_signature(struct remote *remote, const struct layerfs_id *id,
		      const struct key_name *key, byte_list *record, struct backoff *backoff,
		      struct layerfs_error *err);
int oci_list_signatures(struct remote *remote, const struct layerfs_id *id, key_name_list *keys,
			struct backoff *backoff, struct layerfs_error *err);
