#include "layers/write/writer.h"

#include <inttypes.h>

#include "layers/write/copy_finder.h"
#include "layers/write/packer.h"
#include "support/bytes.h"

struct job {
	struct page_batch batch;
	/* Of the batch's pages, and of the parent's at the same offsets. Zeros for a zero page. */
	uint8_t hashes[BATCH_PAGES][SHA256_BYTES];
	uint8_t parent_hashes[BATCH_PAGES][SHA256_BYTES];
};

struct writer {
	struct writer_options options;
	struct page_source *source;
	bool recodes; /* then the extents are given, and every page is data */
	struct packer *packer;
	struct copy_finder copies;
	struct job *jobs[PIPELINE_MAX_JOBS];

	uint64_t next_page; /* the source may give none before it */
	struct index_header index;
	struct spool extents;
	struct extent open_extent; /* not in @extents yet, since it may still grow */
};

static void writer_destroy(struct writer *writer)
{
	for (size_t i = 0; i < PIPELINE_MAX_JOBS; i++) {
		if (writer->jobs[i])
			free(writer->jobs[i]->batch.buffer);
		free(writer->jobs[i]);
	}
	spool_destroy(&writer->extents);
	copy_finder_destroy(&writer->copies);
	packer_free(writer->packer);
}

static int check_length(const struct page_source *source, struct layerfs_error *err)
{
	if (source->length > MAX_FILE_BYTES)
		return error_set(err, -EFBIG, "the file is longer than the limit of %s",
				 size_text(MAX_FILE_BYTES).text);
	return 0;
}

static int next_batch(void *context, unsigned number, unsigned thread, struct layerfs_error *err)
{
	struct writer *writer = context;
	struct job **job = &writer->jobs[number];
	uint64_t start = writer->next_page;
	int ret;

	(void)thread;
	if (!*job)
		*job = calloc(1, sizeof(**job));
	ret = *job ? source_next(writer->source, &(*job)->batch, err) : error_no_memory(err);
	if (ret != 0)
		return ret;
	if (check_length(writer->source, err) < 0)
		return -EFBIG;
	for (size_t i = 0; i < (*job)->batch.run_count; i++) {
		const struct source_run *run = &(*job)->batch.runs[i];

		if (run->page < writer->next_page ||
		    run->page + run->count > pages_in(writer->source->length))
			return error_set(err, -EINVAL, "page %" PRIu64 " is out of order or range",
					 run->page);
		writer->next_page = run->page + run->count;
	}
	return progress_advance(writer->options.progress, (writer->next_page - start) * PAGE_BYTES,
				err);
}

static void hash_pages(const struct writer *writer, struct job *job)
{
	const uint8_t *pages[BATCH_PAGES] = { 0 };
	uint8_t hashes[BATCH_PAGES][SHA256_BYTES];
	size_t count = 0;

	for (size_t i = 0; i < job->batch.page_count; i++) {
		const uint8_t *page = job->batch.bytes + i * PAGE_BYTES;

		if (writer->recodes || !bytes_are_zero(page, PAGE_BYTES))
			pages[count++] = page;
	}
	sha256_batch(pages, count, PAGE_BYTES, hashes);
	memset(job->hashes, 0, sizeof(job->hashes));
	for (size_t i = 0; i < count; i++)
		memcpy(job->hashes[(size_t)(pages[i] - job->batch.bytes) / PAGE_BYTES], hashes[i],
		       SHA256_BYTES);
}

static int parent_hashes(const struct writer_options *options, const struct source_run *run,
			 uint8_t (*hashes)[SHA256_BYTES], struct layerfs_error *err)
{
	int ret = stack_page_hashes(options->parent, run->page, run->count, hashes, BLOB_WAIT, err);

	if (ret != -EREMOTE || !options->fetcher)
		return ret;
	options->fetcher->fetch(options->fetcher, options->name,
				(struct page_range){ run->page, run->count });
	return stack_page_hashes(options->parent, run->page, run->count, hashes, BLOB_WAIT, err);
}

static int examine(void *context, unsigned number, unsigned thread, struct layerfs_error *err)
{
	struct writer *writer = context;
	struct page_source *source = writer->source;
	struct job *job = writer->jobs[number];
	int ret = source->load ? source->load(source, &job->batch, thread, err) : 0;

	if (ret == 0)
		hash_pages(writer, job);
	for (size_t i = 0, at = 0; ret == 0 && writer->options.parent && i < job->batch.run_count;
	     i++) {
		const struct source_run *run = &job->batch.runs[i];

		if (run->zero)
			continue;
		ret = parent_hashes(&writer->options, run, &job->parent_hashes[at], err);
		at += run->count;
	}
	return ret;
}

static int close_extent(struct writer *writer, struct layerfs_error *err)
{
	uint8_t bytes[EXTENT_BYTES];

	if (writer->open_extent.count == 0)
		return 0;
	if (writer->index.extent_count++ == MAX_LAYER_EXTENTS)
		return error_set(err, -EFBIG,
				 "the file is too fragmented: a layer holds at most %" PRIu64
				 " extents",
				 MAX_LAYER_EXTENTS);
	extent_encode(&writer->open_extent, bytes);
	return spool_append(&writer->extents, bytes, sizeof(bytes), err);
}

static int add_extent(struct writer *writer, struct extent extent, struct layerfs_error *err)
{
	int ret;

	if (extent_continues(&writer->open_extent, &extent)) {
		writer->open_extent.count += extent.count;
		return 0;
	}
	ret = close_extent(writer, err);
	writer->open_extent = extent;
	return ret;
}

/* Zeros differ just where the parent has data. */
static int plan_zero_run(struct writer *writer, const struct source_run *zeros,
			 struct layerfs_error *err)
{
	const struct stack *parent = writer->options.parent;
	uint64_t end = zeros->page + zeros->count;
	int ret = 0;

	if (writer->options.keeps_zero_runs)
		return add_extent(
			writer, (struct extent){ zeros->page, zeros->count, 0, EXTENT_ZERO }, err);
	if (!parent)
		return 0;
	for (size_t i = stack_find(parent, zeros->page);
	     ret == 0 && i < parent->run_count && parent->runs[i].page < end; i++) {
		const struct stack_run *run = &parent->runs[i];
		uint64_t page = MAX(run->page, zeros->page);
		uint64_t count = MIN(run->page + run->count, end) - page;

		if (run->kind != EXTENT_ZERO)
			ret = add_extent(writer, (struct extent){ page, count, 0, EXTENT_ZERO },
					 err);
	}
	return ret;
}

/* Returns 1 if the page became a copy. */
static int plan_copy(struct writer *writer, uint64_t page, const uint8_t *hash,
		     struct layerfs_error *err)
{
	const struct extent *last = &writer->open_extent;
	uint64_t source = last->kind == EXTENT_COPY ? last->source + last->count : page;
	int ret = writer->copies.base ? copy_finder_find(&writer->copies, hash, &source, err) : 0;

	if (ret <= 0)
		return ret;
	writer->index.base = writer->copies.base->id;
	ret = add_extent(writer, (struct extent){ page, 1, source, EXTENT_COPY }, err);
	return ret < 0 ? ret : 1;
}

static int plan_page(struct writer *writer, unsigned number, size_t at, uint64_t page,
		     struct layerfs_error *err)
{
	const struct job *job = writer->jobs[number];
	const uint8_t *hash = job->hashes[at];
	int ret;

	if (!writer->recodes) {
		if (memcmp(hash, job->parent_hashes[at], SHA256_BYTES) == 0)
			return 0;
		if (bytes_are_zero(hash, SHA256_BYTES))
			return add_extent(writer, (struct extent){ page, 1, 0, EXTENT_ZERO }, err);
		ret = plan_copy(writer, page, hash, err);
		if (ret == 0)
			ret = add_extent(writer, (struct extent){ page, 1, 0, EXTENT_DATA }, err);
		if (ret != 0)
			return MIN(ret, 0);
	}
	return packer_add(writer->packer, number, job->batch.bytes + at * PAGE_BYTES, hash, err);
}

static int plan(void *context, unsigned number, unsigned thread, struct layerfs_error *err)
{
	struct writer *writer = context;
	const struct page_batch *batch = &writer->jobs[number]->batch;
	int ret = 0;

	(void)thread;
	for (size_t i = 0, at = 0; ret == 0 && i < batch->run_count; i++) {
		const struct source_run *run = &batch->runs[i];

		if (run->zero)
			ret = plan_zero_run(writer, run, err);
		for (uint64_t n = 0; ret == 0 && !run->zero && n < run->count; n++)
			ret = plan_page(writer, number, at++, run->page + n, err);
	}
	packer_seal(writer->packer, number);
	return ret;
}

static int compress(void *context, unsigned number, unsigned thread, struct layerfs_error *err)
{
	return packer_compress(((struct writer *)context)->packer, number, thread, err);
}

static int append(void *context, unsigned number, unsigned thread, struct layerfs_error *err)
{
	(void)thread;
	return packer_append(((struct writer *)context)->packer, number, err);
}

static int drain_source(struct writer *writer, struct layerfs_error *err)
{
	static const struct pipeline_stage stages[] = {
		{ next_batch, true }, { examine, false }, { plan, true },
		{ compress, false },  { append, true },
	};
	struct page_source *source = writer->source;
	int ret = source->is_stream ? 0 : check_length(source, err);

	if (!source->is_stream)
		progress_expect(writer->options.progress, pages_in(source->length) * PAGE_BYTES);
	if (ret == 0)
		ret = packer_new(writer->extents.staging, writer->options.compression,
				 &writer->packer, err);
	if (ret == 0)
		ret = pipeline_run(stages, ARRAY_SIZE(stages), writer, err);
	if (ret == 0 && source->finish)
		ret = source->finish(source, err);
	if (ret == 0)
		ret = progress_advance(writer->options.progress,
				       (pages_in(source->length) - writer->next_page) * PAGE_BYTES,
				       err);
	return ret < 0 ? ret : close_extent(writer, err);
}

int writer_write(struct staging *staging, struct page_source *source,
		 const struct writer_options *options, struct layer **layer,
		 struct layerfs_error *err)
{
	CLEANUP(writer_destroy)
	struct writer writer = { .options = *options,
				 .source = source,
				 .extents.staging = staging };
	const struct stack *parent = options->parent;
	struct layerfs_id id;
	struct blob *blob;
	int ret = 0;

	*layer = NULL;
	if (options->dedup && parent && parent->layer_count > 0)
		ret = copy_finder_fill(&writer.copies, parent->layers[0], err);
	if (ret == 0)
		ret = drain_source(&writer, err);
	if (ret < 0 || writer.index.extent_count == 0)
		return ret;

	writer.index.length = MAX(source->length, parent ? parent->length : 0);
	ret = packer_finish(writer.packer, writer.index, &writer.extents, &id, err);
	if (ret == 0)
		ret = blob_open_fd(packer_fd(writer.packer), UINT64_MAX, &blob, err);
	if (ret == 0)
		ret = layer_open_blob(blob, &id, layer, err);
	if (ret == 0 && writer.index.length == source->length)
		ret = packer_keep(writer.packer, err);
	if (ret < 0)
		layer_unref(TAKE_PTR(*layer));
	return ret;
}

int writer_recode(struct staging *staging, struct layer *layer, struct page_source *pages,
		  const struct writer_options *options, uint64_t *stored_bytes,
		  struct layerfs_error *err)
{
	CLEANUP(writer_destroy)
	struct writer writer = {
		.options = *options, .source = pages, .recodes = true, .extents.staging = staging
	};
	struct layerfs_id id;
	struct stat st;
	int ret = 0;

	for (size_t i = 0; ret == 0 && i < layer->index.extent_count; i++)
		ret = add_extent(&writer, layer->extents[i], err);
	if (ret == 0)
		ret = drain_source(&writer, err);
	if (ret == 0)
		ret = packer_finish(writer.packer, layer->index, &writer.extents, &id, err);
	if (ret < 0)
		return ret;
	if (!id_equal(&id, &layer->id))
		return error_set(err, -EBADMSG, "layer %s: it came out with another ID",
				 id_hex(&layer->id).text);
	if (fstat(packer_fd(writer.packer), &st) < 0)
		return staging_failure(staging, negative_errno(), err);
	*stored_bytes = (uint64_t)st.st_size;
	return packer_keep(writer.packer, err);
}
