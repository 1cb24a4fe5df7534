/*
 * An encrypted remote: it wraps a remote of any kind. Its users see IDs and plain bytes, and the
 * wrapped one only aliases and ciphertext.
 */
#pragma once

#include "layers/remote/backends/remote.h"

/* Sends nothing yet. @plain must outlive it. */
int sealed_remote_open(struct remote *plain, const struct secret *secret, struct remote **remote,
		       struct layerfs_error *err);
/* The remote that @remote wraps, or else itself. */
struct remote *remote_plain(struct remote *remote);
static inline bool remote_is_sealed(struct remote *remote)
{
	return remote_plain(remote) != remote;
}

/* For a push: these layers stay in the clear, and no others. Else resolve() finds that out. */
int sealed_remote_set_public(struct remote *remote, const id_list *layers,
			     struct layerfs_error *err);
/* That of a layer or a snapshot. It is not set if @remote is plain, or the layer is public. */
int remote_seal_of(struct remote *remote, const struct layerfs_id *id, struct seal *seal,
		   struct layerfs_error *err);
/* Whether another secret than that of @remote has made the @envelope of @alias. */
bool sealed_remote_lacks_key(struct remote *remote, const struct layerfs_id *alias,
			     const byte_list *envelope);
