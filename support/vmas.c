#include "support/vmas.h"

#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/sysmacros.h>

#include "support/cleanup.h"
#include "support/error.h"
#include "support/proc.h"

/* PROCMAP_QUERY of Linux 6.11, which older headers lack. */
struct vma_query {
	uint64_t size, query_flags, address;
	uint64_t start, end, flags, page_size, offset, inode;
	uint32_t major, minor, name_size, build_id_size;
	uint64_t name, build_id;
};

#define VMA_QUERY _IOWR('f', 17, struct vma_query)
#define VMA_PROT_FLAGS (PROT_READ | PROT_WRITE | PROT_EXEC)
#define VMA_SHARED 0x08
#define VMA_COVERING_OR_NEXT 0x10

struct cursor {
	uint64_t start, end; /* of what is still to be visited */
	vma_visitor visit;
	void *context;
};

static int visit_vma(struct cursor *cursor, struct vma *vma, struct layerfs_error *err)
{
	if (vma->end <= cursor->start || vma->start >= cursor->end)
		return 0;
	if (vma->start < cursor->start) {
		vma->offset += vma->inode ? cursor->start - vma->start : 0;
		vma->start = cursor->start;
	}
	vma->end = MIN(vma->end, cursor->end);
	cursor->start = vma->end;
	return cursor->visit(cursor->context, vma, err);
}

/* Skips the rest of the address space. Where the kernel cannot answer, it leaves @cursor open. */
static int query_each(struct cursor *cursor, int fd, struct layerfs_error *err)
{
	char path[PATH_MAX] = "";
	int ret = 0;

	while (ret == 0 && cursor->start < cursor->end) {
		struct vma_query query = { .size = sizeof(query),
					   .query_flags = VMA_COVERING_OR_NEXT,
					   .address = cursor->start,
					   .name_size = sizeof(path),
					   .name = (uintptr_t)path };
		struct vma vma;

		if (ioctl(fd, VMA_QUERY, &query) < 0) {
			if (errno == ENOENT)
				cursor->start = cursor->end;
			break;
		}
		path[query.name_size ? query.name_size - 1 : 0] = '\0';
		path_strip_deleted(path);
		vma = (struct vma){ .start = query.start,
				    .end = query.end,
				    .offset = query.offset,
				    .device = makedev(query.major, query.minor),
				    .inode = query.inode,
				    .prot = (int)(query.flags & VMA_PROT_FLAGS),
				    .shared = query.flags & VMA_SHARED,
				    .path = path };
		ret = visit_vma(cursor, &vma, err);
		cursor->start = MAX(cursor->start, query.end);
	}
	return ret;
}

/* Reads a number and the @separator after it. Sets *@at to NULL if they are not there. */
static uint64_t take_number(char **at, int base, char separator)
{
	uint64_t value;
	char *end;

	if (!*at)
		return 0;
	value = strtoull(*at, &end, base);
	*at = end != *at && *end == separator ? end + 1 : NULL;
	return value;
}

static void clean_path(char *path)
{
	static const char newline[] = "\\012";

	path[strcspn(path, "\n")] = '\0';
	for (char *at = path; (at = strstr(at, newline));) {
		*at = '\n';
		memmove(at + 1, at + strlen(newline), strlen(at + strlen(newline)) + 1);
	}
	path_strip_deleted(path);
}

/* "START-END rwxp OFFSET MAJOR:MINOR INODE PATH". @vma keeps pointing into @line. */
static bool parse_vma(char *line, struct vma *out)
{
	struct vma vma = { 0 };
	unsigned major, minor;
	char *at = line;

	vma.start = take_number(&at, 16, '-');
	vma.end = take_number(&at, 16, ' ');
	if (!at || strnlen(at, 5) < 5)
		return false;
	vma.prot = (at[0] == 'r' ? PROT_READ : 0) | (at[1] == 'w' ? PROT_WRITE : 0) |
		   (at[2] == 'x' ? PROT_EXEC : 0);
	vma.shared = at[3] == 's';
	at += 5;
	vma.offset = take_number(&at, 16, ' ');
	major = (unsigned)take_number(&at, 16, ':');
	minor = (unsigned)take_number(&at, 16, ' ');
	vma.device = makedev(major, minor);
	vma.inode = take_number(&at, 10, ' ');
	if (!at)
		return false;
	at += strspn(at, " ");
	clean_path(at);
	vma.path = at;
	*out = vma;
	return true;
}

/* One of the lines like "Rss:  12 kB" that follow a mapping in smaps, which has Rss first. */
static void parse_detail(const char *line, struct vma *vma)
{
	struct layerfs_usage *usage = &vma->usage;
	const char *colon = strchr(line, ':');
	uint64_t bytes = colon ? strtoull(colon + 1, NULL, 10) * KIB : 0;

	if (strncmp(line, "Rss:", 4) == 0) {
		usage->shared_bytes = bytes;
	} else if (strncmp(line, "Anonymous:", 10) == 0) {
		usage->private_bytes = bytes;
		usage->shared_bytes -= MIN(bytes, usage->shared_bytes);
	} else if (strncmp(line, "Pss:", 4) == 0) {
		usage->proportional_bytes = bytes;
	} else if (strncmp(line, "Swap:", 5) == 0) {
		usage->swapped_bytes = bytes;
	} else if (strncmp(line, "VmFlags:", 8) == 0) {
		snprintf(vma->flags, sizeof(vma->flags), "%s", colon + 1);
	}
}

/* A mapping is visited once the next one begins. */
int process_parse_vmas(int fd, uint64_t start, uint64_t end, vma_visitor visit, void *context,
		       struct layerfs_error *err)
{
	struct cursor cursor = { start, end, visit, context };
	char buffer[BUFSIZ];
	CLEANUP(fclosep) FILE *file = fdopen(fd, "r");
	CLEANUP(freep) char *path = NULL;
	CLEANUP(freep) char *line = NULL;
	struct vma vma = { 0 }, next;
	size_t capacity = 0;

	if (!file) {
		close(fd);
		return error_no_memory(err);
	}
	/* Else libc calls fstat(), which would end some threads of a VMM under the shim. */
	setvbuf(file, buffer, _IOFBF, sizeof(buffer));
	while (vma.start < end && getline(&line, &capacity, file) > 0) {
		int ret;

		if (!parse_vma(line, &next)) {
			parse_detail(line, &vma);
			continue;
		}
		ret = visit_vma(&cursor, &vma, err);
		if (ret != 0)
			return ret;
		free(path);
		vma = next;
		vma.path = path = strdup(next.path);
		if (!path)
			return error_no_memory(err);
	}
	if (vma.start < end && !feof(file))
		/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
		return error_errno(err, "cannot read the mappings of a process");
	return visit_vma(&cursor, &vma, err);
}

int process_each_vma(pid_t pid, uint64_t start, uint64_t end, vma_visitor visit, void *context,
		     struct layerfs_error *err)
{
	struct cursor cursor = { start, end, visit, context };
	CLEANUP(closep) int fd = proc_open(pid, "maps", err);
	int ret;

	if (fd < 0)
		return fd;
	ret = query_each(&cursor, fd, err);
	if (ret != 0 || cursor.start >= cursor.end)
		return ret;
	return process_parse_vmas(TAKE_FD(fd), cursor.start, end, visit, context, err);
}

int process_each_usage(pid_t pid, uint64_t start, uint64_t end, vma_visitor visit, void *context,
		       struct layerfs_error *err)
{
	int fd = proc_open(pid, "smaps", err);

	return fd < 0 ? fd : process_parse_vmas(fd, start, end, visit, context, err);
}

static int count_vma(void *count, const struct vma *vma, struct layerfs_error *err)
{
	(void)vma, (void)err;
	++*(size_t *)count;
	return 0;
}

size_t process_count_vmas(pid_t pid, uint64_t start, uint64_t end)
{
	size_t count = 0;

	return process_each_vma(pid, start, end, count_vma, &count, NULL) == 0 ? count : 0;
}
