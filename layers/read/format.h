/* The bytes of a layer file, as docs/format.md gives them. No I/O. */
#pragma once

#include <layerfs/store.h>

#include "layers/store/limits.h"
#include "verify/sha256.h"

#define LAYER_HEADER_BYTES ((size_t)128)
#define INDEX_HEADER_BYTES ((size_t)64)
#define EXTENT_BYTES ((size_t)16)
#define PAGE_ENTRY_BYTES ((size_t)4)
#define FRAME_ENTRY_BYTES ((size_t)16)

struct section {
	uint64_t offset, size;
};

static inline uint64_t section_end(struct section section)
{
	return section.offset + section.size;
}

/* Outside the ID, and so untrusted: it says where to look, never what is true. */
struct layer_header {
	struct layerfs_id id;
	struct layerfs_compression compression;
	uint32_t frame_pages;  /* in every frame but the last */
	uint64_t data_pages;   /* each has an entry in the page table */
	uint64_t stored_pages; /* in the frames; equal data pages share one */
	uint64_t tables_checksum;

	/* In the order of the file, with no gaps. layer_header_place() derives most of them. */
	struct section frames, index, leaves, page_table, frame_table;
	uint64_t file_size;
};

static inline uint32_t pages_in_frame(const struct layer_header *header, uint64_t frame)
{
	return (uint32_t)MIN(header->frame_pages,
			     header->stored_pages - frame * header->frame_pages);
}

/* Where in the file the hash of a data page is. The hashes end the index. */
static inline uint64_t layer_hash_offset(const struct layer_header *header, uint64_t data_page)
{
	return header->leaves.offset - (header->data_pages - data_page) * SHA256_BYTES;
}

/* All that follows the frames. */
static inline struct section layer_metadata(const struct layer_header *header)
{
	return (struct section){ header->index.offset, header->file_size - header->index.offset };
}

/* The page table and the frame table, which tables_checksum covers. */
static inline struct section layer_tables(const struct layer_header *header)
{
	return (struct section){ header->page_table.offset,
				 header->file_size - header->page_table.offset };
}

/* From the page counts and the sizes of the frames and the index. */
void layer_header_place(struct layer_header *header);
void layer_header_encode(const struct layer_header *header, uint8_t bytes[LAYER_HEADER_BYTES]);
/* -EBADMSG, or -EPROTONOSUPPORT for a newer format. */
int layer_header_decode(const uint8_t bytes[LAYER_HEADER_BYTES], struct layer_header *header,
			struct layerfs_error *err);

struct index_header {
	uint64_t length; /* of the file, in bytes */
	uint64_t extent_count;
	uint64_t data_pages;
	struct layerfs_id base; /* where copy extents point; zero without any */
};

void index_header_encode(const struct index_header *header, uint8_t bytes[INDEX_HEADER_BYTES]);
int index_header_decode(const uint8_t bytes[INDEX_HEADER_BYTES], uint64_t index_size,
			struct index_header *header, struct layerfs_error *err);

/* Where in the index the hash of data page number @data_page is. */
static inline uint64_t index_hash_offset(const struct index_header *header, uint64_t data_page)
{
	return INDEX_HEADER_BYTES + header->extent_count * EXTENT_BYTES + data_page * SHA256_BYTES;
}

enum extent_kind {
	EXTENT_DATA = 1,
	EXTENT_ZERO = 2,
	EXTENT_COPY = 3,
};

/* In pages. */
struct extent {
	uint64_t page, count;
	/* Data: the number of its first data page (not stored). Copy: a page of the base's file. */
	uint64_t source;
	enum extent_kind kind;
};

const char *extent_kind_name(enum extent_kind kind);
/* True if @next must be stored as a part of @previous. */
bool extent_continues(const struct extent *previous, const struct extent *next);
void extent_encode(const struct extent *extent, uint8_t bytes[EXTENT_BYTES]);
int extent_decode(const uint8_t bytes[EXTENT_BYTES], uint64_t file_pages, struct extent *extent,
		  struct layerfs_error *err);

struct frame_entry {
	uint64_t offset;   /* in the file */
	uint32_t size;	   /* raw pages if it is their size, else zstd */
	uint32_t checksum; /* lets verify see damage that changes no page */
	bool is_shared;	   /* a hint: one of its pages holds several data pages */
};

uint32_t frame_checksum(const void *bytes, size_t len);
void frame_entry_encode(const struct frame_entry *frame, uint8_t bytes[FRAME_ENTRY_BYTES]);
/* Sets is_shared in an entry that is already encoded. */
void frame_entry_share(uint8_t bytes[FRAME_ENTRY_BYTES]);
/* Decodes the entry of a frame of @pages, which must lie within the frames section. */
int frame_entry_decode(const uint8_t bytes[FRAME_ENTRY_BYTES], const struct layer_header *header,
		       size_t pages, struct frame_entry *frame, struct layerfs_error *err);

/* On frames this small it is as fast as level 1, and saves another percent. */
#define DEFAULT_ZSTD_LEVEL 2

int compression_check(struct layerfs_compression compression, struct layerfs_error *err);
struct compression_text {
	char text[20];
};
struct compression_text compression_text(struct layerfs_compression compression);
