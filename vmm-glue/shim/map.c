#include "vmm-glue/shim/map.h"

#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "support/proc.h"
#include "support/text.h"
#include "vmm-glue/compose/budget.h"
#include "vmm-glue/compose/compose.h"

#define TOUCHING_FLAGS (MAP_POPULATE | MAP_LOCKED)
#define EARLY_FDS 128

/* Any thread may map any file, so this makes only calls that all of a VMM's filters allow. */
static bool may_be_on_layerfs(int fd)
{
	CLEANUP(freep) char *mounts = NULL;
	CLEANUP(freep) char *info = NULL;
	char name[32];
	long id;

	snprintf(name, sizeof(name), "fdinfo/%d", fd);
	if (fcntl(fd, F_GET_SEALS) >= 0 || proc_read(0, name, &info, NULL) < 0 ||
	    proc_read(0, "mountinfo", &mounts, NULL) < 0)
		return false;
	id = strtol(string_after(info, "mnt_id:"), NULL, 10);
	for (char *rest = mounts, *line; (line = strsep(&rest, "\n"));)
		if (*line && strtol(line, NULL, 10) == id)
			return strstr(line, " - fuse.layerfs ");
	return true; /* it was opened in another namespace */
}

struct snapshot_file *shim_reopen(int fd)
{
	CLEANUP(snapshot_file_freep) struct snapshot_file *file = NULL;
	char path[PATH_MAX];
	struct layerfs_id id;
	struct statfs fs;
	struct stat st;
	int mode;

	if (!may_be_on_layerfs(fd) || descriptor_path(fd, path) < 0 ||
	    (!path_find_id(path, SNAPSHOTS_FOLDER, &id) && !strstr(path, CLONES_FOLDER)))
		return NULL;
	/* The kernel refuses to map these, and so must we. */
	mode = fcntl(fd, F_GETFL);
	if (mode < 0 || mode & O_PATH || (mode & O_ACCMODE) == O_WRONLY)
		return NULL;
	/* A copy of a mount's tree has the same paths, but anyone may have edited it. */
	if (statfs(descriptor_link(fd).text, &fs) < 0 || fs.f_type != FUSE_SUPER_MAGIC)
		return NULL;
	if (sysconf(_SC_PAGESIZE) != LAYERFS_PAGE_SIZE || fstat(fd, &st) < 0 ||
	    !S_ISREG(st.st_mode) || snapshot_file_open(path, &file, NULL) < 0)
		return NULL;
	return file->device == st.st_dev && file->inode == st.st_ino ? TAKE_PTR(file) : NULL;
}

/* VMMs make their VM early, and before they map a guest's memory. */
static bool uses_kvm(void)
{
	for (int fd = 0; fd < EARLY_FDS; fd++) {
		char target[32] = "";

		if (readlink(descriptor_link(fd).text, target, sizeof(target) - 1) > 0 &&
		    strcmp(target, "anon_inode:kvm-vm") == 0)
			return true;
	}
	return false;
}

/* Pages past the end of the file stay as they are, and raise SIGBUS as they would have. */
static int compose(const struct snapshot_file *file, const struct map_request *request,
		   void *address)
{
	CLEANUP(plan_free) struct plan plan = { 0 };
	uint64_t first = request->offset / PAGE_BYTES, file_pages = pages_in(file->length);
	const struct composition composition = {
		.origin = (uintptr_t)address - request->offset,
		.prot = request->prot,
		.flags = request->flags & (MAP_NORESERVE | TOUCHING_FLAGS),
		.under_kvm = uses_kvm(),
		.plan = &plan,
		.file = file,
		.piecewise = request->flags & TOUCHING_FLAGS,
	};
	struct page_range range = { first, 0 };

	if (first >= file_pages)
		return 0;
	range.count = MIN(pages_in(request->len), file_pages - first);
	if (plan_load(file, &plan, NULL) == 0) {
		plan_crop(&plan, range.page, range.count);
		if (plan_limit(&plan, budget_allowance(0)) == 0 &&
		    compose_range(&composition, range, NULL) == 0 &&
		    table_add(file, pages_at(address, range.count * PAGE_BYTES), first,
			      plan.segments.count) == 0)
			return 0;
	}
	return compose_flat(&composition, range, NULL);
}

void *shim_map(const struct snapshot_file *file, const struct map_request *request)
{
	/* Flat first, so that the kernel judges the arguments and picks the place. */
	void *address = kernel_mmap(request->address, request->len, request->prot,
				    request->flags & ~TOUCHING_FLAGS, file->fd, request->offset);
	int ret;

	if (address == MAP_FAILED)
		return address;
	table_cover(pages_at(address, request->len));
	ret = compose(file, request, address);
	if (ret == 0)
		return address;
	kernel_munmap(address, request->len);
	errno = -ret;
	return MAP_FAILED;
}
