#include <inttypes.h>
#include <sys/ioctl.h>
#include <sys/uio.h>

#include "support/error.h"
#include "support/io.h"
#include "support/proc.h"
#include "support/vmas.h"
#include "vmm-glue/compose/kernel.h"
#include "vmm-glue/process/pages.h"

/* PAGEMAP_SCAN of Linux 6.7, which older headers lack. */
struct scan_request {
	uint64_t size, flags, start, end, walk_end;
	uint64_t regions, region_count, max_pages;
	uint64_t inverted, all_of, any_of, reported;
};

struct scan_region {
	uint64_t start, end, kinds;
};

#define PAGE_SCAN _IOWR('f', 16, struct scan_request)
#define SCAN_PROTECTS (1U << 0)
#define KIND_WATCHED (1U << 0)
#define KIND_WRITTEN (1U << 1)
#define KIND_FILE (1U << 2)
#define KIND_PRESENT (1U << 3)
#define KIND_SWAPPED (1U << 4)
#define KIND_ZERO_PAGE (1U << 5)

#define ENTRY_PRESENT ((uint64_t)1 << 63)
#define ENTRY_SWAPPED ((uint64_t)1 << 62)
#define ENTRY_FILE ((uint64_t)1 << 61)

#define REGIONS_AT_ONCE 256
#define ENTRIES_AT_ONCE 2048
#define PROBES_AT_ONCE 256
#define RUNS_AT_ONCE 256

struct search {
	int fd;
	uint64_t origin;
	uint64_t page, end; /* of what is still to be searched */
	page_set *pages, *zeros;
};

/* Where the kernel cannot answer, it leaves @search open. */
static int search_regions(struct search *search, struct scan_request request)
{
	struct scan_region regions[REGIONS_AT_ONCE];

	while (search->page < search->end) {
		int count;

		request.size = sizeof(request);
		request.start = search->origin + search->page * PAGE_BYTES;
		request.end = search->origin + search->end * PAGE_BYTES;
		request.regions = (uintptr_t)regions;
		request.region_count = ARRAY_SIZE(regions);
		request.reported = KIND_ZERO_PAGE;
		count = ioctl(search->fd, PAGE_SCAN, &request);
		if (count < 0)
			return 0;
		for (int i = 0; i < count; i++)
			if (page_set_add(regions[i].kinds ? search->zeros : search->pages,
					 (regions[i].start - search->origin) / PAGE_BYTES,
					 (regions[i].end - regions[i].start) / PAGE_BYTES) < 0)
				return -ENOMEM;
		search->page = (request.walk_end - search->origin) / PAGE_BYTES;
	}
	return 0;
}

static int search_entries(struct search *search, uint64_t unwanted)
{
	uint64_t entries[ENTRIES_AT_ONCE];

	while (search->page < search->end) {
		size_t count = MIN(search->end - search->page, ARRAY_SIZE(entries));
		uint64_t first = (search->origin + search->page * PAGE_BYTES) / PAGE_BYTES;
		int ret = pread_exact(search->fd, entries, count * sizeof(*entries),
				      first * sizeof(*entries));

		for (size_t i = 0; ret == 0 && i < count; i++)
			if (entries[i] & (ENTRY_PRESENT | ENTRY_SWAPPED) &&
			    !(entries[i] & unwanted))
				ret = page_set_add(search->pages, search->page + i, 1);
		if (ret < 0)
			return ret;
		search->page += count;
	}
	return 0;
}

static const struct scan_request private_pages = { .inverted = KIND_FILE,
						   .all_of = KIND_FILE,
						   .any_of = KIND_PRESENT | KIND_SWAPPED };

int process_private_pages(pid_t pid, uint64_t address, uint64_t page, uint64_t count,
			  page_set *pages, page_set *zeros, struct layerfs_error *err)
{
	CLEANUP(closep) int fd = proc_open(pid, "pagemap", err);
	struct search search = {
		fd, address - page * PAGE_BYTES, page, page + count, pages, zeros
	};
	int ret;

	if (fd < 0)
		return fd;
	ret = search_regions(&search, private_pages);
	if (ret == 0)
		ret = search_entries(&search, ENTRY_FILE);
	if (ret < 0)
		return error_cause(err, ret, "cannot tell which pages process %d has written",
				   (int)(pid ? pid : getpid()));
	return 0;
}

int process_touched_pages(pid_t pid, uint64_t address, uint64_t page, uint64_t count,
			  page_set *pages)
{
	static const struct scan_request touched = { .any_of = KIND_PRESENT | KIND_SWAPPED };
	CLEANUP(closep) int fd = proc_open(pid, "pagemap", NULL);
	struct search search = {
		fd, address - page * PAGE_BYTES, page, page + count, pages, pages
	};

	return fd < 0 ? fd : search_regions(&search, touched) ?: search_entries(&search, 0);
}

static int search_watched(pid_t pid, uint64_t address, uint64_t page, uint64_t count,
			  const struct scan_request *request, page_set *pages)
{
	CLEANUP(closep) int fd = proc_open(pid, "pagemap", NULL);
	struct search search = {
		fd, address - page * PAGE_BYTES, page, page + count, pages, pages
	};
	int ret = fd < 0 ? fd : search_regions(&search, *request);

	return ret == 0 && search.page < search.end ? -ENOTSUP : ret;
}

/* Neither of these names a page that the kernel has dropped, for which it may keep a marker. */
#define KINDS_UNWANTED (KIND_FILE | KIND_ZERO_PAGE)
#define KINDS_WANTED (KIND_WATCHED | KIND_PRESENT)

int process_protect_pages(pid_t pid, uint64_t address, uint64_t count)
{
	const struct scan_request request = { .flags = SCAN_PROTECTS,
					      .inverted = KINDS_UNWANTED,
					      .all_of = KINDS_UNWANTED | KINDS_WANTED };
	CLEANUP(array_freep) page_set pages = { 0 };

	return search_watched(pid, address, 0, count, &request, &pages);
}

int process_protected_pages(pid_t pid, uint64_t address, uint64_t page, uint64_t count,
			    page_set *pages)
{
	const struct scan_request request = { .inverted = KINDS_UNWANTED | KIND_WRITTEN,
					      .all_of = KINDS_UNWANTED | KIND_WRITTEN |
							KINDS_WANTED };

	return search_watched(pid, address, page, count, &request, pages);
}

struct memory_reader {
	pid_t pid;
	pid_t thread; /* for process_vm_readv(), or 0 to do without */
	int fd; /* of its mem file, opened on demand: that is slower, but ignores protection */
};

static int read_slowly(struct memory_reader *reader, uint64_t address, uint8_t *buf, size_t len,
		       struct layerfs_error *err)
{
	int ret;

	if (reader->fd < 0)
		reader->fd = proc_open(reader->pid, "mem", err);
	if (reader->fd < 0)
		return reader->fd;
	ret = pread_exact(reader->fd, buf, len, address);
	if (ret < 0)
		return error_cause(err, ret, "cannot read the memory of process %d at %#" PRIx64,
				   (int)(reader->pid ?: getpid()), address);
	return 0;
}

static int read_pieces(struct memory_reader *reader, const struct iovec *pieces, size_t count,
		       struct iovec to, struct layerfs_error *err)
{
	uint8_t *buf = to.iov_base;
	ssize_t got =
		reader->thread ? process_vm_readv(reader->thread, &to, 1, pieces, count, 0) : 0;
	size_t ahead = got > 0 ? (size_t)got : 0;
	int ret = 0;

	for (size_t i = 0; ret == 0 && i < count; buf += pieces[i++].iov_len) {
		const size_t done = MIN(ahead, pieces[i].iov_len);

		ahead -= done;
		if (done < pieces[i].iov_len)
			ret = read_slowly(reader, (uintptr_t)pieces[i].iov_base + done, buf + done,
					  pieces[i].iov_len - done, err);
	}
	return ret;
}

int process_read(pid_t pid, uint64_t origin, const struct source_run *runs, size_t count,
		 uint8_t *packed, struct layerfs_error *err)
{
	struct memory_reader reader = { .pid = pid, .fd = -1 };
	int ret = 0;

	/* process_vm_readv() pins pages, and so gives the process its own copy of merged ones. */
	if (kernel_setting(proc_path(pid, "ksm_merging_pages").text) <= 0)
		reader.thread = pid ? process_live_thread(pid) : gettid();
	for (size_t i = 0; ret == 0 && i < count;) {
		struct iovec pieces[RUNS_AT_ONCE];
		size_t used = 0, len = 0;

		/* One call reads under 2 GiB. */
		for (; i < count && used < RUNS_AT_ONCE && len < GIB; i++) {
			if (runs[i].zero)
				continue;
			pieces[used] =
				(struct iovec){ pointer_to(origin + runs[i].page * PAGE_BYTES),
						runs[i].count * PAGE_BYTES };
			len += pieces[used++].iov_len;
		}
		if (len == 0)
			continue;
		ret = read_pieces(&reader, pieces, used, (struct iovec){ packed, len }, err);
		packed += len;
	}
	closep(&reader.fd);
	return ret;
}

/* Not MADV_POPULATE_READ: before Linux 6.9, that retries a page that fails to read for ever. */
uint64_t process_fault_in(const void *address, uint64_t count)
{
	struct iovec first_bytes[PROBES_AT_ONCE];
	uint8_t bytes[PROBES_AT_ONCE];
	uint64_t done = 0;

	while (done < count) {
		struct iovec local = { bytes, MIN(count - done, PROBES_AT_ONCE) };
		ssize_t got;

		for (size_t i = 0; i < local.iov_len; i++)
			first_bytes[i] =
				(struct iovec){ (uint8_t *)address + (done + i) * PAGE_BYTES, 1 };
		got = process_vm_readv(gettid(), &local, 1, first_bytes, local.iov_len, 0);
		if (got <= 0)
			break;
		done += (uint64_t)got;
	}
	return done;
}
