/*
 * When a snapshot was made, from what, and for whom. No ID covers this.
 *
 * The snapshot's own record has its origin. Labels are in a record for each of its tags, so that
 * two tenants who reach one ID never write to the same file.
 *
 * provenance/HEX is text. Times are microseconds since 1970. Only the first line and the last must
 * be there, and a reader skips lines of other kinds.
 *
 *	layerfs-provenance 1
 *	created TIME
 *	parent HEX
 *	ancestor HEX16     up to 32 starts of IDs above the parent, nearest first
 *	tag NAME
 *	tagged TIME
 *	label KEY=VALUE    one for each, escaped like a path in a manifest
 *	check HEX16        XXH3-64 of all before this line
 *
 * The lines from "tag" to "label" count only in HEX.tag-HASH, where HASH is the first 32 hex digits
 * of the SHA-256 of the tag. A tag without that file has no labels, and is as old as its snapshot.
 * A push writes all lines under both names, and a pull by ID alone takes the labels in HEX.
 */
#pragma once

#include "layers/records/labels.h"
#include "layers/store/staging.h"

#define MAX_ANCESTORS ((size_t)32)
#define MAX_PROVENANCE_BYTES (256 * KIB)

/* The start of an ID, which is enough to draw a tree by. */
struct short_id {
	uint8_t bytes[8];
};

/* Times are microseconds since 1970, and 0 is unknown. */
struct lineage {
	uint64_t created_us;
	bool has_parent;
	struct layerfs_id parent;
	/* Above the parent, nearest first. Of a long line, the nearest and the farthest. */
	struct short_id ancestors[MAX_ANCESTORS];
	size_t ancestor_count;
};

struct provenance {
	struct lineage lineage;
	char tag[MAX_TAG_BYTES + 1]; /* "" if the rest is of none */
	uint64_t tagged_us;	     /* when the tag came to the snapshot */
	label_set labels;
};

void provenance_free(struct provenance *record);
uint64_t provenance_now_us(void);

/* In AREA_PROVENANCE. Here and below, a NULL @tag stands for the snapshot's own record. */
struct provenance_name {
	char text[ID_HEX_DIGITS + 40];
};
struct provenance_name provenance_name(const struct layerfs_id *id, const char *tag);

/* Each fills a zeroed @record, and leaves it so on failure. -EBADMSG for damage. */
int provenance_parse(const char *text, size_t len, struct provenance *record,
		     struct layerfs_error *err);
int provenance_load(const struct layerfs_store *store, const struct layerfs_id *id, const char *tag,
		    struct provenance *record, struct layerfs_error *err);
/* The file @name, which must be a tag's record. -ENOENT if it is none. */
int provenance_load_named(const struct layerfs_store *store, const char *name,
			  struct provenance *record, struct layerfs_error *err);
/* All that is known of @id under @tag, which may be nothing. Damage is a warning. */
int provenance_of(const struct layerfs_store *store, const struct layerfs_id *id, const char *tag,
		  struct provenance *record, struct layerfs_error *err);

/* A new string, or NULL without memory. */
char *provenance_format(const struct provenance *record);
/* As the record of its tag, if it has one. */
int provenance_stage(struct staging *staging, const struct layerfs_id *id,
		     const struct provenance *record, struct layerfs_error *err);

/* Of a snapshot that is made now from @parent, which may be NULL. */
struct lineage lineage_from(const struct layerfs_store *store, const struct layerfs_id *parent);

/* -EINVAL if it is malformed. @selector may be NULL. */
int selector_check(const struct layerfs_selector *selector, struct layerfs_error *err);
bool selector_is_empty(const struct layerfs_selector *selector);
bool selector_matches(const struct layerfs_selector *selector, uint64_t now_us,
		      const struct provenance *record);
