/*
 * The Terrapin trees of a snapshot's flat files, as one record in AREA_IMAGES. A tree is checked
 * against its image's ID; that it is the tree of the file is only a claim, which reads check.
 *
 * images/HEX is "lfsimage", the number 1 (4 bytes), the count of files (4), then each file's ID,
 * then each file's leaves, both in the manifest's order.
 */
#pragma once

#include "layers/read/stack.h"
#include "layers/store/staging.h"
#include "verify/terrapin.h"

#define MAX_IMAGE_RECORD_BYTES (512 * MIB)

struct image_tree {
	struct layerfs_id id;		   /* of the flat bytes, as `layerfs id` prints it */
	const struct manifest_entry *file; /* in the manifest that was given */
	const struct terrapin_leaf *leaves;
};

/* Start zeroed. It has a tree for each file, in the manifest's order. */
struct image_record {
	char *bytes;
	ARRAY(struct image_tree) trees;
};

/* -EBADMSG unless every tree matches its ID. The trees point into @bytes and @manifest. */
int image_record_parse(struct image_record *record, const void *bytes, size_t len,
		       const struct manifest *manifest, struct layerfs_error *err);
/* The same for the store's record. -ENOENT if the snapshot has none. */
int image_record_load(struct image_record *record, const struct layerfs_store *store,
		      const struct manifest *manifest, struct layerfs_error *err);
/* Reads all of @tree's file. -EBADMSG unless the tree is that of its bytes. */
int image_tree_check(const struct image_tree *tree, struct layerfs_store *store,
		     const struct manifest *manifest, struct layerfs_error *err);
void image_record_destroy(struct image_record *record);

struct file_leaves {
	const char *path;
	struct terrapin_leaf *leaves;
};

/* A record in the making. Start zeroed. */
typedef ARRAY(struct file_leaves) image_draft;

/* Reads all of @stack, which is the file @path. That string must outlive the draft. */
int image_draft_add(image_draft *draft, const char *path, const struct stack *stack,
		    struct progress *progress, struct layerfs_error *err);
/* Leaves the record in @staging. Every file of @manifest must have been added. */
int image_draft_stage(image_draft *draft, const struct manifest *manifest, struct staging *staging,
		      struct layerfs_error *err);
void image_draft_free(image_draft *draft);

struct image_claim {
	struct layerfs_id image, snapshot;
};

typedef ARRAY(struct image_claim) image_claim_list;

/* What the store's records claim to hold, sorted by image. Only @image's, unless that is NULL. */
int image_claims_list(const struct layerfs_store *store, const struct layerfs_id *image,
		      image_claim_list *claims, struct layerfs_error *err);
