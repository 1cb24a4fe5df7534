/*
 * Detached signatures of snapshots: one record in AREA_SIGNATURES holds all of a snapshot's.
 *
 * signatures/HEX has a line for each signer, sorted: "ed25519 KEY SIGNATURE\n", with the raw public
 * key and the signature in lower-case hex. A reader skips lines of other algorithms, and a writer
 * drops them. The signed message is "layerfs-signature 1\nterrapin-sha256:HEX\n".
 */
#pragma once

#include "layers/read/snapshot.h"
#include "layers/store/staging.h"
#include "verify/signature.h"

#define MAX_SIGNATURES ((size_t)256)
#define MAX_SIGNATURE_RECORD_BYTES (64 * KIB)

struct signer {
	struct public_key key;
	struct signature signature;
};

/* Start zeroed, and free the items. Sorted by key, and only ever signatures that hold. */
typedef ARRAY(struct signer) signer_list;

/*
 * Adds the signatures in @record that hold for the snapshot @id. Returns how many of its lines are
 * damaged or forged, which it leaves out; lines of an unknown algorithm do not count.
 */
int signers_parse(signer_list *signers, const char *record, size_t len, const struct layerfs_id *id,
		  struct layerfs_error *err);
/* The same for the store's record, if there is one. */
int signers_load(signer_list *signers, const struct layerfs_store *store,
		 const struct layerfs_id *id, struct layerfs_error *err);
/* Their record, in a new buffer. */
int signers_format(const signer_list *signers, char **record, size_t *len,
		   struct layerfs_error *err);
/* -EBADMSG unless a key of @trust is among them. */
int signers_check(const signer_list *signers, const struct trust *trust,
		  const struct layerfs_id *id, struct layerfs_error *err);

/* Adds them to the store's record, durably. Hold the snapshot's lease; it need not be there yet. */
int signers_save(signer_list *signers, struct layerfs_store *store, const struct layerfs_id *id,
		 struct layerfs_error *err);

/* -EBADMSG unless the store has a signature of the snapshot @id by a key of @trust. */
int snapshot_check_trust(const struct layerfs_store *store, const struct layerfs_id *id,
			 const struct trust *trust, struct layerfs_error *err);
