#include "vmm-glue/shim/remap.h"

#include "support/error.h"
#include "support/proc.h"
#include "support/vmas.h"

#define KNOWN_FLAGS (MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP)

/* The mappings that the old range is made of. */
struct pieces {
	ARRAY(struct page_range) list;
	uint64_t pages;
	int prot; /* of the last */
	bool mixed;
};

static int note_piece(void *context, const struct vma *vma, struct layerfs_error *err)
{
	struct pieces *pieces = context;
	struct page_range range = pages_at(pointer_to(vma->start), vma->end - vma->start);

	(void)err;
	pieces->mixed |= pieces->pages && vma->prot != pieces->prot;
	pieces->prot = vma->prot;
	pieces->pages += range.count;
	return array_push(&pieces->list, range);
}

/* The lengths in @request are whole pages. */
static bool is_valid(const struct remap_request *request)
{
	uintptr_t old = (uintptr_t)request->old, address = (uintptr_t)request->address;
	int flags = request->flags;

	if (flags & ~KNOWN_FLAGS || (flags && !(flags & MREMAP_MAYMOVE)) || request->len == 0)
		return false;
	if (flags & MREMAP_DONTUNMAP && request->len != request->old_len)
		return false;
	return !(flags & MREMAP_FIXED) ||
	       (is_page_aligned(request->address) &&
		(address >= old + request->old_len || address + request->len <= old));
}

static void unmap(uint8_t *address, size_t len)
{
	table_remove(pages_at(address, len));
	kernel_munmap(address, len);
}

/* Maps the part of the file that follows the old range, after where that starts at @start. */
static int extend(const struct remap_request *request, uint8_t *start, int prot, int placement)
{
	CLEANUP(snapshot_file_freep) struct snapshot_file *file = NULL;
	CLEANUP(freep) char *path = NULL;
	struct page_range old = pages_at(request->old, request->old_len);
	struct map_request tail = { .address = start + request->old_len,
				    .len = request->len - request->old_len,
				    .prot = prot,
				    .flags = MAP_PRIVATE | placement };
	uint64_t last_page;

	if (table_source(range_end(&old) - 1, &path, &last_page) < 0 ||
	    snapshot_file_open(path, &file, NULL) < 0)
		return -ENOMEM;
	tail.offset = (last_page + 1) * PAGE_BYTES;
	return shim_map(file, &tail) == MAP_FAILED ? -ENOMEM : 0;
}

static int move_piece(const struct page_range *piece, uint64_t from, uint64_t to, int flags)
{
	uint64_t start = piece->page * PAGE_BYTES;
	size_t len = piece->count * PAGE_BYTES;

	if (kernel_mremap(pointer_to(start + from), len, len, MREMAP_MAYMOVE | MREMAP_FIXED | flags,
			  pointer_to(start + to)) == MAP_FAILED)
		return negative_errno();
	return 0;
}

/* All of them, or none. */
static int move_pieces(const struct pieces *pieces, uint64_t shift, int flags)
{
	for (size_t moved = 0; moved < pieces->list.count; moved++) {
		int ret = move_piece(&pieces->list.items[moved], 0, shift, flags);

		if (ret < 0) {
			while (moved--)
				move_piece(&pieces->list.items[moved], shift, 0, 0);
			return ret;
		}
	}
	return 0;
}

static int move(const struct remap_request *request, const struct pieces *pieces, uint8_t **result)
{
	const struct page_range kept = pages_at(request->old, MIN(request->len, request->old_len));
	uint8_t *to = kernel_mmap(request->address, request->len, PROT_NONE,
				  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE |
					  (request->flags & MREMAP_FIXED ? MAP_FIXED : 0),
				  -1, 0);
	int ret = 0;

	if (to == MAP_FAILED)
		return negative_errno();
	table_cover(pages_at(to, request->len));
	if (request->len > request->old_len)
		ret = extend(request, to, pieces->prot, MAP_FIXED);
	if (ret == 0)
		ret = move_pieces(pieces, (uintptr_t)to - (uintptr_t)request->old,
				  request->flags & MREMAP_DONTUNMAP);
	if (ret < 0) {
		unmap(to, request->len);
		return ret;
	}
	table_copy(kept, (uintptr_t)to / PAGE_BYTES);
	if (!(request->flags & MREMAP_DONTUNMAP))
		table_remove(kept);
	*result = to;
	return 0;
}

static int grow_or_move(const struct remap_request *request, const page_set *composed,
			struct pieces *pieces, uint8_t **result)
{
	size_t kept = MIN(request->len, request->old_len);
	/* As text: VMMs allow only the ioctls that they know. */
	int maps = proc_open(0, "maps", NULL);

	if (maps < 0 ||
	    process_parse_vmas(maps, (uintptr_t)request->old, (uintptr_t)request->old + kept,
			       note_piece, pieces, NULL) < 0)
		return -ENOMEM;
	if (pieces->pages != kept / PAGE_BYTES)
		return -EFAULT;
	if (request->len > request->old_len) {
		/* Only what would be one mapping of the flat file can grow. */
		if (pieces->mixed || page_set_pages(composed) != pieces->pages)
			return -EFAULT;
		if (!(request->flags & MREMAP_FIXED) &&
		    extend(request, request->old, pieces->prot, MAP_FIXED_NOREPLACE) == 0)
			return 0;
	}
	return request->flags & MREMAP_MAYMOVE ? move(request, pieces, result) : -ENOMEM;
}

void *shim_remap(const struct remap_request *asked, const page_set *composed)
{
	struct remap_request request = *asked;
	struct pieces pieces = { 0 };
	uint8_t *result = request.old;
	int ret = 0;

	request.old_len = pages_in(request.old_len) * PAGE_BYTES;
	request.len = pages_in(request.len) * PAGE_BYTES;
	if (!is_valid(&request))
		ret = -EINVAL;
	else if (request.len > request.old_len || request.flags & (MREMAP_FIXED | MREMAP_DONTUNMAP))
		ret = grow_or_move(&request, composed, &pieces, &result);
	free(pieces.list.items);
	if (ret < 0) {
		errno = -ret;
		return MAP_FAILED;
	}
	if (request.len < request.old_len)
		unmap(request.old + request.len, request.old_len - request.len);
	return result;
}
