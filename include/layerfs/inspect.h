/* What a store holds, what that costs, and whether it is sound. Nothing here changes a store. */
#ifndef LAYERFS_INSPECT_H
#define LAYERFS_INSPECT_H

#include <layerfs/store.h>

struct layerfs_layer_info {
	struct layerfs_id id;
	uint64_t stored_bytes; /* that are here */
	uint64_t snapshots;    /* that list it */
	bool whole;	       /* false if it is missing, or fetched on demand */
	/* From layerfs_listing_describe(): */
	bool damaged;
	char compression[22]; /* as layerfs_compression_parse() takes it */
	uint64_t data_pages, zero_pages, copy_pages;
	uint64_t reserved[4];
};

struct layerfs_file_info {
	const char *name;
	uint64_t size;
	const struct layerfs_id *layers; /* bottom first */
	size_t layer_count;
	/* From layerfs_listing_describe(): */
	const struct layerfs_id *image;		       /* of its flat bytes, or NULL */
	uint64_t working_set_pages, working_set_bytes; /* no bytes if it has none */
	bool working_set_inherited, working_set_learnt;
	uint64_t reserved[4];
};

struct layerfs_snapshot_info {
	struct layerfs_id id;
	bool damaged;	/* its manifest is, so that only its tags are known */
	bool encrypted; /* on a remote, by a key that was not given: it shows one empty file */
	const char *const *tags;
	size_t tag_count;
	const struct layerfs_file_info *files;
	size_t file_count;
	uint64_t size, layer_count; /* of all its files */
	uint64_t own_bytes;    /* its manifest and provenance, and the layers that no other lists */
	uint64_t shared_bytes; /* its other layers */
	bool left_out;	       /* by the selector */
	uint64_t created_us;   /* since 1970; 0 if unknown */
	const struct layerfs_id *parent; /* or NULL */
	/* The parent or, if that is gone, the nearest ancestor that is here. NULL if none is known.
	 */
	const struct layerfs_snapshot_info *ancestor;
	/*
	 * "KEY=VALUE", sorted by key: those of its tags or, without any, those that tags have left
	 * behind. Where they disagree, that of the oldest.
	 */
	const char *const *labels;
	size_t label_count;
	/* From layerfs_listing_describe(): public keys, as in their PEM files. */
	const char *const *signers;
	size_t signer_count;
	uint64_t reserved[8];
};

struct layerfs_tag_info {
	const char *name;
	const struct layerfs_snapshot_info *snapshot; /* NULL if the tag is damaged */
	uint64_t tagged_us; /* when it came to that snapshot; 0 if unknown */
	const char *const *labels;
	size_t label_count;
	uint64_t reserved[4];
};

/* It owns all that it points to. Tags are sorted by name, the rest by ID. */
struct layerfs_listing {
	const struct layerfs_tag_info *tags;
	size_t tag_count;
	const struct layerfs_snapshot_info *snapshots;
	size_t snapshot_count;
	const struct layerfs_layer_info *layers;
	size_t layer_count;
	uint64_t stored_bytes;
	uint64_t reserved[8];
};

enum layerfs_list_flags {
	LAYERFS_LIST_TAG_NAMES = 1 << 0, /* nothing else, which is quick in any store */
};

struct layerfs_list_options {
	/* Tags that it does not pick show nowhere. Snapshots stay, since they share the costs. */
	const struct layerfs_selector *selector;
	uint64_t flags; /* enum layerfs_list_flags */
	uint64_t reserved[8];
};

/**
 * layerfs_list() - List a store, from its manifests and file sizes alone
 * @options: may be NULL
 * @listing: release it with layerfs_listing_free(), which accepts NULL
 */
LAYERFS_API int layerfs_list(struct layerfs_store *store,
			     const struct layerfs_list_options *options,
			     struct layerfs_listing **listing, struct layerfs_error *error);
LAYERFS_API void layerfs_listing_free(struct layerfs_listing *listing);

/* NULL if there is none. */
LAYERFS_API const struct layerfs_snapshot_info *
layerfs_listing_snapshot(const struct layerfs_listing *listing, const struct layerfs_id *id);
LAYERFS_API const struct layerfs_layer_info *
layerfs_listing_layer(const struct layerfs_listing *listing, const struct layerfs_id *id);
LAYERFS_API const struct layerfs_tag_info *
layerfs_listing_tag(const struct layerfs_listing *listing, const char *name);

struct layerfs_measure_options {
	/* The set is both of these together, and without either the whole store. */
	const char *const *snapshots; /* ends with NULL. An ID stands for all its tags. */
	const struct layerfs_selector *selector;
	uint64_t flags; /* none yet */
	uint64_t reserved[8];
};

struct layerfs_measure_report {
	uint64_t snapshots;
	uint64_t bytes;	     /* all that they reach */
	uint64_t own_bytes;  /* of that, what gc would free if their tags were removed now */
	uint64_t held_bytes; /* and what more it would, if nothing had them open */
	uint64_t reserved[8];
};

/* What a set of snapshots takes on disk. @options may be NULL. It fails where gc would. */
LAYERFS_API int layerfs_measure(struct layerfs_store *store,
				const struct layerfs_measure_options *options,
				struct layerfs_measure_report *report, struct layerfs_error *error);
/* The bytes in all of the store's files, garbage too. It reads none of them. */
LAYERFS_API int layerfs_store_size(struct layerfs_store *store, uint64_t *bytes,
				   struct layerfs_error *error);

/**
 * layerfs_listing_describe() - Fill in what takes reading the indexes and records of a snapshot
 * @snapshot: opened before the store was listed
 *
 * It fills in all that it can. Of several failures it returns the last, and warns of the others.
 */
LAYERFS_API int layerfs_listing_describe(struct layerfs_listing *listing,
					 struct layerfs_snapshot *snapshot,
					 struct layerfs_error *error);

/**
 * layerfs_diff() - Find where @file differs between two snapshots, reading no page
 * @visit: gets each longest range of bytes, in order. A negative result ends the call with it.
 *
 * Ranges are whole pages, but for a file's end. Bytes that only one snapshot has differ.
 *
 * Return: 0, -ENOENT if neither has @file, or another negative errno.
 */
LAYERFS_API int layerfs_diff(struct layerfs_snapshot *a, struct layerfs_snapshot *b,
			     const char *file,
			     int (*visit)(void *context, uint64_t offset, uint64_t length),
			     void *context, struct layerfs_error *error);

struct layerfs_damage {
	const char *object; /* "layer", "snapshot", "tag", "image", "signature" or "provenance" */
	const char *name;   /* a tag, or the hex ID of the layer or snapshot */
	const char *message;
	const struct layerfs_id *hurts; /* all snapshots that need it */
	size_t hurt_count;
	uint64_t reserved[4];
};

/* Runs on the caller's thread. @damage is valid during the call. */
typedef void layerfs_damage_fn(void *context, const struct layerfs_damage *damage);

struct layerfs_verify_options {
	const char *const *snapshots; /* names, ending with NULL; none for the whole store */
	layerfs_damage_fn *on_damage;
	void *context;
	uint64_t flags; /* none yet */
	uint64_t reserved[8];
};

struct layerfs_verify_report {
	uint64_t snapshots, layers, pages;
	uint64_t remote_layers; /* not wholly here: see layerfs_check_remotes() */
	uint64_t damaged;	/* objects */
	uint64_t reserved[8];
};

/**
 * layerfs_verify() - Check every stored byte, on all cores, and fetch nothing
 * @options: may be NULL
 * @report: may be NULL; has no @damaged objects unless the check came to its end
 *
 * Return: 0 if all is sound, -EBADMSG after damage, or another negative errno.
 */
LAYERFS_API int layerfs_verify(struct layerfs_store *store,
			       const struct layerfs_verify_options *options,
			       struct layerfs_verify_report *report, struct layerfs_error *error);

#endif
