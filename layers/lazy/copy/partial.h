/*
 * What has been fetched of a lazily pulled layer, without any network.
 *
 * partial/HEX says where the layer comes from. partial/HEX.N holds one encoding of it: the layer's
 * file with holes, then one byte for each chunk, set once the chunk is written. A chunk is the
 * least that can be checked by itself: a frame, a block of the index, the leaves,
 * or the two tables. Nothing is synced in between: like all stored bytes these are checked again
 * when read, and a torn chunk is fetched again.
 *
 * Any number of threads and processes may use a copy at once.
 */
#pragma once

#include "layers/read/blob.h"
#include "layers/read/file_cache.h"
#include "layers/read/format.h"
#include "verify/terrapin.h"

/* True if the layer was pulled lazily, so that what the store lacks of it is no damage. */
bool partial_exists(const struct layerfs_store *store, const struct layerfs_id *id);
/* True if, besides, the store has no whole file of it. */
bool partial_is_all_there_is(const struct layerfs_store *store, const struct layerfs_id *id);
/* The disk space that its fetched parts take. */
uint64_t partial_stored_bytes(const struct layerfs_store *store, const struct layerfs_id *id);
/* The whole file or, failing that, what is here. What is not, is -EREMOTE. */
blob_open_function partial_open_any;
/* The same, for a store that has no network. */
extern struct blob_opener offline_opener;

struct partial_name {
	char text[ID_HEX_DIGITS + 4];
};

#define PARTIAL_SLOTS 4U
/* The name of copy number @slot. */
struct partial_name partial_name(const struct layerfs_id *id, unsigned slot);

/* One encoding of a layer. Close it unless opening it failed. */
struct partial {
	struct layerfs_store *store;
	struct layerfs_id id;
	uint8_t header_bytes[LAYER_HEADER_BYTES];
	struct layer_header header;
	struct partial_name name;
	/* Or why the store cannot hold a copy now: then nothing is here or can be kept. */
	int fd;
	bool borrowed;	   /* another owns @fd */
	ino_t whole_inode; /* of the store's whole, and so damaged, file; 0 if there was none */
};

#define PARTIAL_CLOSED ((struct partial){ .fd = -EBADF })

typedef ARRAY(struct section) section_list;

/* No copy, but enough for partial_is_superseded(). */
struct partial partial_closed(struct layerfs_store *store, const struct layerfs_id *id);
/* The copy that was last added to. -ENOENT if there is none. */
int partial_open(struct layerfs_store *store, const struct layerfs_id *id, struct partial *partial,
		 struct layerfs_error *err);
/* The copy of the encoding that begins with @header, made if need be. -EBADMSG for a bad header. */
int partial_open_encoding(struct layerfs_store *store, const struct layerfs_id *id,
			  const uint8_t header[LAYER_HEADER_BYTES], struct partial *partial,
			  struct layerfs_error *err);
void partial_close(struct partial *partial);
/* True if a whole file of the layer has arrived since the copy was opened. */
bool partial_is_superseded(const struct partial *partial);

/* A copy behind a blob. Only so many hold a descriptor; the others open one for each use. */
struct partial_blob {
	struct blob blob;
	struct partial partial;
	struct file_cache cache;
};

/* Takes @partial. */
void partial_blob_init(struct partial_blob *blob, const struct blob_ops *ops,
		       struct partial *partial);
/* The copy, for one use. Close it afterwards. */
struct partial partial_blob_use(const struct partial_blob *blob);
/* For a blob from malloc() that begins with a struct partial_blob. */
void partial_blob_close(struct blob *blob);

/* The chunk that holds the byte at @offset; that byte alone if only the missing tables can tell. */
struct section partial_chunk_at(const struct partial *partial, uint64_t offset);
/* False if no frame holds that byte, or the tables are missing. */
bool partial_find_frame(const struct partial *partial, uint64_t offset, uint64_t *number);

/*
 * The first run of whole chunks that touches @range and is not here. Its size is 0 if none is.
 * Without the tables all frames count as missing, and the run takes just those bytes of them.
 */
struct section partial_next_missing(const struct partial *partial, struct section range);
/* Appends all such runs. Yields 0 or -ENOMEM. */
int partial_list_missing(const struct partial *partial, struct section range, section_list *runs);

static inline bool partial_has(const struct partial *partial, struct section range)
{
	return partial_next_missing(partial, range).size == 0;
}

/*
 * -EREMOTE unless all @len bytes are here. -EBADMSG if they pass the end, or if the whole layer
 * has arrived meanwhile: the reader then opens that.
 */
int partial_read(const struct partial *partial, void *buf, size_t len, uint64_t offset,
		 struct layerfs_error *err);
/* Takes the space for @range, or says why it could not be kept. */
int partial_reserve(const struct partial *partial, struct section range);
/* Keeps whole @chunks, which the caller has checked. */
int partial_write(const struct partial *partial, const void *bytes, struct section chunks);
/* Forgets every chunk that touches @range, and gives its space back. */
void partial_drop(const struct partial *partial, struct section range);

/*
 * Claims keep two readers from fetching the same bytes. They end when their descriptor is closed.
 * Without one (-1) every claim succeeds, which costs only traffic.
 */
int partial_claimant(const struct partial *partial);
bool partial_try_claim(int claimant, struct section range);
void partial_release_claims(int claimant);

/* Keeps others from opening the copy until it is closed. False if one has it open. */
bool partial_try_own(const struct partial *partial);

/* Deletes all copies of a layer. */
void partial_remove(const struct layerfs_store *store, const struct layerfs_id *id);

/* Chunks are numbered in the order of the file. Frames come first, then each of these kinds. */
struct partial_chunks {
	uint64_t index, leaves, tables, end;
};

static inline struct partial_chunks partial_chunks(const struct layer_header *header)
{
	struct partial_chunks first = { .index = header->frame_table.size / FRAME_ENTRY_BYTES };

	first.leaves = first.index + terrapin_leaf_count(header->index.size);
	first.tables = first.leaves + 1;
	first.end = first.tables + (header->page_table.size > 0);
	return first;
}

/* Where in a copy's file its map of chunks lies. */
static inline struct section partial_map(const struct layer_header *header)
{
	return (struct section){ pages_in(header->file_size) * PAGE_BYTES,
				 partial_chunks(header).end };
}
