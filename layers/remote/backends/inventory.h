/* The files that make up a snapshot on a remote. No I/O. */
#pragma once

#include "layers/store/store.h"
#include "verify/secret.h"
#include "verify/signature.h"

#define DIGEST_PREFIX "sha256:"

/* "sha256:HEX", or "". A descriptor may have another algorithm, as long as SHA-512's. */
struct digest {
	char text[sizeof(DIGEST_PREFIX) + 2 * ID_HEX_DIGITS];
};

struct remote_object {
	char path[MAX_TAG_BYTES + 16]; /* as in a store: "layers/HEX" */
	struct digest digest;	       /* by which a registry knows it */
	uint64_t size;
	struct seal seal; /* if it is set, the path has its alias and the file is sealed */
};

#define UNKNOWN_TIME UINT64_MAX

/* A file that a remote lists. */
struct remote_entry {
	enum store_area area;
	char name[MAX_TAG_BYTES + 1];
	uint64_t size;
	uint64_t written_us; /* since 1970, or UNKNOWN_TIME */
};
typedef ARRAY(struct remote_entry) entry_list;

/* Passes over a name that is too long for a tag. */
int entry_list_add_tag(entry_list *entries, const char *tag, struct layerfs_error *err);

struct inventory {
	struct layerfs_id snapshot;
	/* A registry lists every object. Elsewhere none is listed, and paths are enough. */
	bool exhaustive;
	ARRAY(struct remote_object) objects; /* sorted by path */
};

/*
 * A push also gives its snapshot the tag that spells the ID. That keeps it for lazy hosts after its
 * other tag has moved, and lets a registry find it by ID.
 */
#define ID_TAG_PREFIX "terrapin-sha256-"
/* Listing a large repository is slow, so that tag with this after a dot says when it is worth it.
 */
#define SIGNED_MARKER "signed"

struct tag_text {
	char text[MAX_TAG_BYTES + 1];
};
struct tag_text tag_of_id(const struct layerfs_id *id);

/* The first half of a public key, in hex: it tells one signature of a snapshot from another. */
struct key_name {
	char text[sizeof(struct public_key) + 1];
};
typedef ARRAY(struct key_name) key_name_list;

struct key_name key_name(const struct public_key *key);
bool key_name_parse(const char *text, size_t len, struct key_name *name);

struct remote_object remote_object(enum store_area area, const char *name);
/* -EBADMSG unless these bytes have the digest of @object, if any, and then its size, if known. */
int remote_object_check(const struct remote_object *object, const void *bytes, size_t len,
			struct layerfs_error *err);

/* Sets *@object in either case. False if the remote is known to lack it. */
bool inventory_find(const struct inventory *inventory, enum store_area area,
		    const struct layerfs_id *id, struct remote_object *object);
void inventory_sort(struct inventory *inventory);
void inventory_free(struct inventory *inventory);

bool digest_parse(const char *text, struct digest *digest);
/* Whether digest_of() can check it. Without that the ID is the only check. */
bool digest_is_checkable(const struct digest *digest);
struct digest digest_of_hash(const uint8_t hash[32]);
struct digest digest_of(const void *bytes, size_t len);

/* A layer in parts goes by "parts+" and the digest of the blob that lists them. */
bool digest_is_of_parts(const struct digest *digest);
/* From the list's to the layer's, which is "" if it does not fit; and back. */
struct digest digest_of_parts(const struct digest *of_list);
struct digest digest_of_list(const struct digest *of_parts);
