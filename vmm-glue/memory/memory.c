/* A memory's life: map, look, unmap. */
#include <inttypes.h>

#include "layers/store/limits.h"
#include "layers/store/manifest.h"
#include "support/bytes.h"
#include "support/error.h"
#include "vmm-glue/compose/anchor.h"
#include "vmm-glue/compose/budget.h"
#include "vmm-glue/compose/kernel.h"
#include "vmm-glue/memory/mappings.h"
#include "vmm-glue/process/pages.h"
#include "vmm-glue/process/ranges.h"

#define ALIGNMENT (2 * MIB)

DEFINE_CLEANUP(struct layerfs_memory *, layerfs_memory_unmap)

static int check_options(const struct layerfs_map_options *options, struct layerfs_error *err)
{
	if (sysconf(_SC_PAGESIZE) != LAYERFS_PAGE_SIZE)
		return error_set(err, -EOPNOTSUPP,
				 "composed memory needs a kernel with 4 KiB pages");
	if (options && (options->flags & ~(uint64_t)LAYERFS_MAP_MERGEABLE ||
			!bytes_are_zero(options->reserved, sizeof(options->reserved))))
		return error_set(err, -EINVAL, "this release does not know one of the map options");
	return 0;
}

static struct layerfs_memory *memory_new(const struct layerfs_map_options *options)
{
	struct layerfs_memory *memory = calloc(1, sizeof(*memory));

	if (!memory)
		return NULL;
	pthread_mutex_init(&memory->lock, NULL);
	if (options)
		memory->options = *options;
	if (memory->options.max_size == 0 || memory->options.max_size > MAX_FILE_BYTES)
		memory->options.max_size = MAX_FILE_BYTES;
	return memory;
}

/* At least a page stays reserved on each side, so that no neighbour's mapping merges with ours. */
static size_t reserved_bytes(const struct layerfs_memory *memory)
{
	return (memory->pages + 1) * PAGE_BYTES + ALIGNMENT;
}

/* Takes @backing, always. */
static int reserve_and_map(struct layerfs_memory *memory, struct backing *backing, size_t size,
			   struct layerfs_error *err)
{
	void *reserved;
	int ret;

	memory->current = backing;
	memory->size = size;
	memory->pages = backing->pages;
	reserved = mmap(NULL, reserved_bytes(memory), PROT_NONE,
			MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (reserved == MAP_FAILED)
		return error_errno(err, "cannot reserve %s of address space", size_text(size).text);
	memory->reserved = reserved;
	memory->address = memory->reserved + (ALIGNMENT - (uintptr_t)reserved % ALIGNMENT);

	ret = memory_compose(memory, backing, err);
	if (ret == 0 && memory->options.flags & LAYERFS_MAP_MERGEABLE &&
	    kernel_madvise(memory->address, 0, MADV_MERGEABLE) < 0)
		return error_set(err, -EOPNOTSUPP, "this kernel has no KSM to merge pages");
	return ret;
}

int layerfs_memory_map(const char *path, const struct layerfs_map_options *options,
		       struct layerfs_memory **out, struct layerfs_error *err)
{
	CLEANUP(layerfs_memory_unmapp) struct layerfs_memory *memory = memory_new(options);
	int ret = memory ? check_options(options, err) : error_no_memory(err);
	struct backing *backing;

	if (ret == 0)
		ret = backing_open(path, memory->options.max_size, memory_budget(memory), &backing,
				   err);
	if (ret == 0)
		ret = reserve_and_map(memory, backing, backing->file->length, err);
	if (ret == 0)
		*out = TAKE_PTR(memory);
	return ret;
}

int layerfs_memory_create(const char *mount, size_t size, const struct layerfs_map_options *options,
			  struct layerfs_memory **out, struct layerfs_error *err)
{
	CLEANUP(layerfs_memory_unmapp) struct layerfs_memory *memory = memory_new(options);
	int ret = memory ? check_options(options, err) : error_no_memory(err);
	CLEANUP(freep) char *store = NULL;
	struct backing *backing;

	if (ret < 0)
		return ret;
	if (size > memory->options.max_size)
		return error_set(err, -EFBIG, "%zu bytes of memory pass the limit of %" PRIu64,
				 size, memory->options.max_size);
	/* Better to learn now than at the first capture that this is no mount. */
	ret = mount_store_path(mount, &store, err);
	if (ret < 0)
		return ret;
	memory->cold_mount = realpath(mount, NULL);
	if (!memory->cold_mount)
		return error_errno(err, "cannot resolve %s", mount);

	ret = backing_zeros(pages_in(size), &backing, err);
	if (ret == 0)
		ret = reserve_and_map(memory, backing, size, err);
	if (ret == 0)
		*out = TAKE_PTR(memory);
	return ret;
}

void layerfs_memory_unmap(struct layerfs_memory *memory)
{
	if (!memory)
		return;
	anchor_free(memory->anchor);
	if (memory->reserved)
		munmap(memory->reserved, reserved_bytes(memory));
	budget_account(&memory->mappings, 0);
	if (memory->mapped != memory->current)
		backing_free(memory->mapped);
	backing_free(memory->current);
	free(memory->unsettled.items);
	free(memory->discarded.items);
	free(memory->foreign.items);
	free(memory->marks);
	free(memory->cold_mount);
	pthread_mutex_destroy(&memory->lock);
	free(memory);
}

void *layerfs_memory_address(const struct layerfs_memory *memory)
{
	if (!memory->touched)
		((struct layerfs_memory *)memory)->touched = true;
	return memory->address;
}

size_t layerfs_memory_size(const struct layerfs_memory *memory)
{
	return memory->size;
}

static int no_snapshot(struct layerfs_error *err)
{
	return error_set(err, -ENOENT, "this memory has no snapshot until it is first captured");
}

int layerfs_memory_snapshot(struct layerfs_memory *memory, struct layerfs_id *id,
			    struct layerfs_error *err)
{
	LOCK_SCOPE(&memory->lock);

	if (!memory->current->file)
		return no_snapshot(err);
	*id = memory->current->file->id;
	return 0;
}

int layerfs_memory_open_file(struct layerfs_memory *memory, const char *name, int *fd,
			     struct layerfs_error *err)
{
	LOCK_SCOPE(&memory->lock);
	int ret = memory->current->file ? layerfs_file_name_check(name, err) : no_snapshot(err);

	if (ret == 0)
		ret = snapshot_file_open_beside(memory->current->file, name, err);
	if (ret < 0)
		return ret;
	*fd = ret;
	return 0;
}

static int check_piece(const struct layerfs_memory *memory, const struct segment *piece,
		       size_t *bad_offset, struct layerfs_error *err)
{
	const struct snapshot_file *file = memory->mapped->file;
	const char *source = memory->mapped->plan.sources.items[piece->source].path;
	uint64_t good = process_fault_in(memory_page(memory, piece->page), piece->count);
	size_t offset = (piece->page + good) * PAGE_BYTES;
	uint8_t byte;

	if (good == piece->count)
		return 0;
	if (bad_offset)
		*bad_offset = offset;
	/* A fault does not say why it failed; a read does. */
	if (errno != EFAULT || (pread(file->fd, &byte, 1, (off_t)offset) < 0 && errno != EIO))
		return error_errno(err, "%s: cannot read the page at offset %#zx", file->path,
				   offset);
	return error_set(err, -EBADMSG, "%s: the page at offset %#zx%s%s fails its check",
			 file->path, offset, *source ? " from " : "", source);
}

int layerfs_memory_check(struct layerfs_memory *memory, size_t offset, size_t len,
			 size_t *bad_offset, struct layerfs_error *err)
{
	LOCK_SCOPE(&memory->lock);
	struct page_range range;
	int ret = memory_pages_of(memory, offset, len, &range, err);

	if (ret < 0)
		return ret;
	FOR_EACH_PIECE (piece, &memory->mapped->plan, &range) {
		if (piece.source != SOURCE_ZERO)
			ret = check_piece(memory, &piece, bad_offset, err);
		if (ret < 0)
			return ret;
	}
	return 0;
}

int layerfs_memory_usage(struct layerfs_memory *memory, struct layerfs_usage *usage,
			 struct layerfs_error *err)
{
	struct mapped_range range = { .start = (uintptr_t)memory->address,
				      .end = (uintptr_t)memory_page(memory, memory->pages) };
	int ret = ranges_measure(0, &(range_list){ .items = &range, .count = 1 }, err);

	if (ret == 0)
		*usage = range.usage;
	return ret;
}
