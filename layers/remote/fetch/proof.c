#include "layers/remote/fetch/proof.h"

#include <xxhash.h>
#include <zstd.h>

#include "layers/read/check.h"
#include "layers/remote/fetch/scratch.h"
#include "support/bytes.h"
#include "support/io.h"

#define HASHES_AT_ONCE ((size_t)128)

struct frame_prover {
	const struct partial *partial;
	const struct frame_key *key;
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

static size_t pages_in_frame(const struct layer_header *header, uint64_t number)
{
	return MIN(header->frame_pages, header->stored_pages - number * header->frame_pages);
}

/* The hashes end the index. */
static uint64_t hash_offset(const struct layer_header *header, uint64_t data_page)
{
	return header->leaves.offset - (header->data_pages - data_page) * SHA256_BYTES;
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

enum verdict proof_of_tables(const struct layer_header *header, const uint8_t *tables)
{
	for (uint64_t i = 0; i < header->data_pages; i++)
		if (load_le(tables + i * PAGE_ENTRY_BYTES, PAGE_ENTRY_BYTES) >=
		    header->stored_pages)
			return VERDICT_WRONG;
	return verdict_of(XXH3_64bits(tables, layer_tables(header).size) ==
				  header->tables_checksum &&
			  frames_leave_no_gap(header, tables + header->page_table.size));
}

enum verdict proof_of_leaves(const struct layer_header *header, const uint8_t *leaves)
{
	return verdict_of(terrapin_leaves_match((const struct terrapin_leaf *)leaves,
						header->index.size, &header->id));
}

enum verdict proof_of_index_block(const struct partial *partial, const uint8_t *bytes,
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

static void fill_key(struct frame_key *key, const struct layer_header *header, const uint8_t *table)
{
	key->data_pages = malloc((header->stored_pages + 1) * sizeof(*key->data_pages));
	for (uint64_t i = 0; key->data_pages && i < header->stored_pages; i++)
		key->data_pages[i] = NO_DATA_PAGE;
	for (uint64_t i = header->data_pages; key->data_pages && i-- > 0;)
		key->data_pages[load_le(table + i * PAGE_ENTRY_BYTES, PAGE_ENTRY_BYTES)] =
			(uint32_t)i;
}

bool frame_key_load(struct frame_key *key, const struct partial *partial)
{
	LOCK_SCOPE(&key->lock);
	const struct layer_header *header = &partial->header;
	const struct section span = layer_tables(header);
	CLEANUP(scratch_free) struct scratch tables = { 0 };
	enum verdict verdict;

	if (!partial_has(partial, header->page_table))
		return false;
	if (key->data_pages)
		return true;
	/* The ID proves the size of the index, and that bounds the tables. */
	if (header->data_pages * SHA256_BYTES > header->index.size ||
	    scratch_reserve(&tables, partial->store, span.size) < 0)
		return false;
	verdict = pread_exact(partial->fd, tables.bytes, span.size, span.offset) < 0
			  ? VERDICT_WRONG
			  : proof_of_tables(header, tables.bytes);
	if (verdict == VERDICT_WRONG)
		partial_drop(partial, header->page_table);
	if (verdict == VERDICT_RIGHT)
		fill_key(key, header, tables.bytes);
	return key->data_pages;
}

void frame_key_destroy(struct frame_key *key)
{
	free(TAKE_PTR(key->data_pages));
}

struct frame_prover *frame_prover_new(const struct partial *partial, const struct frame_key *key)
{
	struct frame_prover *prover = malloc(sizeof(*prover));

	if (!prover)
		return NULL;
	memset(prover, 0, offsetof(struct frame_prover, decoded));
	prover->partial = partial;
	prover->key = key;
	prover->zstd = ZSTD_createDCtx();
	if (!prover->zstd)
		free(TAKE_PTR(prover));
	return prover;
}

void frame_prover_free(struct frame_prover *prover)
{
	if (prover)
		ZSTD_freeDCtx(prover->zstd);
	free(prover);
}

static bool read_hashes(struct frame_prover *prover, uint64_t first, uint64_t count)
{
	const struct partial *partial = prover->partial;
	int ret = partial_read(partial, prover->hashes, count * SHA256_BYTES,
			       hash_offset(&partial->header, first), NULL);

	prover->first_hash = first;
	prover->hash_count = ret == 0 ? count : 0;
	return ret == 0;
}

/* NULL if its block of the index is not here. */
static const uint8_t *find_hash(struct frame_prover *prover, uint64_t data_page)
{
	uint64_t left = prover->partial->header.data_pages - data_page;

	if (data_page - prover->first_hash >= prover->hash_count &&
	    !read_hashes(prover, data_page, MIN(left, HASHES_AT_ONCE)) &&
	    !read_hashes(prover, data_page, 1))
		return NULL;
	return prover->hashes[data_page - prover->first_hash];
}

/* Leaves the frame's pages to be hashed, which can still make its *@verdict wrong. */
static enum verdict open_frame(struct frame_prover *prover, uint64_t number, const uint8_t *bytes,
			       size_t size, uint8_t *room, enum verdict *verdict)
{
	const struct layer_header *header = &prover->partial->header;
	const uint32_t *data_pages = prover->key->data_pages + number * header->frame_pages;
	size_t len = pages_in_frame(header, number) * PAGE_BYTES;

	if (size < len && ZSTD_decompressDCtx(prover->zstd, room, len, bytes, size) != len)
		return VERDICT_WRONG;
	for (size_t i = 0; i < len / PAGE_BYTES; i++) {
		const uint8_t *hash;

		if (data_pages[i] == NO_DATA_PAGE)
			continue;
		hash = find_hash(prover, data_pages[i]);
		if (!hash)
			return VERDICT_OPEN;
		memcpy(prover->expected[prover->count], hash, SHA256_BYTES);
		prover->pages[prover->count] = (size < len ? room : bytes) + i * PAGE_BYTES;
		prover->verdicts[prover->count++] = verdict;
	}
	return VERDICT_RIGHT;
}

static void hash_pages(struct frame_prover *prover)
{
	for (size_t first = 0; first < prover->count; first += MAX_CHECKED_PAGES) {
		uint64_t wrong = pages_check(&prover->pages[first], &prover->expected[first],
					     MIN(prover->count - first, MAX_CHECKED_PAGES));

		for (; wrong; wrong &= wrong - 1)
			*prover->verdicts[first + (size_t)__builtin_ctzll(wrong)] = VERDICT_WRONG;
	}
	prover->count = 0;
}

size_t proof_of_frames(struct frame_prover *prover, const uint8_t *bytes, struct section range,
		       uint64_t first, struct frame_verdict verdicts[MAX_FRAME_VERDICTS])
{
	const struct layer_header *header = &prover->partial->header;
	uint8_t entries[MAX_FRAME_VERDICTS][FRAME_ENTRY_BYTES];
	size_t most = MIN(prover->key ? MAX_FRAME_PAGES / header->frame_pages : MAX_FRAME_VERDICTS,
			  partial_chunks(header).index - first);
	size_t count = 0;

	if (pread_exact(prover->partial->fd, entries, most * FRAME_ENTRY_BYTES,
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
		if (judged->verdict == VERDICT_RIGHT && prover->key)
			judged->verdict = open_frame(prover, first + count, stored, frame.size,
						     prover->decoded[count * header->frame_pages],
						     &judged->verdict);
		at += frame.size;
	}
	if (prover->count)
		hash_pages(prover);
	return count;
}

/* Equal pages are stored once, so a frame may hold pages from far apart. */
static struct section next_missing_hashes(const struct frame_key *key,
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

		if (key->data_pages[stored] == NO_DATA_PAGE)
			continue;
		hash.offset = hash_offset(header, key->data_pages[stored]);
		if (hash.offset >= seen.offset && section_end(hash) <= section_end(seen))
			continue;
		missing = partial_next_missing(partial, hash);
		if (missing.size)
			return missing;
		seen = partial_chunk_at(partial, hash.offset);
	}
	return (struct section){ 0 };
}

struct section proof_next_need(struct frame_key *key, const struct partial *partial,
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
	if (!frame_key_load(key, partial))
		return partial_has(partial, header->page_table) ? none : tables;
	range.offset = MAX(range.offset, header->frames.offset);
	range.size = MIN(end, frames_end) - range.offset;
	return range.size ? next_missing_hashes(key, partial, range) : none;
}
