#include "layers/lazy/copy/chunk_check.h"

#include <xxhash.h>
#include <zstd.h>

#include "layers/lazy/copy/spill_buffer.h"
#include "layers/read/check.h"
#include "support/bytes.h"
#include "support/io.h"

#define HASHES_AT_ONCE ((size_t)128)

struct frame_checker {
	const struct partial *partial;
	const struct reverse_table *reverse;
	ZSTD_DCtx *zstd;

	uint64_t first_hash, hash_count; /* of the data pages whose hashes were read last */
	uint8_t hashes[HASHES_AT_ONCE][SHA256_BYTES];

	/* Pages of several frames, which wait to be hashed together. */
	size_t count;
	const uint8_t *pages[MAX_FRAME_PAGES];
	enum verdict *verdicts[MAX_FRAME_PAGES];
	uint8_t expected[MAX_FRAME_PAGES][SHA256_BYTES];
	uint8_t decoded[MAX_FRAME_PAGES][PAGE_BYTES];
};

static enum verdict verdict_of(bool is_right)
{
	return is_right ? VERDICT_RIGHT : VERDICT_WRONG;
}

static bool frames_leave_no_gap(const struct layer_header *header, const uint8_t *entries)
{
	uint64_t at = header->frames.offset;

	for (uint64_t i = 0; i < header->frame_table.size / FRAME_ENTRY_BYTES; i++) {
		struct frame_entry frame;

		if (frame_entry_decode(entries + i * FRAME_ENTRY_BYTES, header,
				       pages_in_frame(header, i), &frame, NULL) < 0 ||
		    frame.offset != at)
			return false;
		at += frame.size;
	}
	return at == section_end(header->frames);
}

enum verdict chunk_check_tables(const struct layer_header *header, const uint8_t *tables)
{
	for (uint64_t i = 0; i < header->data_pages; i++)
		if (load_le(tables + i * PAGE_ENTRY_BYTES, PAGE_ENTRY_BYTES) >=
		    header->stored_pages)
			return VERDICT_WRONG;
	return verdict_of(XXH3_64bits(tables, layer_tables(header).size) ==
				  header->tables_checksum &&
			  frames_leave_no_gap(header, tables + header->page_table.size));
}

enum verdict chunk_check_leaves(const struct layer_header *header, const uint8_t *leaves)
{
	return verdict_of(terrapin_leaves_match((const struct terrapin_leaf *)leaves,
						header->index.size, &header->id));
}

enum verdict chunk_check_index_block(const struct partial *partial, const uint8_t *bytes,
				     struct section block)
{
	const struct layer_header *header = &partial->header;
	uint64_t number = (block.offset - header->index.offset) / TERRAPIN_BLOCK_BYTES;
	struct terrapin_leaf leaf;

	if (partial_read(partial, &leaf, sizeof(leaf),
			 header->leaves.offset + number * sizeof(leaf), NULL) < 0)
		return VERDICT_OPEN;
	return verdict_of(terrapin_block_matches(bytes, block.size, &leaf));
}

static void fill_reverse_table(struct reverse_table *reverse, const struct layer_header *header,
			       const uint8_t *table)
{
	reverse->data_pages = malloc((header->stored_pages + 1) * sizeof(*reverse->data_pages));
	for (uint64_t i = 0; reverse->data_pages && i < header->stored_pages; i++)
		reverse->data_pages[i] = NO_DATA_PAGE;
	for (uint64_t i = header->data_pages; reverse->data_pages && i-- > 0;)
		reverse->data_pages[load_le(table + i * PAGE_ENTRY_BYTES, PAGE_ENTRY_BYTES)] =
			(uint32_t)i;
}

bool reverse_table_load(struct reverse_table *reverse, const struct partial *partial)
{
	LOCK_SCOPE(&reverse->lock);
	const struct layer_header *header = &partial->header;
	const struct section span = layer_tables(header);
	CLEANUP(spill_buffer_free) struct spill_buffer tables = { 0 };
	enum verdict verdict;

	if (!partial_has(partial, header->page_table))
		return false;
	if (reverse->data_pages)
		return true;
	if (spill_buffer_reserve(&tables, partial->store, span.size) < 0)
		return false;
	verdict = pread_exact(partial->fd, tables.bytes, span.size, span.offset) < 0
			  ? VERDICT_WRONG
			  : chunk_check_tables(header, tables.bytes);
	if (verdict == VERDICT_WRONG)
		partial_drop(partial, header->page_table);
	if (verdict == VERDICT_RIGHT)
		fill_reverse_table(reverse, header, tables.bytes);
	return reverse->data_pages;
}

void reverse_table_destroy(struct reverse_table *reverse)
{
	free(TAKE_PTR(reverse->data_pages));
}

struct frame_checker *frame_checker_new(const struct partial *partial,
					const struct reverse_table *reverse)
{
	struct frame_checker *checker = malloc(sizeof(*checker));

	if (!checker)
		return NULL;
	memset(checker, 0, offsetof(struct frame_checker, decoded));
	checker->partial = partial;
	checker->reverse = reverse;
	checker->zstd = ZSTD_createDCtx();
	if (!checker->zstd)
		free(TAKE_PTR(checker));
	return checker;
}

void frame_checker_free(struct frame_checker *checker)
{
	if (checker)
		ZSTD_freeDCtx(checker->zstd);
	free(checker);
}

static bool read_hashes(struct frame_checker *checker, uint64_t first, uint64_t count)
{
	const struct partial *partial = checker->partial;
	int ret = partial_read(partial, checker->hashes, count * SHA256_BYTES,
			       layer_hash_offset(&partial->header, first), NULL);

	checker->first_hash = first;
	checker->hash_count = ret == 0 ? count : 0;
	return ret == 0;
}

/* NULL if its block of the index is not here. */
static const uint8_t *find_hash(struct frame_checker *checker, uint64_t data_page)
{
	uint64_t left = checker->partial->header.data_pages - data_page;

	if (data_page - checker->first_hash >= checker->hash_count &&
	    !read_hashes(checker, data_page, MIN(left, HASHES_AT_ONCE)) &&
	    !read_hashes(checker, data_page, 1))
		return NULL;
	return checker->hashes[data_page - checker->first_hash];
}

/* Leaves the frame's pages to be hashed, which can still make its *@verdict wrong. */
static enum verdict open_frame(struct frame_checker *checker, uint64_t number, const uint8_t *bytes,
			       size_t size, uint8_t *room, enum verdict *verdict)
{
	const struct layer_header *header = &checker->partial->header;
	const uint32_t *data_pages = checker->reverse->data_pages + number * header->frame_pages;
	size_t len = pages_in_frame(header, number) * PAGE_BYTES;

	if (size < len && ZSTD_decompressDCtx(checker->zstd, room, len, bytes, size) != len)
		return VERDICT_WRONG;
	for (size_t i = 0; i < len / PAGE_BYTES; i++) {
		const uint8_t *hash;

		if (data_pages[i] == NO_DATA_PAGE)
			continue;
		hash = find_hash(checker, data_pages[i]);
		if (!hash)
			return VERDICT_OPEN;
		memcpy(checker->expected[checker->count], hash, SHA256_BYTES);
		checker->pages[checker->count] = (size < len ? room : bytes) + i * PAGE_BYTES;
		checker->verdicts[checker->count++] = verdict;
	}
	return VERDICT_RIGHT;
}

static void hash_pages(struct frame_checker *checker)
{
	for (size_t first = 0; first < checker->count; first += MAX_CHECKED_PAGES) {
		uint64_t wrong = pages_check(&checker->pages[first], &checker->expected[first],
					     MIN(checker->count - first, MAX_CHECKED_PAGES));

		for (; wrong; wrong &= wrong - 1)
			*checker->verdicts[first + (size_t)__builtin_ctzll(wrong)] = VERDICT_WRONG;
	}
	checker->count = 0;
}

size_t chunk_check_frames(struct frame_checker *checker, const uint8_t *bytes, struct section range,
			  uint64_t first, struct frame_verdict verdicts[MAX_FRAME_VERDICTS])
{
	const struct layer_header *header = &checker->partial->header;
	uint8_t entries[MAX_FRAME_VERDICTS][FRAME_ENTRY_BYTES];
	size_t most =
		MIN(checker->reverse ? MAX_FRAME_PAGES / header->frame_pages : MAX_FRAME_VERDICTS,
		    partial_chunks(header).index - first);
	size_t count = 0;

	if (pread_exact(checker->partial->fd, entries, most * FRAME_ENTRY_BYTES,
			header->frame_table.offset + first * FRAME_ENTRY_BYTES) < 0)
		return 0;
	for (uint64_t at = range.offset; count < most; count++) {
		struct frame_verdict *judged = &verdicts[count];
		const uint8_t *stored = bytes + (at - range.offset);
		struct frame_entry frame;

		if (frame_entry_decode(entries[count], header,
				       pages_in_frame(header, first + count), &frame, NULL) < 0 ||
		    frame.offset != at || at + frame.size > section_end(range))
			break;
		judged->frame = (struct section){ at, frame.size };
		judged->verdict = verdict_of(frame_checksum(stored, frame.size) == frame.checksum);
		if (judged->verdict == VERDICT_RIGHT && checker->reverse)
			judged->verdict = open_frame(checker, first + count, stored, frame.size,
						     checker->decoded[count * header->frame_pages],
						     &judged->verdict);
		at += frame.size;
	}
	if (checker->count)
		hash_pages(checker);
	return count;
}

/* Equal pages are stored once, so a frame may hold pages from far apart. */
static struct section next_missing_hashes(const struct reverse_table *reverse,
					  const struct partial *partial, struct section frames)
{
	const struct layer_header *header = &partial->header;
	struct section seen = { 0 };
	uint64_t first, last;

	if (partial_has(partial, header->index) ||
	    !partial_find_frame(partial, frames.offset, &first) ||
	    !partial_find_frame(partial, section_end(frames) - 1, &last))
		return seen;
	for (uint64_t stored = first * header->frame_pages;
	     stored < MIN((last + 1) * header->frame_pages, header->stored_pages); stored++) {
		struct section hash = { 0, SHA256_BYTES }, missing;

		if (reverse->data_pages[stored] == NO_DATA_PAGE)
			continue;
		hash.offset = layer_hash_offset(header, reverse->data_pages[stored]);
		if (hash.offset >= seen.offset && section_end(hash) <= section_end(seen))
			continue;
		missing = partial_next_missing(partial, hash);
		if (missing.size)
			return missing;
		seen = partial_chunk_at(partial, hash.offset);
	}
	return (struct section){ 0 };
}

struct section chunk_check_next_need(struct reverse_table *reverse, const struct partial *partial,
				     struct section range)
{
	const struct layer_header *header = &partial->header;
	const struct section tables = layer_tables(header), none = { 0 };
	uint64_t end = section_end(range), frames_end = section_end(header->frames);

	if (range.offset <= header->leaves.offset && end == header->file_size)
		return none;
	if (!partial_has(partial, header->leaves))
		return range.offset == header->leaves.offset ? none : header->leaves;
	if (range.offset >= frames_end)
		return none;
	if (!reverse_table_load(reverse, partial))
		return partial_has(partial, header->page_table) ? none : tables;
	range.offset = MAX(range.offset, header->frames.offset);
	range.size = MIN(end, frames_end) - range.offset;
	return range.size ? next_missing_hashes(reverse, partial, range) : none;
}
