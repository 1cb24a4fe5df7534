#include "layers/write/packer.h"

#include <fcntl.h>
#include <limits.h>
#include <xxhash.h>

#include "layers/write/encoder.h"
#include "layers/write/page_finder.h"
#include "layers/write/source.h"
#include "support/bytes.h"
#include "support/io.h"
#include "verify/terrapin.h"

#define FRAME_PAGES ((size_t)8)
#define FRAME_BYTES (FRAME_PAGES * PAGE_BYTES)
#define JOB_PAGES (BATCH_PAGES + FRAME_PAGES)
/* Writing back as the file grows leaves little for the final sync to wait for. */
#define WRITEBACK_BYTES (2 * MIB)

struct frame_job {
	const uint8_t *pages[JOB_PAGES];
	size_t page_count;
	struct layerfs_compression compression;
	struct frame_entry frames[JOB_PAGES / FRAME_PAGES]; /* offsets are into @stored */
	size_t frame_count;
	size_t stored_size;
	uint8_t carried[FRAME_BYTES]; /* pages that earlier jobs left over */
	uint8_t stored[JOB_PAGES * PAGE_BYTES];
};

struct packer {
	struct staging *staging;
	struct staged_file file;
	struct layer_header header;
	uint64_t end, written_back; /* of the file */
	struct spool hashes, page_table, frame_table;
	struct page_finder finder;    /* of data pages */
	ARRAY(uint8_t) shared_frames; /* a bit for each */
	struct frame_job *jobs[PIPELINE_MAX_JOBS];
	struct encoder encoders[PIPELINE_MAX_THREADS];

	bool job_is_open;
	size_t left_over; /* pages that did not fill a frame */
	uint8_t left_over_pages[FRAME_BYTES];
};

static int hash_of_data_page(void *context, uint32_t page, uint8_t hash[SHA256_BYTES],
			     struct layerfs_error *err)
{
	const struct packer *packer = context;

	return spool_read(&packer->hashes, hash, SHA256_BYTES, page * SHA256_BYTES, err);
}

int packer_new(struct staging *staging, struct layerfs_compression compression, struct packer **out,
	       struct layerfs_error *err)
{
	CLEANUP(packer_freep) struct packer *packer = calloc(1, sizeof(*packer));
	int ret;

	if (!packer)
		return error_no_memory(err);
	if (compression.codec == LAYERFS_CODEC_NONE)
		compression.level = 0;
	else if (compression.level == 0)
		compression.level = DEFAULT_ZSTD_LEVEL;
	packer->staging = staging;
	packer->header.compression = compression;
	packer->header.frame_pages = FRAME_PAGES;
	packer->end = LAYER_HEADER_BYTES;
	packer->hashes.staging = packer->page_table.staging = packer->frame_table.staging = staging;
	packer->finder = (struct page_finder){ .hash_of = hash_of_data_page, .context = packer };
	ret = staging_create(staging, &packer->file, err);
	if (ret == 0)
		*out = TAKE_PTR(packer);
	return ret;
}

void packer_free(struct packer *packer)
{
	if (!packer)
		return;
	for (size_t i = 0; i < PIPELINE_MAX_JOBS; i++)
		free(packer->jobs[i]);
	for (size_t i = 0; i < PIPELINE_MAX_THREADS; i++)
		encoder_destroy(&packer->encoders[i]);
	page_finder_destroy(&packer->finder);
	free(packer->shared_frames.items);
	spool_destroy(&packer->hashes);
	spool_destroy(&packer->page_table);
	spool_destroy(&packer->frame_table);
	staged_file_close(&packer->file);
	free(packer);
}

int packer_fd(const struct packer *packer)
{
	return packer->file.fd;
}

/* Begins the job with the pages that are left over. */
static struct frame_job *open_job(struct packer *packer, unsigned number)
{
	struct frame_job *job = packer->jobs[number];

	if (packer->job_is_open)
		return job;
	if (!job)
		job = packer->jobs[number] = malloc(sizeof(*job));
	if (!job)
		return NULL;
	memcpy(job->carried, packer->left_over_pages, packer->left_over * PAGE_BYTES);
	for (job->page_count = 0; job->page_count < packer->left_over; job->page_count++)
		job->pages[job->page_count] = job->carried + job->page_count * PAGE_BYTES;
	job->compression = packer->header.compression;
	packer->job_is_open = true;
	return job;
}

static int store_page(struct packer *packer, unsigned number, const uint8_t *page,
		      const uint8_t *hash, uint8_t *entry, struct layerfs_error *err)
{
	struct frame_job *job = open_job(packer, number);

	if (!job)
		return error_no_memory(err);
	job->pages[job->page_count++] = page;
	store_le(entry, PAGE_ENTRY_BYTES, packer->header.stored_pages++);
	return page_finder_add(&packer->finder, hash, (uint32_t)packer->header.data_pages, err);
}

static int share_page(struct packer *packer, uint32_t equal, uint8_t entry[PAGE_ENTRY_BYTES],
		      struct layerfs_error *err)
{
	int ret = spool_read(&packer->page_table, entry, PAGE_ENTRY_BYTES, equal * PAGE_ENTRY_BYTES,
			     err);
	uint64_t frame;

	if (ret < 0)
		return ret;
	frame = load_le(entry, PAGE_ENTRY_BYTES) / FRAME_PAGES;
	while (packer->shared_frames.count <= frame / CHAR_BIT)
		if (array_push(&packer->shared_frames, 0) < 0)
			return error_no_memory(err);
	packer->shared_frames.items[frame / CHAR_BIT] |= (uint8_t)(1U << frame % CHAR_BIT);
	return 0;
}

int packer_add(struct packer *packer, unsigned job, const uint8_t *page,
	       const uint8_t hash[SHA256_BYTES], struct layerfs_error *err)
{
	uint8_t entry[PAGE_ENTRY_BYTES];
	uint32_t equal;
	int ret = page_finder_find(&packer->finder, hash, &equal, err);

	if (ret > 0)
		ret = share_page(packer, equal, entry, err);
	else if (ret == 0)
		ret = store_page(packer, job, page, hash, entry, err);
	if (ret == 0)
		ret = spool_append(&packer->page_table, entry, sizeof(entry), err);
	if (ret == 0)
		ret = spool_append(&packer->hashes, hash, SHA256_BYTES, err);
	packer->header.data_pages++;
	return ret;
}

void packer_seal(struct packer *packer, unsigned number)
{
	struct frame_job *job = packer->jobs[number];

	if (!packer->job_is_open)
		return;
	packer->job_is_open = false;
	packer->left_over = job->page_count % FRAME_PAGES;
	job->page_count -= packer->left_over;
	for (size_t i = 0; i < packer->left_over; i++)
		memcpy(packer->left_over_pages + i * PAGE_BYTES, job->pages[job->page_count + i],
		       PAGE_BYTES);
}

/* The pages side by side: where they lie if they follow each other, else in @room. */
static const uint8_t *join_pages(const uint8_t *const *pages, size_t count, uint8_t *room)
{
	size_t adjacent = 1;

	while (adjacent < count && pages[adjacent] == pages[0] + adjacent * PAGE_BYTES)
		adjacent++;
	if (adjacent == count)
		return pages[0];
	for (size_t i = 0; i < count; i++)
		memcpy(room + i * PAGE_BYTES, pages[i], PAGE_BYTES);
	return room;
}

int packer_compress(struct packer *packer, unsigned number, unsigned thread,
		    struct layerfs_error *err)
{
	struct frame_job *job = packer->jobs[number];
	uint8_t room[FRAME_BYTES];

	if (!job)
		return 0;
	job->frame_count = job->stored_size = 0;
	for (size_t first = 0; first < job->page_count; first += FRAME_PAGES) {
		size_t count = MIN(FRAME_PAGES, job->page_count - first);
		uint8_t *frame = job->stored + job->stored_size;
		int size = encoder_encode(&packer->encoders[thread], job->compression,
					  join_pages(job->pages + first, count, room),
					  count * PAGE_BYTES, frame, err);

		if (size < 0)
			return size;
		job->frames[job->frame_count++] =
			(struct frame_entry){ .offset = job->stored_size,
					      .size = (uint32_t)size,
					      .checksum = frame_checksum(frame, (size_t)size) };
		job->stored_size += (size_t)size;
	}
	job->page_count = 0;
	return 0;
}

static int append_bytes(struct packer *packer, const void *bytes, size_t len,
			struct layerfs_error *err)
{
	int ret = pwrite_all(packer->file.fd, bytes, len, packer->end);
	uint64_t ready;

	if (ret < 0)
		return staging_failure(packer->staging, ret, err);
	packer->end += len;
	ready = packer->end / WRITEBACK_BYTES * WRITEBACK_BYTES;
	if (ready > packer->written_back)
		sync_file_range(packer->file.fd, (off_t)packer->written_back,
				(off_t)(ready - packer->written_back), SYNC_FILE_RANGE_WRITE);
	packer->written_back = ready;
	return 0;
}

int packer_append(struct packer *packer, unsigned number, struct layerfs_error *err)
{
	const struct frame_job *job = packer->jobs[number];

	if (!job)
		return 0;
	for (size_t i = 0; i < job->frame_count; i++) {
		struct frame_entry frame = job->frames[i];
		uint8_t entry[FRAME_ENTRY_BYTES];
		int ret;

		frame.offset += packer->end;
		frame_entry_encode(&frame, entry);
		ret = spool_append(&packer->frame_table, entry, sizeof(entry), err);
		if (ret < 0)
			return ret;
	}
	packer->header.frames.size += job->stored_size;
	return append_bytes(packer, job->stored, job->stored_size, err);
}

static int append_last_frame(struct packer *packer, struct layerfs_error *err)
{
	struct frame_job *job = open_job(packer, 0);
	int ret;

	if (!job)
		return error_no_memory(err);
	/* A lone page saves one disk block at best, and slows a deep stack with zstd's set-up. */
	if (packer->header.stored_pages == 1)
		job->compression.codec = LAYERFS_CODEC_NONE;
	ret = packer_compress(packer, 0, 0, err);
	return ret < 0 ? ret : packer_append(packer, 0, err);
}

/* Only now, since a frame's entry is made before the pages that repeat it are seen. */
static int mark_shared_frames(struct packer *packer, struct layerfs_error *err)
{
	for (uint64_t frame = 0; frame < packer->shared_frames.count * CHAR_BIT; frame++) {
		uint8_t entry[FRAME_ENTRY_BYTES];
		uint64_t at = frame * sizeof(entry);
		int ret;

		if (!(packer->shared_frames.items[frame / CHAR_BIT] >> frame % CHAR_BIT & 1))
			continue;
		ret = spool_read(&packer->frame_table, entry, sizeof(entry), at, err);
		if (ret < 0)
			return ret;
		frame_entry_share(entry);
		ret = spool_write(&packer->frame_table, entry, sizeof(entry), at, err);
		if (ret < 0)
			return ret;
	}
	return 0;
}

/* Reads from @parts, which end with NULL, as if they were one. */
static int read_joined(const struct spool *const *parts, uint8_t *buf, size_t len, uint64_t offset,
		       struct layerfs_error *err)
{
	for (; *parts; parts++) {
		uint64_t skip = MIN(offset, spool_size(*parts));
		size_t part = MIN(len, spool_size(*parts) - skip);
		int ret = spool_read(*parts, buf, part, skip, err);

		if (ret < 0)
			return ret;
		buf += part;
		len -= part;
		offset -= skip;
	}
	return 0;
}

/* Appends @size bytes of @parts a block at a time, filling in either @leaves or @checksum. */
static int append_joined(struct packer *packer, const struct spool *const *parts, uint64_t size,
			 struct terrapin_leaf *leaves, XXH3_state_t *checksum,
			 struct layerfs_error *err)
{
	CLEANUP(freep) uint8_t *block = malloc(MIN(size, TERRAPIN_BLOCK_BYTES) + 1);

	if (!block)
		return error_no_memory(err);
	for (uint64_t offset = 0; offset < size; offset += TERRAPIN_BLOCK_BYTES) {
		size_t len = MIN(size - offset, TERRAPIN_BLOCK_BYTES);
		int ret = read_joined(parts, block, len, offset, err);

		if (ret == 0)
			ret = append_bytes(packer, block, len, err);
		if (ret < 0)
			return ret;
		if (leaves)
			terrapin_leaf_of(block, len, leaves++);
		else
			XXH3_64bits_update(checksum, block, len);
	}
	/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
	return 0;
}

static int append_index(struct packer *packer, const struct index_header *index,
			const struct spool *extents, struct layerfs_error *err)
{
	struct layer_header *header = &packer->header;
	CLEANUP(freep) struct terrapin_leaf *leaves = malloc(header->leaves.size);
	uint8_t bytes[INDEX_HEADER_BYTES];
	const struct spool start = { .tail = { .items = bytes, .count = sizeof(bytes) } };
	const struct spool *const parts[] = { &start, extents, &packer->hashes, NULL };
	int ret;

	if (!leaves)
		return error_no_memory(err);
	index_header_encode(index, bytes);
	ret = append_joined(packer, parts, header->index.size, leaves, NULL, err);
	if (ret < 0)
		/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
		return ret;
	terrapin_id_of_leaves(leaves, header->index.size, &header->id);
	return append_bytes(packer, leaves, header->leaves.size, err);
}

static int append_tables(struct packer *packer, struct layerfs_error *err)
{
	struct layer_header *header = &packer->header;
	const struct spool *const parts[] = { &packer->page_table, &packer->frame_table, NULL };
	XXH3_state_t *checksum = XXH3_createState();
	int ret;

	if (!checksum)
		return error_no_memory(err);
	XXH3_64bits_reset(checksum);
	ret = append_joined(packer, parts, header->page_table.size + header->frame_table.size, NULL,
			    checksum, err);
	header->tables_checksum = XXH3_64bits_digest(checksum);
	XXH3_freeState(checksum);
	return ret;
}

int packer_finish(struct packer *packer, struct index_header index, const struct spool *extents,
		  struct layerfs_id *id, struct layerfs_error *err)
{
	struct layer_header *header = &packer->header;
	uint8_t bytes[LAYER_HEADER_BYTES];
	int ret = append_last_frame(packer, err);

	index.data_pages = header->data_pages;
	header->index.size = index_hash_offset(&index, index.data_pages);
	layer_header_place(header);
	if (ret == 0)
		ret = mark_shared_frames(packer, err);
	if (ret == 0)
		ret = append_index(packer, &index, extents, err);
	if (ret == 0)
		ret = append_tables(packer, err);
	if (ret < 0)
		return ret;
	layer_header_encode(header, bytes);
	ret = pwrite_all(packer->file.fd, bytes, sizeof(bytes), 0);
	if (ret < 0)
		return staging_failure(packer->staging, ret, err);
	*id = header->id;
	return 0;
}

int packer_keep(struct packer *packer, struct layerfs_error *err)
{
	return staging_keep(packer->staging, &packer->file, AREA_LAYERS,
			    id_hex(&packer->header.id).text, err);
}
