#include "vmm-glue/capture/page_copy.h"

#include <fcntl.h>
#include <sys/mman.h>

#include "support/io.h"
#include "support/proc.h"
#include "vmm-glue/capture/stored_pages.h"
#include "vmm-glue/process/pages.h"

#define LARGEST_IN_RAM (512 * MIB)
#define HUGE_PAGE_BYTES (2 * MIB)

static size_t packed_bytes(const struct source_run *runs, size_t count)
{
	size_t pages = 0;

	for (size_t i = 0; i < count; i++)
		pages += runs[i].zero ? 0 : runs[i].count;
	return pages * PAGE_BYTES;
}

static void release_room(struct page_copy *copy)
{
	if (copy->packed)
		munmap(TAKE_PTR(copy->packed), TAKE_VALUE(copy->capacity, 0));
}

static int make_room(struct page_copy *copy, size_t len, const struct layerfs_store *store,
		     struct layerfs_error *err)
{
	CLEANUP(closep) int fd = -1;
	void *room;

	if (copy->packed && len <= copy->capacity)
		return 0;
	release_room(copy);
	len = (len / HUGE_PAGE_BYTES + 1) * HUGE_PAGE_BYTES;
	/* Where the store's file system has no such files, RAM must do. */
	if (len > LARGEST_IN_RAM)
		fd = openat(store->area_fds[AREA_TMP], ".", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
	if (fd >= 0 && (errno = posix_fallocate(fd, 0, (off_t)len)) != 0)
		return error_errno(err, "store %s: cannot set aside %s for the changed pages",
				   store->path, size_text(len).text);
	room = mmap(NULL, len, PROT_READ | PROT_WRITE,
		    fd >= 0 ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS, fd, 0);
	if (room == MAP_FAILED)
		return error_errno(err, "cannot set aside %s for the changed pages",
				   size_text(len).text);
	/* Were the room inherited by a child, each page would fault once more. */
	madvise(room, len, MADV_DONTFORK);
	madvise(room, len, MADV_HUGEPAGE);
	copy->packed = room;
	copy->capacity = len;
	return 0;
}

static int find_stored(const struct page_copy *copy, const struct guest_ram *ram, page_set *pages)
{
	return watch_find_stored(&copy->watch, ram, pages) ?: page_set_unite(pages, &copy->equal);
}

static int find_changes(struct page_copy *copy, const struct guest_ram *ram,
			struct layerfs_error *err)
{
	int ret;

	copy->runs.count = copy->stored.count = 0;
	if (find_stored(copy, ram, &copy->stored) < 0)
		return error_no_memory(err);
	ret = guest_ram_changes(ram, &copy->stored, &copy->runs, err);
	copy->len = packed_bytes(copy->runs.items, copy->runs.count);
	return ret;
}

/* The runs that have bytes, with the process's pages in place of the file's. */
static int locate_runs(const run_list *runs, const struct guest_ram *ram, run_list *located,
		       struct layerfs_error *err)
{
	const struct region *region = ram->regions.items;

	for (size_t i = 0; i < runs->count; i++) {
		struct source_run run = runs->items[i];

		while (run.page >= region->page + region->count)
			region++;
		run.page += region->address / PAGE_BYTES - region->page;
		if (!run.zero && array_push(located, run) < 0)
			return error_no_memory(err);
	}
	return 0;
}

static int read_runs(struct page_copy *copy, const struct guest_ram *ram, struct layerfs_error *err)
{
	CLEANUP(array_freep) run_list located = { 0 };
	int ret = locate_runs(&copy->runs, ram, &located, err);

	return ret ?: process_read(ram->pid, 0, located.items, located.count, copy->packed, err);
}

static bool has_swapped_pages(pid_t pid)
{
	CLEANUP(freep) char *status = NULL;

	return proc_read(pid, "status", &status, NULL) == 0 &&
	       strtol(string_after(status, "\nVmSwap:"), NULL, 10) > 0;
}

int page_copy_prepare(struct page_copy *copy, const struct guest_ram *ram,
		      const struct layerfs_store *store, struct layerfs_error *err)
{
	int ret = find_changes(copy, ram, err);

	if (ret == 0)
		ret = make_room(copy, copy->len + copy->len / 8, store, err);
	if (ret == 0 && copy->capacity <= LARGEST_IN_RAM)
		madvise(copy->packed, copy->capacity, MADV_POPULATE_WRITE);
	if (ret == 0 && has_swapped_pages(ram->pid))
		read_runs(copy, ram, NULL);
	return ret;
}

/* Only private pages: to read another could mean to wait for a remote. */
void page_copy_compare(struct page_copy *copy, const struct guest_ram *ram,
		       const struct stack *parent)
{
	CLEANUP(array_freep) page_set guess = TAKE_VALUE(copy->equal, (page_set){ 0 });

	for (size_t i = 0; guess.count && i < ram->regions.count; i++) {
		const struct region *region = &ram->regions.items[i];
		CLEANUP(array_freep) page_set pages = { 0 }, zeros = { 0 };

		if (process_private_pages(ram->pid, region->address, region->page, region->count,
					  &pages, &zeros, NULL) == 0 &&
		    page_set_intersect(&pages, &guess) == 0)
			stored_pages_find(ram->pid, region, parent, &pages, &copy->equal);
	}
}

int page_copy_take(struct page_copy *copy, const struct guest_ram *ram,
		   const struct layerfs_store *store, struct layerfs_error *err)
{
	int ret = find_changes(copy, ram, err);

	if (ret == 0)
		ret = make_room(copy, copy->len, store, err);
	return ret ?: read_runs(copy, ram, err);
}

static bool same_runs(const run_list *a, const run_list *b)
{
	for (size_t i = 0; i < MIN(a->count, b->count); i++)
		if (a->items[i].page != b->items[i].page ||
		    a->items[i].count != b->items[i].count || a->items[i].zero != b->items[i].zero)
			return false;
	return a->count == b->count;
}

/* -EBUSY at the first difference. */
static int compare_bytes(const struct page_copy *copy, const struct guest_ram *ram,
			 struct layerfs_error *err)
{
	CLEANUP(array_freep) run_list located = { 0 };
	struct page_batch batch = { 0 };
	struct runs_source batches;
	int ret = locate_runs(&copy->runs, ram, &located, err);

	runs_source_init(&batches, 0, located.items, located.count, copy->packed);
	while (ret == 0 && (ret = source_next(&batches.source, &batch, err)) == 0) {
		ret = process_read(ram->pid, 0, batch.runs, batch.run_count, batch.buffer, err);
		if (ret == 0 &&
		    memcmp(batch.buffer, batch.bytes, batch.page_count * PAGE_BYTES) != 0)
			ret = -EBUSY;
	}
	free(batch.buffer);
	return ret == PIPELINE_END ? 0 : ret;
}

int page_copy_check(const struct page_copy *copy, const struct guest_ram *ram,
		    struct layerfs_error *err)
{
	CLEANUP(array_freep) run_list runs = { 0 };
	CLEANUP(array_freep) page_set stored = { 0 };
	int ret = compare_bytes(copy, ram, err);

	if (ret == 0 && find_stored(copy, ram, &stored) < 0)
		return error_no_memory(err);
	if (ret == 0)
		ret = guest_ram_changes(ram, &stored, &runs, err);
	if (ret == -EBUSY || (ret == 0 && !same_runs(&copy->runs, &runs)))
		return error_set(err, -EBUSY,
				 "the memory of process %d changes while its threads are stopped; "
				 "pause the device or the other process that writes to it",
				 ram->pid);
	return ret;
}

static int find_unwritten(const struct page_copy *copy, const struct guest_ram *ram,
			  const page_set *pages, page_set *unwritten)
{
	CLEANUP(array_freep) page_set copied = { 0 };
	int ret = 0;

	for (size_t i = 0; ret == 0 && i < ram->regions.count; i++)
		ret = page_set_add(unwritten, ram->regions.items[i].page,
				   ram->regions.items[i].count);
	for (size_t i = 0; ret == 0 && i < copy->runs.count; i++)
		ret = page_set_add(&copied, copy->runs.items[i].page, copy->runs.items[i].count);
	return ret ?: page_set_intersect(unwritten, pages) ?: page_set_subtract(unwritten, &copied) ?: page_set_subtract(unwritten, &copy->stored);
}

/* Only the mount may be able to fetch what a lazy pull has left out. */
static int read_mapped(const struct parent *mapped, const struct page_range *pages, uint8_t *bytes,
		       struct layerfs_error *err)
{
	const struct snapshot_file *file = &mapped->file;
	const uint64_t offset = pages->page * PAGE_BYTES;
	const size_t len = MIN(pages->count * PAGE_BYTES, file->length - offset);
	CLEANUP(closep) int fd = -1;
	int ret = layerfs_snapshot_read(mapped->snapshot, file->name, bytes, len, offset, err);

	if (ret == -EREMOTE && file->mount)
		fd = snapshot_file_open_beside(file, file->name, NULL);
	return fd >= 0 && pread_exact(fd, bytes, len, offset) == 0 ? 0 : ret;
}

static int interleave(struct page_copy *both, const struct page_copy *copy,
		      const struct guest_ram *ram, const page_set *unwritten,
		      struct layerfs_error *err)
{
	const uint8_t *copied = copy->packed;
	int ret = 0;

	for (size_t c = 0, u = 0; ret == 0 && (c < copy->runs.count || u < unwritten->count);) {
		struct source_run run;

		if (c == copy->runs.count ||
		    (u < unwritten->count && unwritten->items[u].page < copy->runs.items[c].page)) {
			const struct page_range *pages = &unwritten->items[u++];

			run = (struct source_run){ pages->page, pages->count,
						   !guest_ram_parent(ram) };
			if (!run.zero)
				ret = read_mapped(&ram->parent, pages, both->packed + both->len,
						  err);
		} else {
			run = copy->runs.items[c++];
			memcpy(both->packed + both->len, copied, packed_bytes(&run, 1));
			copied += packed_bytes(&run, 1);
		}
		both->len += packed_bytes(&run, 1);
		if (array_push(&both->runs, run) < 0)
			return error_no_memory(err);
	}
	return ret;
}

int page_copy_add_unwritten(struct page_copy *copy, const struct guest_ram *ram,
			    const page_set *pages, const struct layerfs_store *store,
			    struct layerfs_error *err)
{
	CLEANUP(array_freep) page_set unwritten = { 0 };
	CLEANUP(page_copy_free) struct page_copy both = { 0 };
	size_t len = copy->len;
	int ret;

	if (find_unwritten(copy, ram, pages, &unwritten) < 0)
		return error_no_memory(err);
	if (unwritten.count == 0)
		return 0;
	if (guest_ram_parent(ram))
		len += page_set_pages(&unwritten) * PAGE_BYTES;
	ret = make_room(&both, len, store, err) ?: interleave(&both, copy, ram, &unwritten, err);
	if (ret == 0) {
		both.stored = TAKE_VALUE(copy->stored, (page_set){ 0 });
		page_copy_free(copy);
		*copy = TAKE_VALUE(both, (struct page_copy){ 0 });
	}
	return ret;
}

void page_copy_free(struct page_copy *copy)
{
	watch_end(&copy->watch);
	release_room(copy);
	free(copy->equal.items);
	free(copy->stored.items);
	free(copy->runs.items);
}
