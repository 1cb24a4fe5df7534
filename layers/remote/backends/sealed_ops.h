/* What the files of the encrypted remote share. Its users need only sealed.h. */
#pragma once

#include "layers/remote/backends/remote.h"
#include "verify/cipher.h"

struct sealed {
	struct remote remote;
	struct remote_ops ops; /* without those that the plain remote lacks */
	struct remote *plain;
	struct secret secret;

	pthread_mutex_t lock; /* for all below */
	id_list public;
	bool is_public_fixed;
	struct manifest *resolved; /* the last, which is asked for next */
};

static inline struct sealed *sealed_of(struct remote *remote)
{
	return CONTAINER_OF(remote, struct sealed, remote);
}

bool sealed_is_public(struct sealed *sealed, const struct layerfs_id *layer);
bool object_is_in(const struct remote_object *object, enum store_area area);
bool object_owner(const struct remote_object *object, struct layerfs_id *owner);
/* Even the working set of a public layer is sealed: it has pages of the layers above. */
int sealed_to_stored(struct sealed *sealed, const struct remote_object *object,
		     struct remote_object *stored, struct layerfs_error *err);
/* Sets the digest of @object, and a size that the above turns back into that of @stored. */
void sealed_describe_as(struct remote_object *object, const struct remote_object *stored);

/* As in struct remote_ops. */
int sealed_resolve(struct remote *remote, const char *tag, const struct layerfs_id *pin,
		   struct inventory *inventory, struct backoff *backoff, struct layerfs_error *err);
int sealed_resolve_sole(struct remote *remote, struct inventory *inventory, struct backoff *backoff,
			struct layerfs_error *err);
int sealed_get(struct remote *remote, const struct remote_object *object, size_t limit,
	       byte_list *out, struct backoff *backoff, struct layerfs_error *err);
int sealed_read(struct remote *remote, const struct remote_object *object, struct range_read *read,
		struct backoff *backoff, struct layerfs_error *err);
int sealed_check_parts(struct remote *remote, const struct remote_object *object,
		       struct backoff *backoff, struct layerfs_error *err);

int sealed_begin_push(struct remote *remote, const struct manifest *manifest,
		      const struct backoff *policy, struct layerfs_error *err);
int sealed_put(struct remote *remote, const struct upload *upload, const struct backoff *policy,
	       struct layerfs_error *err);
bool sealed_mount_blob(struct remote *remote, const char *from, const struct digest *digest,
		       const struct backoff *policy);
int sealed_commit(struct remote *remote, const struct inventory *inventory, const char *tag,
		  const struct backoff *policy, struct layerfs_error *err);

int sealed_put_signature(struct remote *remote, const struct layerfs_id *id,
			 const struct key_name *key, const char *record,
			 const struct backoff *policy, struct layerfs_error *err);
int sealed_get_signature(struct remote *remote, const struct layerfs_id *id,
			 const struct key_name *key, byte_list *record, struct backoff *backoff,
			 struct layerfs_error *err);
int sealed_list_signatures(struct remote *remote, const struct layerfs_id *id, key_name_list *keys,
			   struct backoff *backoff, struct layerfs_error *err);
