#include "layers/read/format.h"

#include <inttypes.h>
#include <stdio.h>
#include <strings.h>
#include <xxhash.h>
#include <zstd.h>

#include "support/bytes.h"
#include "support/error.h"
#include "support/text.h"
#include "verify/terrapin.h"

#define FRAME_HINTS_AT 11
#define FRAME_IS_SHARED 1
#define MAGIC_BYTES 8
#define HEADER_RESERVED_AT 96
#define HEADER_CHECKSUM_AT 120
#define MAX_FILE_PAGES (MAX_FILE_BYTES / PAGE_BYTES)
#define MAX_INDEX_BYTES                                                                            \
	(INDEX_HEADER_BYTES + MAX_LAYER_EXTENTS * EXTENT_BYTES + MAX_FILE_PAGES * SHA256_BYTES)

static const uint8_t layer_magic[MAGIC_BYTES] = "lfslayer", index_magic[MAGIC_BYTES] = "lfsindex";

void layer_header_place(struct layer_header *header)
{
	struct section *order[] = { &header->frames, &header->index, &header->leaves,
				    &header->page_table, &header->frame_table };

	header->leaves.size = terrapin_leaf_count(header->index.size) * SHA256_BYTES;
	header->page_table.size = header->data_pages * PAGE_ENTRY_BYTES;
	header->frame_table.size =
		div_round_up(header->stored_pages, header->frame_pages) * FRAME_ENTRY_BYTES;
	header->file_size = LAYER_HEADER_BYTES;
	for (size_t i = 0; i < ARRAY_SIZE(order); i++) {
		order[i]->offset = header->file_size;
		header->file_size += order[i]->size;
	}
}

void layer_header_encode(const struct layer_header *header, uint8_t bytes[LAYER_HEADER_BYTES])
{
	memset(bytes, 0, LAYER_HEADER_BYTES);
	memcpy(bytes, layer_magic, sizeof(layer_magic));
	store_le(bytes + 8, 4, STORE_FORMAT);
	store_le(bytes + 12, 1, (uint64_t)header->compression.codec);
	store_le(bytes + 13, 1, (uint64_t)header->compression.level);
	store_le(bytes + 14, 2, header->frame_pages);
	memcpy(bytes + 16, header->id.bytes, sizeof(header->id));
	store_le(bytes + 48, 8, header->data_pages);
	store_le(bytes + 56, 8, header->stored_pages);
	store_le(bytes + 64, 8, header->frames.size);
	store_le(bytes + 80, 8, header->index.size);
	store_le(bytes + 88, 8, header->tables_checksum);
	store_le(bytes + HEADER_CHECKSUM_AT, 8, XXH3_64bits(bytes, HEADER_CHECKSUM_AT));
}

static bool header_is_within_limits(const struct layer_header *header)
{
	return header->frame_pages >= 1 && header->frame_pages <= MAX_FRAME_PAGES &&
	       header->data_pages <= MAX_FILE_PAGES && header->stored_pages <= header->data_pages &&
	       header->frames.size <= header->stored_pages * PAGE_BYTES &&
	       header->index.size >= INDEX_HEADER_BYTES + header->data_pages * SHA256_BYTES &&
	       header->index.size <= MAX_INDEX_BYTES;
}

int layer_header_decode(const uint8_t bytes[LAYER_HEADER_BYTES], struct layer_header *header,
			struct layerfs_error *err)
{
	uint64_t format = load_le(bytes + 8, 4);

	if (memcmp(bytes, layer_magic, MAGIC_BYTES) != 0)
		return error_set(err, -EBADMSG, "not a layer file");
	/* First, so that damage is never taken for a newer format. */
	if (load_le(bytes + HEADER_CHECKSUM_AT, 8) != XXH3_64bits(bytes, HEADER_CHECKSUM_AT))
		return error_set(err, -EBADMSG, "the header is damaged");
	if (format != STORE_FORMAT)
		return error_set(err, -EPROTONOSUPPORT,
				 "it has format %" PRIu64 ", and this layerfs reads format %d; "
				 "upgrade layerfs",
				 format, STORE_FORMAT);
	if (bytes[12] > LAYERFS_CODEC_NONE ||
	    !bytes_are_zero(bytes + HEADER_RESERVED_AT, HEADER_CHECKSUM_AT - HEADER_RESERVED_AT))
		return error_set(err, -EPROTONOSUPPORT, "it has a newer encoding; upgrade layerfs");
	if (load_le(bytes + 72, 8) != 0)
		return error_set(
			err, -EPROTONOSUPPORT,
			"it has a zstd dictionary, which layerfs neither writes nor reads");

	*header = (struct layer_header){
		.compression = { .codec = bytes[12], .level = (int8_t)bytes[13] },
		.frame_pages = (uint32_t)load_le(bytes + 14, 2),
		.data_pages = load_le(bytes + 48, 8),
		.stored_pages = load_le(bytes + 56, 8),
		.frames.size = load_le(bytes + 64, 8),
		.index.size = load_le(bytes + 80, 8),
		.tables_checksum = load_le(bytes + 88, 8),
	};
	memcpy(header->id.bytes, bytes + 16, sizeof(header->id));
	if (!header_is_within_limits(header))
		return error_set(err, -EBADMSG, "the header's sizes are out of range");
	layer_header_place(header);
	return 0;
}

void index_header_encode(const struct index_header *header, uint8_t bytes[INDEX_HEADER_BYTES])
{
	memcpy(bytes, index_magic, sizeof(index_magic));
	store_le(bytes + 8, 8, header->length);
	store_le(bytes + 16, 8, header->extent_count);
	store_le(bytes + 24, 8, header->data_pages);
	memcpy(bytes + 32, header->base.bytes, sizeof(header->base));
}

int index_header_decode(const uint8_t bytes[INDEX_HEADER_BYTES], uint64_t index_size,
			struct index_header *header, struct layerfs_error *err)
{
	if (memcmp(bytes, index_magic, MAGIC_BYTES) != 0)
		return error_set(err, -EBADMSG, "the ID is not that of a layer's index");
	header->length = load_le(bytes + 8, 8);
	header->extent_count = load_le(bytes + 16, 8);
	header->data_pages = load_le(bytes + 24, 8);
	memcpy(header->base.bytes, bytes + 32, sizeof(header->base));

	if (header->length > MAX_FILE_BYTES)
		return error_set(err, -EBADMSG, "the file is longer than the limit of %s",
				 size_text(MAX_FILE_BYTES).text);
	if (header->extent_count > MAX_LAYER_EXTENTS)
		return error_set(err, -EBADMSG, "more extents than the limit of %" PRIu64,
				 MAX_LAYER_EXTENTS);
	if (header->data_pages > pages_in(header->length) ||
	    index_hash_offset(header, header->data_pages) != index_size)
		return error_set(err, -EBADMSG, "the index's counts do not match its size");
	return 0;
}

const char *extent_kind_name(enum extent_kind kind)
{
	return kind == EXTENT_DATA ? "data" : kind == EXTENT_ZERO ? "zero" : "copy";
}

bool extent_continues(const struct extent *previous, const struct extent *next)
{
	return previous->kind == next->kind && previous->page + previous->count == next->page &&
	       (next->kind != EXTENT_COPY || previous->source + previous->count == next->source);
}

void extent_encode(const struct extent *extent, uint8_t bytes[EXTENT_BYTES])
{
	store_le(bytes, 1, extent->kind);
	store_le(bytes + 1, 5, extent->page);
	store_le(bytes + 6, 5, extent->count);
	store_le(bytes + 11, 5, extent->kind == EXTENT_COPY ? extent->source : 0);
}

int extent_decode(const uint8_t bytes[EXTENT_BYTES], uint64_t file_pages, struct extent *extent,
		  struct layerfs_error *err)
{
	if (bytes[0] < EXTENT_DATA || bytes[0] > EXTENT_COPY)
		return error_set(err, -EBADMSG, "an extent has the unknown kind %d", bytes[0]);
	*extent = (struct extent){
		.kind = bytes[0],
		.page = load_le(bytes + 1, 5),
		.count = load_le(bytes + 6, 5),
		.source = load_le(bytes + 11, 5),
	};
	if (extent->count == 0)
		return error_set(err, -EBADMSG, "an extent is empty");
	if (extent->page + extent->count > file_pages)
		return error_set(err, -EBADMSG, "an extent passes the end");
	if (extent->kind != EXTENT_COPY && extent->source != 0)
		return error_set(err, -EBADMSG, "an extent that is no copy has a source");
	return 0;
}

uint32_t frame_checksum(const void *bytes, size_t len)
{
	return (uint32_t)XXH3_64bits(bytes, len);
}

void frame_entry_encode(const struct frame_entry *frame, uint8_t bytes[FRAME_ENTRY_BYTES])
{
	store_le(bytes, 8, frame->offset);
	store_le(bytes + 8, 3, frame->size);
	bytes[FRAME_HINTS_AT] = frame->is_shared ? FRAME_IS_SHARED : 0;
	store_le(bytes + 12, 4, frame->checksum);
}

void frame_entry_share(uint8_t bytes[FRAME_ENTRY_BYTES])
{
	bytes[FRAME_HINTS_AT] |= FRAME_IS_SHARED;
}

int frame_entry_decode(const uint8_t bytes[FRAME_ENTRY_BYTES], const struct layer_header *header,
		       size_t pages, struct frame_entry *frame, struct layerfs_error *err)
{
	uint64_t end = header->frames.offset + header->frames.size;

	*frame = (struct frame_entry){
		.offset = load_le(bytes, 8),
		.size = (uint32_t)load_le(bytes + 8, 3),
		.checksum = (uint32_t)load_le(bytes + 12, 4),
		.is_shared = bytes[FRAME_HINTS_AT] & FRAME_IS_SHARED,
	};
	if (frame->size == 0 || frame->size > pages * PAGE_BYTES ||
	    frame->offset < header->frames.offset || frame->offset > end ||
	    frame->size > end - frame->offset)
		return error_set(err, -EBADMSG, "the frame table is damaged");
	return 0;
}

int compression_check(struct layerfs_compression compression, struct layerfs_error *err)
{
	if (compression.codec != LAYERFS_CODEC_ZSTD && compression.codec != LAYERFS_CODEC_NONE)
		return error_set(err, -EINVAL, "unknown compression %d", compression.codec);
	if (compression.level < INT8_MIN || compression.level > ZSTD_maxCLevel())
		return error_set(err, -EINVAL,
				 "no such zstd level; use 1 to %d, or a negative one for speed",
				 ZSTD_maxCLevel());
	return 0;
}

int layerfs_compression_parse(const char *text, struct layerfs_compression *compression,
			      struct layerfs_error *err)
{
	const char *level;
	uint64_t size;
	bool fast;

	*compression = (struct layerfs_compression){ .codec = LAYERFS_CODEC_ZSTD };
	if (strcasecmp(text, "none") == 0)
		compression->codec = LAYERFS_CODEC_NONE;
	if (strcasecmp(text, "none") == 0 || strcasecmp(text, "zstd") == 0)
		return 0;
	if (strncasecmp(text, "zstd:", strlen("zstd:")) != 0)
		return error_set(err, -EINVAL,
				 "unknown compression '%s'; use zstd, zstd:LEVEL or none", text);

	level = text + strlen("zstd:");
	fast = *level == '-';
	if (!decimal_parse(level + fast, strlen(level + fast), &size) || size > INT16_MAX)
		size = INT16_MAX;
	compression->level = fast ? -(int32_t)size : (int32_t)size;
	if (compression_check(*compression, err) < 0)
		return error_context(err, -EINVAL, "compression '%s'", text);
	return 0;
}

struct compression_text compression_text(struct layerfs_compression compression)
{
	struct compression_text out = { "none" };

	if (compression.codec == LAYERFS_CODEC_ZSTD)
		snprintf(out.text, sizeof(out.text), "zstd:%d",
			 compression.level ? compression.level : DEFAULT_ZSTD_LEVEL);
	return out;
}
