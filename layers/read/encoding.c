#include "layers/read/encoding.h"

#include <inttypes.h>

#include "support/bytes.h"

#define ENTRIES_AT_ONCE ((size_t)64)

static int read_header(struct encoding *encoding, const struct layerfs_id *id,
		       const struct read_mode *mode, struct layerfs_error *err)
{
	struct layer_header *header = &encoding->header;
	uint8_t bytes[LAYER_HEADER_BYTES];
	int ret = encoding_read(encoding, bytes, sizeof(bytes), 0, mode, err);

	if (ret == 0)
		ret = layer_header_decode(bytes, header, err);
	if (ret < 0)
		return ret;
	if (!id_equal(&header->id, id))
		return error_set(err, -EBADMSG, "its file holds another layer, %s",
				 id_hex(&header->id).text);
	if (header->file_size != encoding->blob->size)
		return error_set(
			err, -EBADMSG,
			"its file is %s: it has %" PRIu64 " bytes and should have %" PRIu64,
			encoding->blob->size < header->file_size ? "truncated" : "too long",
			encoding->blob->size, header->file_size);
	return 0;
}

int encoding_open(struct blob *blob, const struct layerfs_id *id, const struct read_mode *mode,
		  struct encoding **out, struct layerfs_error *err)
{
	static _Atomic uint64_t last_serial;
	struct encoding *encoding = calloc(1, sizeof(*encoding));
	int ret;

	if (!encoding) {
		blob_close(blob);
		return error_no_memory(err);
	}
	encoding->refs = 1;
	encoding->serial = ++last_serial;
	encoding->blob = blob;
	ret = read_header(encoding, id, mode, err);
	if (ret < 0) {
		if (ret == -EBADMSG)
			encoding_reject(encoding, 0, LAYER_HEADER_BYTES);
		encoding_unref(encoding);
		return ret; /* NOLINT(clang-analyzer-unix.Malloc): that was the last reference */
	}
	block_cache_init(&encoding->page_table, encoding->header.page_table.size,
			 TABLE_BLOCK_BYTES);
	block_cache_init(&encoding->frame_table, encoding->header.frame_table.size,
			 TABLE_BLOCK_BYTES);
	*out = encoding;
	return 0;
}

struct encoding *encoding_ref(struct encoding *encoding)
{
	encoding->refs++;
	return encoding;
}

void encoding_unref(struct encoding *encoding)
{
	if (!encoding || --encoding->refs > 0)
		return;
	block_cache_destroy(&encoding->page_table);
	block_cache_destroy(&encoding->frame_table);
	blob_close(encoding->blob);
	free(encoding);
}

struct table {
	struct encoding *encoding;
	uint64_t offset;
	const struct read_mode *mode;
};

static int load_table_block(void *context, void *block, size_t len, uint64_t offset,
			    struct layerfs_error *err)
{
	const struct table *table = context;

	return encoding_read(table->encoding, block, len, table->offset + offset, table->mode, err);
}

static int read_page_entries(struct encoding *encoding, uint64_t first, size_t count,
			     uint8_t *entries, const struct read_mode *mode,
			     struct layerfs_error *err)
{
	struct table table = { encoding, encoding->header.page_table.offset, mode };

	return block_cache_read(&encoding->page_table, load_table_block, &table, entries,
				count * PAGE_ENTRY_BYTES, first * PAGE_ENTRY_BYTES, err);
}

static int locate_frame(struct encoding *encoding, uint64_t frame, struct page_location *location,
			const struct read_mode *mode, struct layerfs_error *err)
{
	const struct layer_header *header = &encoding->header;
	struct table table = { encoding, header->frame_table.offset, mode };
	uint8_t entry[FRAME_ENTRY_BYTES];
	int ret = block_cache_read(&encoding->frame_table, load_table_block, &table, entry,
				   sizeof(entry), frame * FRAME_ENTRY_BYTES, err);

	if (ret < 0)
		return ret;
	location->frame_pages = pages_in_frame(header, frame);
	return frame_entry_decode(entry, header, location->frame_pages, &location->frame, err);
}

int encoding_locate(struct encoding *encoding, uint64_t first, size_t count,
		    struct page_location *locations, const struct read_mode *mode,
		    struct layerfs_error *err)
{
	const struct layer_header *header = &encoding->header;
	uint8_t entries[ENTRIES_AT_ONCE * PAGE_ENTRY_BYTES];
	uint64_t last_frame = UINT64_MAX;
	struct page_location location = { 0 };

	for (size_t i = 0; i < count; i++) {
		size_t at = i % ENTRIES_AT_ONCE;
		uint32_t stored;
		int ret = 0;

		if (at == 0)
			ret = read_page_entries(encoding, first + i,
						MIN(count - i, ENTRIES_AT_ONCE), entries, mode,
						err);
		if (ret < 0)
			return ret;
		stored = (uint32_t)load_le(entries + at * PAGE_ENTRY_BYTES, PAGE_ENTRY_BYTES);
		if (stored >= header->stored_pages)
			return error_set(err, -EBADMSG, "the page table is damaged");
		if (stored / header->frame_pages != last_frame) {
			last_frame = stored / header->frame_pages;
			ret = locate_frame(encoding, last_frame, &location, mode, err);
			if (ret < 0)
				return ret;
		}
		location.slot = stored % header->frame_pages;
		locations[i] = location;
	}
	return 0;
}

void encoding_reject(struct encoding *encoding, uint64_t offset, uint64_t len)
{
	if (encoding->blob->ops->reject && len > 0)
		encoding->blob->ops->reject(encoding->blob, offset, len);
}

/* The check cannot tell which was wrong: the frame or either table's entry. */
void encoding_reject_page(struct encoding *encoding, uint64_t data_page)
{
	const struct layer_header *header = &encoding->header;
	uint8_t entry[PAGE_ENTRY_BYTES];
	struct page_location location;
	uint64_t stored;

	if (!encoding->blob->ops->reject ||
	    read_page_entries(encoding, data_page, 1, entry, BLOB_NO_WAIT, NULL) < 0)
		return;
	stored = load_le(entry, sizeof(entry));
	if (stored < header->stored_pages) {
		uint64_t frame = stored / header->frame_pages;

		if (locate_frame(encoding, frame, &location, BLOB_NO_WAIT, NULL) == 0)
			encoding_reject(encoding, location.frame.offset, location.frame.size);
		encoding_reject(encoding, header->frame_table.offset + frame * FRAME_ENTRY_BYTES,
				FRAME_ENTRY_BYTES);
	}
	encoding_reject(encoding, header->page_table.offset + data_page * PAGE_ENTRY_BYTES,
			PAGE_ENTRY_BYTES);
}
