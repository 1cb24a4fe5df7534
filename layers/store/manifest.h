/* A snapshot's manifest: its files and directories, and each file's layers. */
#pragma once

#include "layers/store/store.h"

#define MEMORY_FILE LAYERFS_MEMORY_FILE

struct manifest_entry {
	char *path; /* relative, like "memory" or "blobs/sha256/x" */
	bool is_directory;
	uint64_t length;
	struct layerfs_id *layers; /* bottom first */
	size_t layer_count;
};

struct manifest {
	struct layerfs_id id;
	char *text;
	size_t text_len;
	/* Every directory is listed, and all that it holds follows it directly. */
	struct manifest_entry *entries;
	size_t entry_count;
	size_t layer_count; /* of all files */
	struct layerfs_id *layers;
	bool is_outline; /* of an encrypted one; see envelope.h */
};

/* Checks @text against @id, then parses it. -EBADMSG for any but the one canonical spelling. */
int manifest_parse(const char *text, size_t len, const struct layerfs_id *id,
		   struct manifest **manifest, struct layerfs_error *err);
/* -ENOENT if the store has no such snapshot. Takes no lease. */
int manifest_load(const struct layerfs_store *store, const struct layerfs_id *id,
		  struct manifest **manifest, struct layerfs_error *err);
/* Sorts @entries and makes their manifest. Their directories must be among them. */
int manifest_build(struct manifest_entry *entries, size_t count, struct manifest **manifest,
		   struct layerfs_error *err);
void manifest_free(struct manifest *manifest);
DEFINE_CLEANUP(struct manifest *, manifest_free)

/* The order of entries: by bytes, with '/' lowest. */
int manifest_compare_paths(const char *a, const char *b);
/* The file or directory at @path, or NULL. */
const struct manifest_entry *manifest_find(const struct manifest *manifest, const char *path);
/* The same for @name in @directory, which is NULL for the top. */
const struct manifest_entry *manifest_find_in(const struct manifest *manifest,
					      const struct manifest_entry *directory,
					      const char *name);
/* Its layers, sorted, each once. */
int manifest_layers(const struct manifest *manifest, id_list *layers, struct layerfs_error *err);
