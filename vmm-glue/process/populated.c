#include "vmm-glue/process/populated.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>

#include "support/error.h"
#include "support/io.h"
#include "support/proc.h"
#include "support/vmas.h"
#include "vmm-glue/process/pages.h"

struct search {
	pid_t pid;
	uint64_t origin; /* the address of page 0 */
	page_set *pages;
};

/* These count a page as data from its first write through a mapping, not from its writeback. */
static bool holes_are_current(int fd)
{
	struct statfs fs;

	return fstatfs(fd, &fs) == 0 &&
	       (fs.f_type == TMPFS_MAGIC || fs.f_type == EXT4_SUPER_MAGIC ||
		fs.f_type == XFS_SUPER_MAGIC);
}

/* By the process's own descriptor, since the file may have no name here, or none at all. */
static int open_backing(pid_t pid, const struct vma *vma)
{
	CLEANUP(closedirp) DIR *fds = open_directory(AT_FDCWD, proc_path(pid, "fd").text);
	struct dirent *entry;

	while (fds && next_entry(fds, &entry) > 0) {
		struct stat st;

		if (fstatat(dirfd(fds), entry->d_name, &st, 0) == 0 && S_ISREG(st.st_mode) &&
		    st.st_dev == vma->device && st.st_ino == vma->inode)
			return openat(dirfd(fds), entry->d_name, O_RDONLY | O_CLOEXEC);
	}
	return -1;
}

/* Adds the pages of @vma, the first of which is number @page, where its file has data. */
static int add_file_data(const struct search *search, const struct vma *vma, uint64_t page)
{
	CLEANUP(closep) int fd = open_backing(search->pid, vma);
	const uint64_t limit = vma->offset + (vma->end - vma->start);
	uint64_t start, end = vma->offset;
	int ret = 0;

	if (fd < 0 || !holes_are_current(fd))
		return page_set_add(search->pages, page, pages_in(vma->end - vma->start));
	while (ret == 0 && (ret = next_data(fd, end, limit, &start, &end)) == 0 && start < limit) {
		const uint64_t first = (start - vma->offset) / PAGE_BYTES;

		ret = page_set_add(search->pages, page + first,
				   pages_in(end - vma->offset) - first);
	}
	return ret;
}

static int search_mapping(void *context, const struct vma *vma, struct layerfs_error *err)
{
	const struct search *search = context;
	const uint64_t page = (vma->start - search->origin) / PAGE_BYTES;
	CLEANUP(array_freep) page_set private = { 0 };
	CLEANUP(array_freep) page_set zeros = { 0 };
	int ret = vma->inode != 0 ? add_file_data(search, vma, page) : 0;

	if (ret < 0)
		return error_cause(err, ret, "cannot find the data in %s", vma->path);
	if (vma->shared)
		return 0;
	ret = process_private_pages(search->pid, vma->start, page, pages_in(vma->end - vma->start),
				    &private, &zeros, err);
	if (ret < 0)
		return ret;
	return page_set_unite(search->pages, &private) < 0 ? error_no_memory(err) : 0;
}

int process_populated_pages(pid_t pid, uint64_t address, struct page_range range, page_set *pages,
			    struct layerfs_error *err)
{
	struct search search = { pid, address - range.page * PAGE_BYTES, pages };

	return process_each_vma(pid, address, address + range.count * PAGE_BYTES, search_mapping,
				&search, err);
}
