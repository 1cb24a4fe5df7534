#include "vmm-glue/capture/stored_pages.h"

#include "support/bytes.h"
#include "support/pipeline.h"
#include "vmm-glue/process/pages.h"

/* Few enough to stay in a core's cache between the copy and the hash. */
#define JOB_PAGES 64

struct job {
	struct source_run runs[JOB_PAGES];
	size_t run_count, page_count;
	uint64_t equal; /* a bit for each page */
};

struct search {
	pid_t pid;
	uint64_t origin;
	const struct stack *parent;
	const page_set *pages;
	page_set *equal;

	uint64_t next_page;
	struct job jobs[PIPELINE_MAX_JOBS];
	uint8_t *buffers[PIPELINE_MAX_THREADS];
};

static int next_job(void *context, unsigned number, unsigned thread, struct layerfs_error *err)
{
	struct search *search = context;
	const page_set *pages = search->pages;
	struct job *job = &search->jobs[number];

	(void)thread, (void)err;
	job->run_count = job->page_count = job->equal = 0;
	for (size_t i = page_set_find(pages, search->next_page);
	     i < pages->count && job->page_count < JOB_PAGES; i++) {
		const uint64_t page = MAX(search->next_page, pages->items[i].page);
		const uint64_t count =
			MIN(range_end(&pages->items[i]) - page, JOB_PAGES - job->page_count);

		job->runs[job->run_count++] = (struct source_run){ page, count, false };
		job->page_count += count;
		search->next_page = page + count;
	}
	return job->page_count ? 0 : PIPELINE_END;
}

static int compare(void *context, unsigned number, unsigned thread, struct layerfs_error *err)
{
	struct search *search = context;
	struct job *job = &search->jobs[number];
	uint8_t theirs[JOB_PAGES][SHA256_BYTES] = { 0 }, ours[JOB_PAGES][SHA256_BYTES];
	uint8_t **buffer = &search->buffers[thread];
	const uint8_t *each[JOB_PAGES];

	if (!*buffer)
		*buffer = malloc(JOB_PAGES * PAGE_BYTES);
	/* The hashes of a lazy layer may not be here. */
	for (size_t i = 0, at = 0; i < job->run_count; at += job->runs[i++].count)
		if (stack_page_hashes(search->parent, job->runs[i].page, job->runs[i].count,
				      theirs + at, BLOB_NO_WAIT, err) < 0)
			return 0;
	if (!*buffer ||
	    process_read(search->pid, search->origin, job->runs, job->run_count, *buffer, err) < 0)
		return 0;
	for (size_t i = 0; i < job->page_count; i++)
		each[i] = *buffer + i * PAGE_BYTES;
	sha256_batch(each, job->page_count, PAGE_BYTES, ours);
	for (size_t i = 0; i < job->page_count; i++)
		if (bytes_are_zero(theirs[i], SHA256_BYTES)
			    ? bytes_are_zero(each[i], PAGE_BYTES)
			    : memcmp(ours[i], theirs[i], SHA256_BYTES) == 0)
			job->equal |= UINT64_C(1) << i;
	return 0;
}

static int collect(void *context, unsigned number, unsigned thread, struct layerfs_error *err)
{
	struct search *search = context;
	const struct job *job = &search->jobs[number];
	uint64_t equal = job->equal;

	(void)thread;
	for (const struct source_run *run = job->runs; run < job->runs + job->run_count; run++)
		for (uint64_t i = 0; i < run->count; i++, equal >>= 1)
			if (equal & 1 && page_set_add(search->equal, run->page + i, 1) < 0)
				return error_no_memory(err);
	return 0;
}

void stored_pages_find(pid_t pid, const struct region *region, const struct stack *parent,
		       const page_set *pages, page_set *equal)
{
	static const struct pipeline_stage stages[] = { { next_job, true },
							{ compare, false },
							{ collect, true } };
	struct search search = { .pid = pid,
				 .origin = region->address - region->page * PAGE_BYTES,
				 .parent = parent,
				 .pages = pages,
				 .equal = equal };

	pipeline_run(stages, ARRAY_SIZE(stages), &search, NULL);
	for (size_t i = 0; i < PIPELINE_MAX_THREADS; i++)
		free(search.buffers[i]);
}
