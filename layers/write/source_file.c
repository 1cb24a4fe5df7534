/* A file or a block device: read on all cores, and only where it has data. */
#include <fcntl.h>
#include <signal.h>
#include <xxhash.h>

#include "layers/read/reader.h"
#include "layers/write/input.h"
#include "support/bytes.h"
#include "support/io.h"

struct file_source {
	struct page_source source;
	struct input input;
	struct stat before;
	uint64_t page;		       /* the next to give */
	uint64_t data_page, hole_page; /* the next range of data */
	atomic_bool splits_pages;      /* a hole begins or ends inside a page */

	/* Stores through a shared mapping need not change a file's times, so they go by this. */
	bool may_have_writer;
	_Atomic uint64_t checksum;
};

static struct file_source *file_of(struct page_source *source)
{
	return CONTAINER_OF(source, struct file_source, source);
}

static int find_data(struct file_source *file, struct layerfs_error *err)
{
	uint64_t length = file->source.length, start, end;
	int ret = next_data(file->input.fd, file->page * PAGE_BYTES, length, &start, &end);

	if (ret < 0)
		return error_cause(err, ret, "cannot read %s", file->input.name);
	if (start < length && (start % PAGE_BYTES || (end < length && end % PAGE_BYTES)))
		file->splits_pages = true;
	file->data_page = start < length ? start / PAGE_BYTES : pages_in(length);
	file->hole_page = pages_in(end);
	return 0;
}

static int next(struct page_source *source, struct page_batch *batch, struct layerfs_error *err)
{
	struct file_source *file = file_of(source);

	for (uint64_t added = 1; added > 0 && file->page < pages_in(source->length);
	     file->page += added) {
		int ret = file->page == file->hole_page ? find_data(file, err) : 0;

		if (ret < 0)
			return ret;
		if (file->page >= file->data_page)
			added = batch_add(batch, file->page, file->hole_page - file->page, false);
		else if (file->input.diff_parent)
			added = file->data_page - file->page;
		else
			added = batch_add(batch, file->page, file->data_page - file->page, true);
	}
	return 0;
}

static int read_bytes(const struct file_source *file, uint8_t *buf, uint64_t start, uint64_t end,
		      struct layerfs_error *err)
{
	int ret = pread_exact(file->input.fd, buf, end - start, start);

	if (ret == -ENODATA)
		return input_changed(&file->input, err);
	return ret < 0 ? error_cause(err, ret, "cannot read %s", file->input.name) : 0;
}

/* For a diff on a file system with small blocks: a hole inherits, also within a page. */
static int fill_holes_from_parent(const struct file_source *file, uint8_t *buf, uint64_t first,
				  uint64_t limit, struct layerfs_error *err)
{
	const struct stack *parent = file->input.diff_parent;
	CLEANUP(reader_freep) struct reader *reader = NULL;
	int ret = reader_new(BLOB_WAIT, &reader, err);

	limit = MIN(limit, parent->length);
	for (uint64_t hole = first, data, end; ret == 0 && hole < limit; hole = end) {
		ret = next_data(file->input.fd, hole, limit, &data, &end);
		if (ret < 0)
			return error_cause(err, ret, "cannot read %s", file->input.name);
		ret = reader_read(reader, parent, buf + (hole - first), data - hole, hole, err);
	}
	return ret;
}

/* A sum, so that neither the order of the batches nor the holes matter. */
static void add_to_checksum(struct file_source *file, const uint8_t *pages,
			    const struct source_run *run)
{
	uint64_t sum = 0;

	for (uint64_t i = 0; i < run->count; i++, pages += PAGE_BYTES)
		if (!bytes_are_zero(pages, PAGE_BYTES))
			sum += XXH3_64bits_withSeed(pages, PAGE_BYTES, run->page + i);
	file->checksum += sum;
}

static int load(struct page_source *source, struct page_batch *batch, unsigned thread,
		struct layerfs_error *err)
{
	struct file_source *file = file_of(source);
	uint8_t *buf = batch->buffer;

	(void)thread;
	for (const struct source_run *run = batch->runs; run < batch->runs + batch->run_count;
	     run++) {
		uint64_t start = run->page * PAGE_BYTES, len = run->count * PAGE_BYTES;
		uint64_t end = MIN(start + len, source->length);
		int ret;

		if (run->zero)
			continue;
		memset(buf + (end - start), 0, len - (end - start));
		ret = read_bytes(file, buf, start, end, err);
		if (ret == 0 && file->input.diff_parent && file->splits_pages)
			ret = fill_holes_from_parent(file, buf, start, end, err);
		if (ret < 0)
			return ret;
		if (file->may_have_writer)
			add_to_checksum(file, buf, run);
		buf += len;
	}
	return 0;
}

static int check_cancelled(void *file, const struct page_batch *batch, struct layerfs_error *err)
{
	(void)batch;
	return progress_advance(((struct file_source *)file)->input.store->progress, 0, err);
}

static int finish(struct page_source *source, struct layerfs_error *err)
{
	struct file_source *file = file_of(source);
	uint64_t first_checksum = atomic_exchange(&file->checksum, 0);
	int ret = input_check_unchanged(&file->input, &file->before, err);

	if (ret < 0 || !file->may_have_writer)
		return ret;
	file->page = file->hole_page = 0;
	ret = source_drain(source, NULL, check_cancelled, file, err);
	return ret == 0 && file->checksum != first_checksum ? input_changed(&file->input, err)
							    : ret;
}

static void release(struct page_source *source)
{
	free(file_of(source));
}

/* The kernel grants a read lease only on a file that nobody has open or mapped for writing. */
static bool may_have_writer(int fd)
{
	/* Should a writer come in this instant, the notice must be a signal that does not kill. */
	if (fcntl(fd, F_SETSIG, SIGURG) < 0 || fcntl(fd, F_SETLEASE, F_RDLCK) < 0)
		return true;
	fcntl(fd, F_SETLEASE, F_UNLCK);
	return false;
}

int file_source_new(const struct input *input, const struct stat *st, uint64_t length,
		    struct page_source **source, struct layerfs_error *err)
{
	struct file_source *file = calloc(1, sizeof(*file));

	if (!file)
		return error_no_memory(err);
	file->source = (struct page_source){
		.next = next, .load = load, .finish = finish, .free = release, .length = length
	};
	file->source.is_diff = input->diff_parent;
	file->input = *input;
	file->before = *st;
	file->may_have_writer = may_have_writer(input->fd);
	*source = &file->source;
	return 0;
}
