/*
 * filtered_mapper FILE OTHER-FILE
 *
 * Maps, advises, moves and unmaps under seccomp filters that kill for any call but those that
 * Cloud Hypervisor allows: first to the thread that restores, and then to every device's thread.
 * It writes out FILE's bytes and then its own mappings. FILE is at least 2 MiB long.
 */
#include <err.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "support/macros.h"

#define RW (PROT_READ | PROT_WRITE)
#define ALLOW(call)                                                                                \
	BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_##call, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)
#define LOAD_CALL BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr))
#define KILL BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS)
#define ALLOW_COMMON                                                                               \
	ALLOW(brk), ALLOW(close), ALLOW(exit_group), ALLOW(fcntl), ALLOW(futex), ALLOW(madvise),   \
		ALLOW(mmap), ALLOW(mprotect), ALLOW(mremap), ALLOW(munmap), ALLOW(openat),         \
		ALLOW(read), ALLOW(write)
#ifdef SYS_readlink
#define ALLOW_READLINK ALLOW(readlink)
#else
#define ALLOW_READLINK ALLOW(readlinkat)
#endif

static struct sock_filter restoring[] = {
	LOAD_CALL,	ALLOW_COMMON,  ALLOW(fstat),	 ALLOW(newfstatat), ALLOW(prctl),
	ALLOW(pread64), ALLOW(statfs), ALLOW(getrandom), ALLOW_READLINK,    KILL
};
static struct sock_filter device[] = { LOAD_CALL, ALLOW_COMMON, KILL };

#define expect(condition) check(condition, #condition)

static void check(bool holds, const char *condition)
{
	if (!holds)
		err(1, "%s", condition);
}

static void confine(struct sock_filter *filter, size_t len)
{
	expect(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ len, filter }) ==
	       0);
}

static void write_out_mappings(void)
{
	int fd = open("/proc/self/maps", O_RDONLY);
	char text[PAGE_BYTES];

	for (ssize_t got; (got = read(fd, text, sizeof(text))) > 0;)
		expect(write(STDOUT_FILENO, text, got) == got);
}

int main(int argc, char **argv)
{
	int file = open(argv[1], O_RDONLY), other = open(argv[2], O_RDONLY);
	int memfd = memfd_create("other", 0), unreadable = open(argv[1], O_PATH);
	size_t len = lseek(file, 0, SEEK_END);
	uint8_t *ram, *room = mmap(NULL, len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	expect(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
	confine(restoring, ARRAY_SIZE(restoring));
	expect(mmap(NULL, len, RW, MAP_PRIVATE, file, 1) == MAP_FAILED);
	expect(mmap(NULL, len, RW, MAP_PRIVATE, unreadable, 0) == MAP_FAILED);
	expect((ram = mmap(NULL, len - MIB, RW, MAP_PRIVATE, file, 0)) != MAP_FAILED);
	expect((ram = mremap(ram, len - MIB, len, MREMAP_MAYMOVE)) != MAP_FAILED);

	confine(device, ARRAY_SIZE(device));
	expect(mmap(NULL, MIB, RW, MAP_PRIVATE, other, 0) != MAP_FAILED);
	expect(mmap(NULL, MIB, RW, MAP_PRIVATE, memfd, 0) != MAP_FAILED);
	expect(mmap(NULL, MIB, RW, MAP_PRIVATE, -1, 0) == MAP_FAILED);
	expect((ram = mremap(ram, len, len, MREMAP_MAYMOVE | MREMAP_FIXED, room)) == room);
	expect(madvise(ram, len, MADV_FREE) < 0 && madvise(ram, len, MADV_DONTNEED) == 0);
	madvise(ram, len, MADV_HUGEPAGE);
	expect(write(STDOUT_FILENO, ram, len) == (ssize_t)len);
	write_out_mappings();
	expect(mmap(ram + MIB, PAGE_BYTES, RW, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) ==
	       ram + MIB);
	expect(munmap(ram, PAGE_BYTES) == 0 && munmap(ram + len - PAGE_BYTES, PAGE_BYTES) == 0);
	expect(munmap(ram, len) == 0);
	return 0;
}
