/* REMOTE as users write it: a place, then :TAG, @ID or @DIGEST, both or neither. No I/O. */
#pragma once

#include "layers/store/store.h"

#define MAX_LOCATION_BYTES ((size_t)2048)
/* Before the path of an OCI layout, as skopeo takes it. */
#define OCI_LAYOUT_PREFIX "oci:"

enum remote_kind {
	REMOTE_DIRECTORY,
	REMOTE_HTTP,
	REMOTE_OCI,
	REMOTE_S3,
};

struct remote_name {
	enum remote_kind kind;
	char location[MAX_LOCATION_BYTES + 1]; /* without the tag, the ID or a final slash */
	char tag[MAX_TAG_BYTES + 1];	       /* "" if none. A digest takes its place. */
	bool tag_is_implied;		       /* by the local one */
	bool pinned;
	struct layerfs_id pin;
};

static inline bool is_digest_reference(const char *tag)
{
	return strchr(tag, ':');
}

/* -EINVAL, with the rule that @text breaks. The message never repeats a password or a query. */
int remote_name_parse(const char *text, size_t len, struct remote_name *name,
		      struct layerfs_error *err);
/* -EINVAL if such a remote cannot have this tag. */
int remote_name_set_tag(struct remote_name *name, const char *tag, struct layerfs_error *err);

/* The same for a location alone. */
int location_check(const char *location, enum remote_kind *kind, struct layerfs_error *err);

/* The path of a location that is a directory. */
const char *location_directory(const char *location);

/* The parts of a location that is no directory. */
struct location_parts {
	char host[MAX_LOCATION_BYTES + 1]; /* with its port; or the bucket */
	const char *path;		   /* without the first slash; may be "" */
};
struct location_parts location_split(const char *location);
