/*
 * A snapshot as an OCI artifact. No I/O.
 *
 * It is an image manifest with the empty configuration. Its blobs are a store's files, with their
 * paths in org.opencontainers.image.title. Readers pass over other blobs. The types, after
 * "application/vnd.layerfs.", are:
 *
 *	snapshot.v1, snapshot-in-parts.v1
 *	    the artifact
 *	manifest.v1, layer.v1, signatures.v1, images.v1, provenance.v1, working-set.v1
 *	    its blobs
 *	layer-parts.v1
 *	    in place of a layer: {"parts": [{"digest": ..., "size": ...}, ...]}
 *	layer-part.v1
 *	    those, as layers/HEX.partNNNN
 *	signature.v1
 *	    the tag terrapin-sha256-HEX.KEY, with the line in the annotation
 *	    vnd.layerfs.signature; and terrapin-sha256-HEX.signed, which says that there are such
 *	removed-tag.v1
 *	    a tag for the moment in which rm removes it
 */
#pragma once

#include "layers/read/format.h"
#include "layers/remote/backends/inventory.h"

#define OCI_MANIFEST_TYPE "application/vnd.oci.image.manifest.v1+json"
#define OCI_INDEX_TYPE "application/vnd.oci.image.index.v1+json"
#define DOCKER_INDEX_TYPE "application/vnd.docker.distribution.manifest.list.v2+json"
#define ARTIFACT_CONFIG "{}"
/* What the distribution specification has registries accept: about 13,000 blobs. */
#define MAX_ARTIFACT_BYTES (4 * MIB)

/* From artifact_parse(), for the manifest of placeholder_manifest_encode(). */
#define TAG_LEAVING (-EIDRM)

/* The OCI manifest of @inventory, as a new string; NULL without memory. */
char *artifact_encode(const struct inventory *inventory);
/*
 * Fills the empty @inventory; free it in either case. -EMEDIUMTYPE for something that is no
 * snapshot, -EPROTONOSUPPORT for one of a newer format, -EBADMSG for a damaged one.
 * @content_type is what it was served as, or NULL.
 */
int artifact_parse(const char *text, size_t len, const char *content_type,
		   struct inventory *inventory, struct layerfs_error *err);

struct part {
	struct digest digest;
	struct section span; /* of the layer's file */
};

struct part_list {
	ARRAY(struct part) parts;
	uint64_t layer_bytes;
	uint64_t text_bytes;	/* of the blob that it was parsed from */
	struct digest digest;	/* of its layer, and */
	struct part_list *next; /* in a remote's cache */
};

/* Returns 0 or -ENOMEM. */
int part_list_add(struct part_list *list, const struct digest *digest, uint64_t size);
void part_list_free(struct part_list *list);
/* A new string; NULL without memory. */
char *part_list_encode(const struct part_list *list);
/* Fills the empty @list; free it in either case. */
int part_list_parse(const char *text, size_t len, struct part_list *list,
		    struct layerfs_error *err);
/* Appends the blobs of a @layer in parts, for artifact_encode(). Returns 0 or -ENOMEM. */
int artifact_add_parts(struct inventory *inventory, const struct remote_object *layer,
		       const struct part_list *list);

/* The OCI manifest that holds the @record (may be NULL) of one signature. NULL without memory. */
char *signature_manifest_encode(const struct layerfs_id *id, const char *record);
/* That record as a new string, or NULL. */
char *signature_manifest_parse(const char *text, size_t len);

/* What a tag names for a moment while it is removed; one for each tag. NULL without memory. */
char *placeholder_manifest_encode(const char *tag);

/* Adds the names that an OCI index gives its entries. */
int index_list_names(const char *text, size_t len, entry_list *names, struct layerfs_error *err);

struct index_entry {
	struct digest digest;
	char architecture[16]; /* "" if it names none */
};
typedef ARRAY(struct index_entry) index_entry_list;

/*
 * Adds the entries of an OCI index that may lead to a snapshot: all, or those called @name.
 * -EMEDIUMTYPE, without a message, if @text is no index.
 */
int index_parse(const char *text, size_t len, const char *name, index_entry_list *entries,
		struct layerfs_error *err);
