#include "layers/remote/fetch/sieve.h"

#include <fcntl.h>

#include "support/io.h"

#define BATCH_BYTES (256 * KIB)
#define WRITEBACK_BYTES (4 * MIB)

static bool is_held(const struct sieve *sieve, struct section range)
{
	return range.size && range.offset >= sieve->held.offset &&
	       section_end(range) <= section_end(sieve->held);
}

static const uint8_t *held_at(const struct sieve *sieve, uint64_t offset)
{
	return sieve->scratch.bytes + (offset - sieve->held.offset);
}

static void keep(struct sieve *sieve, struct section chunks)
{
	int ret = partial_write(sieve->partial, held_at(sieve, chunks.offset), chunks);

	if (ret < 0) {
		sieve->failure = ret;
		sieve->bytes_not_kept += chunks.size;
	}
	/* The disk may as well work while the network does. */
	sieve->unsynced += chunks.size;
	if (sieve->unsynced >= WRITEBACK_BYTES) {
		sync_file_range(sieve->partial->fd, 0, (off_t)section_end(chunks),
				SYNC_FILE_RANGE_WRITE);
		sieve->unsynced = 0;
	}
}

static void carry_out(struct sieve *sieve, struct section chunks, enum verdict verdict)
{
	if (chunks.size == 0)
		return;
	if (verdict == VERDICT_RIGHT && !sieve->reviews)
		keep(sieve, chunks);
	if (verdict == VERDICT_WRONG && sieve->reviews)
		partial_drop(sieve->partial, chunks);
	sieve->wrong_chunks += verdict == VERDICT_WRONG;
}

static bool awaits_verdict(const struct sieve *sieve, struct section chunk)
{
	return is_held(sieve, chunk) && partial_has(sieve->partial, chunk) == sieve->reviews;
}

static void settle_index(struct sieve *sieve)
{
	const struct partial *partial = sieve->partial;
	const struct layer_header *header = &partial->header;
	uint64_t end = MIN(section_end(sieve->held), header->leaves.offset);

	if (awaits_verdict(sieve, header->leaves))
		carry_out(sieve, header->leaves,
			  proof_of_leaves(header, held_at(sieve, header->leaves.offset)));
	for (uint64_t at = MAX(sieve->held.offset, header->index.offset); at < end;) {
		const struct section block = partial_chunk_at(partial, at);

		if (awaits_verdict(sieve, block))
			carry_out(
				sieve, block,
				proof_of_index_block(partial, held_at(sieve, block.offset), block));
		at = section_end(block);
	}
}

/* They replace those that are here, since only their frames can show that tables were forged. */
static void settle_tables(struct sieve *sieve)
{
	const struct layer_header *header = &sieve->partial->header;
	const struct section tables = layer_tables(header);

	if (is_held(sieve, tables))
		carry_out(sieve, tables, proof_of_tables(header, held_at(sieve, tables.offset)));
}

static bool can_judge_frames(const struct sieve *sieve)
{
	return sieve->key ? frame_key_load(sieve->key, sieve->partial)
			  : partial_has(sieve->partial, sieve->partial->header.frame_table);
}

/* Neighbours that are right go into the copy in one write. */
static void judge_frames(struct sieve *sieve, struct section range)
{
	const struct section first = partial_chunk_at(sieve->partial, range.offset);
	uint64_t at = first.offset < range.offset ? section_end(first) : range.offset, number;
	uint64_t end = MIN(section_end(range), section_end(sieve->held));
	struct frame_verdict verdicts[MAX_FRAME_VERDICTS];
	struct section right = { at, 0 };
	size_t count = 1;

	if (!partial_find_frame(sieve->partial, at, &number))
		return;
	for (; at < end && count > 0; number += count) {
		count = proof_of_frames(sieve->prover, held_at(sieve, at),
					(struct section){ at, end - at }, number, verdicts);
		for (size_t i = 0; i < count; i++) {
			at = section_end(verdicts[i].frame);
			if (verdicts[i].verdict == VERDICT_RIGHT) {
				right.size = at - right.offset;
				continue;
			}
			carry_out(sieve, right, VERDICT_RIGHT);
			carry_out(sieve, verdicts[i].frame, verdicts[i].verdict);
			right = (struct section){ at, 0 };
		}
	}
	carry_out(sieve, right, VERDICT_RIGHT);
}

static void settle_frames(struct sieve *sieve)
{
	const struct section frames = sieve->partial->header.frames;
	uint64_t start = MAX(sieve->held.offset, frames.offset);
	uint64_t end = MIN(section_end(sieve->held), section_end(frames));

	if (start >= end || !can_judge_frames(sieve))
		return;
	if (!sieve->prover)
		sieve->prover = frame_prover_new(sieve->partial, sieve->key);
	if (!sieve->prover)
		sieve->failure = -ENOMEM;
	else if (sieve->reviews ||
		 !partial_has(sieve->partial, (struct section){ start, end - start }))
		judge_frames(sieve, (struct section){ start, end - start });
}

void sieve_settle(struct sieve *sieve)
{
	if (sieve->held.size && sieve->scratch.bytes) {
		settle_index(sieve);
		settle_tables(sieve);
		settle_frames(sieve);
	}
	sieve->held = (struct section){ 0 };
	sieve->hold_until = 0;
}

/* How far the stream must get before the chunk at @offset can be judged. */
static uint64_t horizon(const struct sieve *sieve, uint64_t offset, uint64_t stream_end)
{
	const struct partial *partial = sieve->partial;
	const struct layer_header *header = &partial->header;
	uint64_t frames_end = section_end(header->frames);

	if (offset < frames_end) {
		if (stream_end > frames_end &&
		    !(can_judge_frames(sieve) && partial_has(partial, header->index)))
			return stream_end;
		offset = MIN(offset + BATCH_BYTES, frames_end) - 1;
	} else if (offset < header->leaves.offset && stream_end > header->leaves.offset) {
		return stream_end;
	}
	return MIN(section_end(partial_chunk_at(partial, offset)), stream_end);
}

void sieve_pour(struct sieve *sieve, const uint8_t *bytes, struct section range,
		uint64_t stream_end)
{
	if (range.offset != section_end(sieve->held))
		sieve_settle(sieve);
	for (uint64_t at = range.offset, len; at < section_end(range); at += len) {
		if (sieve->held.size == 0) {
			int ret;

			sieve->held.offset = at;
			sieve->hold_until = horizon(sieve, at, stream_end);
			ret = scratch_reserve(&sieve->scratch, sieve->partial->store,
					      sieve->hold_until - at);
			sieve->failure = ret < 0 ? ret : sieve->failure;
		}
		len = MIN(section_end(range), sieve->hold_until) - at;
		if (sieve->scratch.bytes)
			memcpy(sieve->scratch.bytes + sieve->held.size, bytes + (at - range.offset),
			       len);
		else
			sieve->bytes_not_kept += len;
		sieve->held.size += len;
		if (at + len == sieve->hold_until)
			sieve_settle(sieve);
	}
}

void sieve_pour_file(struct sieve *sieve, int fd, struct section range)
{
	uint8_t buf[64 * KIB];

	for (uint64_t at = range.offset; at < section_end(range); at += sizeof(buf)) {
		size_t len = (size_t)MIN(sizeof(buf), section_end(range) - at);

		if (pread_exact(fd, buf, len, at) < 0)
			memset(buf, 0, len);
		sieve_pour(sieve, buf, (struct section){ at, len }, section_end(range));
	}
}

void sieve_destroy(struct sieve *sieve)
{
	sieve_settle(sieve);
	scratch_free(&sieve->scratch);
	frame_prover_free(TAKE_PTR(sieve->prover));
}

static bool overlap(struct section a, struct section b)
{
	return MAX(a.offset, b.offset) < MIN(section_end(a), section_end(b));
}

uint64_t sieve_review(const struct partial *partial, struct frame_key *key, struct section range)
{
	const struct layer_header *header = &partial->header;
	const struct section tables = layer_tables(header);
	struct sieve sieve = { partial, key, .reviews = true };

	/* Each is judged by those before it. */
	if (overlap(range, header->leaves))
		sieve_pour_file(&sieve, partial->fd, header->leaves);
	for (uint64_t at = MAX(range.offset, header->index.offset);
	     at < MIN(section_end(range), header->leaves.offset);) {
		const struct section block = partial_chunk_at(partial, at);

		if (partial_has(partial, block))
			sieve_pour_file(&sieve, partial->fd, block);
		at = section_end(block);
	}
	if (overlap(range, tables) && partial_has(partial, header->page_table))
		sieve_pour_file(&sieve, partial->fd, tables);
	if (overlap(range, header->frames)) {
		range.size = MIN(range.size, section_end(header->frames) - range.offset);
		sieve_pour_file(&sieve, partial->fd, range);
	}
	sieve_destroy(&sieve);
	return sieve.wrong_chunks;
}
