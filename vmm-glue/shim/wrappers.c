/* The calls of libc that the shim stands in for, which are all that it exports. */
#include <stdarg.h>

#include "vmm-glue/shim/ram.h"
#include "vmm-glue/shim/remap.h"

/* Past this, no range is valid and sums could overflow. */
#define ADDRESS_LIMIT ((uint64_t)1 << 57)

/* By their symbols: the headers rename mmap() for large files. */
#define EXPORT_AS(symbol) __asm__(symbol) __attribute__((visibility("default")))

void *wrap_mmap(void *address, size_t len, int prot, int flags, int fd, off_t offset)
	EXPORT_AS("mmap");
void *wrap_mmap64(void *address, size_t len, int prot, int flags, int fd, off_t offset)
	EXPORT_AS("mmap64");
int wrap_munmap(void *address, size_t len) EXPORT_AS("munmap");
int wrap_madvise(void *address, size_t len, int advice) EXPORT_AS("madvise");
void *wrap_mremap(void *old, size_t old_len, size_t len, int flags, ...) EXPORT_AS("mremap");

/* The shim opens files on the way, which must neither show in errno nor cancel a thread. */
struct quiet {
	int saved_errno, cancel_state;
};

static struct quiet quiet_begin(void)
{
	struct quiet quiet = { .saved_errno = errno };

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &quiet.cancel_state);
	return quiet;
}

static void quiet_end(struct quiet quiet, bool failed)
{
	pthread_setcancelstate(quiet.cancel_state, NULL);
	if (!failed)
		errno = quiet.saved_errno;
}

static bool is_range(const void *address, size_t len)
{
	return is_page_aligned(address) && len && len < ADDRESS_LIMIT &&
	       (uintptr_t)address < ADDRESS_LIMIT;
}

static void *map_ram(struct map_request request, const char *path, uint64_t offset)
{
	CLEANUP(snapshot_file_freep) struct snapshot_file *file = NULL;

	request.flags &= ~MAP_ANONYMOUS;
	request.offset = offset;
	errno = -snapshot_file_open(path, &file, NULL);
	return file ? shim_map(file, &request) : MAP_FAILED;
}

static void *map(const struct map_request *request, int fd)
{
	struct quiet quiet = quiet_begin();
	struct snapshot_file *file = NULL;
	uint64_t offset;
	const char *ram = shim_claim_ram(request, &offset);
	void *address;

	if ((request->flags & (MAP_TYPE | MAP_ANONYMOUS)) == MAP_PRIVATE)
		file = shim_reopen(fd);
	if (ram) {
		address = map_ram(*request, ram, offset);
	} else if (file) {
		address = shim_map(file, request);
		snapshot_file_free(file);
	} else {
		address = kernel_mmap(request->address, request->len, request->prot, request->flags,
				      fd, request->offset);
		if (address != MAP_FAILED && request->flags & MAP_FIXED)
			table_cover(pages_at(address, request->len));
	}
	quiet_end(quiet, address == MAP_FAILED);
	return address;
}

void *wrap_mmap(void *address, size_t len, int prot, int flags, int fd, off_t offset)
{
	return map(&(struct map_request){ address, len, prot, flags, (uint64_t)offset }, fd);
}

void *wrap_mmap64(void *address, size_t len, int prot, int flags, int fd, off_t offset)
{
	return map(&(struct map_request){ address, len, prot, flags, (uint64_t)offset }, fd);
}

int wrap_munmap(void *address, size_t len)
{
	struct quiet quiet = quiet_begin();

	/* Beforehand, as another thread may be given the addresses at once. */
	if (is_range(address, len))
		table_remove(pages_at(address, len));
	quiet_end(quiet, false);
	return kernel_munmap(address, len);
}

/* The zero runs are anonymous memory, which takes advice that a file would refuse. */
static int refusal_by_file(int advice)
{
	if (advice == MADV_FREE || advice == MADV_WIPEONFORK)
		return EINVAL;
	return advice == MADV_REMOVE ? EACCES : 0;
}

/* Advises the pages around the @composed ones. Those get no huge pages, or end it with @refusal. */
static int advise_around(struct page_range range, const page_set *composed, int advice, int refusal)
{
	uint64_t page = range.page;
	int ret = 0;

	for (size_t i = 0; i <= composed->count; i++) {
		uint64_t end = i < composed->count ? composed->items[i].page : range_end(&range);

		if (end > page && kernel_madvise(pointer_to(page * PAGE_BYTES),
						 (end - page) * PAGE_BYTES, advice) < 0)
			ret = -1;
		if (refusal) {
			errno = refusal;
			return -1;
		}
		if (i < composed->count)
			page = range_end(&composed->items[i]);
	}
	return ret;
}

/*
 * A guest may count on zeros in the free pages that it has reported, and a file would bring its
 * bytes back. It expects nothing of a balloon's single pages, which would use up the mappings.
 */
static bool discard_ram(void *address, size_t len)
{
	return len > PAGE_BYTES && is_range(address, len) && shim_is_ram(address, len) &&
	       wrap_mmap(address, len, PROT_READ | PROT_WRITE,
			 MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1,
			 0) != MAP_FAILED;
}

int wrap_madvise(void *address, size_t len, int advice)
{
	CLEANUP(array_freep) page_set composed = { 0 };
	int refusal = refusal_by_file(advice);

	if (advice == MADV_DONTNEED && discard_ram(address, len))
		return 0;
	if ((refusal || advice == MADV_HUGEPAGE) && is_range(address, len) &&
	    table_find(pages_at(address, len), &composed) < 0) {
		errno = EAGAIN;
		return -1;
	}
	if (composed.count == 0)
		return kernel_madvise(address, len, advice);
	return advise_around(pages_at(address, len), &composed, advice, refusal);
}

static void *remap(const struct remap_request *request)
{
	CLEANUP(array_freep) page_set composed = { 0 };
	void *address;

	if (is_range(request->old, request->old_len) && request->len < ADDRESS_LIMIT &&
	    table_find(pages_at(request->old, request->old_len), &composed) < 0) {
		errno = ENOMEM;
		return MAP_FAILED;
	}
	if (composed.count)
		return shim_remap(request, &composed);
	address = kernel_mremap(request->old, request->old_len, request->len, request->flags,
				request->address);
	if (address != MAP_FAILED && request->flags & MREMAP_FIXED)
		table_cover(pages_at(address, request->len));
	return address;
}

void *wrap_mremap(void *old, size_t old_len, size_t len, int flags, ...)
{
	struct remap_request request = { old, old_len, len, flags, NULL };
	struct quiet quiet = quiet_begin();
	void *address;
	va_list rest;

	va_start(rest, flags);
	if (flags & MREMAP_FIXED)
		request.address = va_arg(rest, void *);
	va_end(rest);
	address = remap(&request);
	quiet_end(quiet, address == MAP_FAILED);
	return address;
}
