/* Every change of a tag: under its lock, if it is what the caller expects, and with its labels. */
#pragma once

#include "layers/records/provenance.h"

struct tagging {
	const struct layerfs_id *id;
	const char *tag;			   /* may be NULL */
	const struct layerfs_tag_options *options; /* may be NULL */
	/* Of what was made now or pulled: kept, unless the store knows better. NULL for none. */
	const struct provenance *made;
	/* If the tag names this snapshot now, its labels move with it. May be NULL. */
	const struct layerfs_id *original;
};

/* All that can be refused before long work. -ESTALE if the tag is not as expected already. */
int tagging_check(const struct layerfs_store *store, const char *tag,
		  const struct layerfs_tag_options *options, struct layerfs_error *err);

/* Adds the records and the tag to @staging, and publishes it. After -ESTALE nothing shows. */
int tagging_publish(struct layerfs_store *store, struct staging *staging,
		    const struct tagging *tagging, struct layerfs_error *err);

/* What the file @name in AREA_PROVENANCE is. */
enum record_use {
	RECORD_OF_SNAPSHOT, /* or of no known kind */
	RECORD_OF_TAG,
	RECORD_LEFT_BEHIND, /* by a tag that has moved on */
};
enum record_use tagging_record_use(const struct layerfs_store *store, const char *name);
