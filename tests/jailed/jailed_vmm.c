/*
 * jailed_vmm FILE JAIL|- [write|spin]
 *
 * Maps FILE privately. Then, unless it is given "-", it moves into the empty folder JAIL, becomes
 * nobody, and lets a seccomp filter kill it for any call that it does not need. It prints the
 * mapping's address, and answers each letter on standard input with a number:
 *
 *   t  read every page                 h  halt the thread that writes or spins
 *   g  the longest that the spinning thread has stood still since the last g, in microseconds
 *   s  how often SIGRTMIN has come     f  make a forbidden call
 *   i  how often a wait that no signal reaches has ended with EINTR
 *   d  write the first word that each page must have, and no number
 *
 * In the jail it takes no SIGCONT. It exits with a message once a page, a register or the
 * result of a call is wrong.
 */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "support/macros.h"

#define NOBODY 65534
#define WRITE_EVERY_NS 20000
#define ALLOW(call)                                                                                \
	BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_##call, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)
#define expect(condition) check(condition, #condition)

static uint8_t *ram;
static size_t pages;
static uint64_t *original, *expected;
static atomic_bool halted;
static atomic_ulong signals, interruptions, longest_gap;
static pthread_barrier_t started;
static int poller;

static void check(bool holds, const char *condition)
{
	if (!holds)
		err(1, "%s", condition);
}

static volatile uint64_t *first_word(size_t page)
{
	return (uint64_t *)(ram + page * PAGE_BYTES);
}

static uint64_t now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000ULL + time.tv_nsec;
}

/* A page gets a new word, or the file's again, so that it is private and need not be. */
static void *write_and_check(void *unused)
{
	unsigned seed = (unsigned)now();

	pthread_barrier_wait(&started);
	for (uint64_t due = 0; !halted;) {
		const size_t page = rand_r(&seed) % pages;

		expect(*first_word(page) == expected[page]);
		if (now() < due)
			continue;
		due = now() + WRITE_EVERY_NS;
		*first_word(page) = expected[page] = rand_r(&seed) % 2 ? due : original[page];
	}
	return NULL;
}

static void *spin(void *unused)
{
	pthread_barrier_wait(&started);
	for (uint64_t last = now(), time; !halted; last = time)
		if ((time = now()) - last > longest_gap)
			longest_gap = time - last;
	return NULL;
}

static void *wait_for_ever(void *unused)
{
	pthread_barrier_wait(&started);
	while (epoll_pwait(poller, &(struct epoll_event){ 0 }, 1, -1, NULL) < 0 && errno == EINTR)
		interruptions++;
	expect(false);
	return NULL;
}

static void count_signal(int number)
{
	expect(number == SIGRTMIN);
	signals++;
}

/* The registers that a call does not use must come back as they were, too. */
static long read_letter(char *letter)
{
#ifdef __x86_64__
	register long r8 __asm__("r8") = 8, r9 __asm__("r9") = 9, r10 __asm__("r10") = 10;
	long result = SYS_read, fd = 0, len = 1;
	char *to = letter;

	__asm__ volatile("syscall"
			 : "+a"(result), "+D"(fd), "+S"(to), "+d"(len), "+r"(r8), "+r"(r9),
			   "+r"(r10)
			 :
			 : "rcx", "r11", "memory");
	expect(fd == 0 && to == letter && len == 1 && r8 == 8 && r9 == 9 && r10 == 10);
	expect(result >= 0);
	return result;
#else
	return read(0, letter, 1);
#endif
}

static void forbid_other_calls(void)
{
	struct sock_filter filter[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		ALLOW(read),
		ALLOW(write),
		ALLOW(futex),
		ALLOW(epoll_pwait),
		ALLOW(clock_gettime),
		ALLOW(rt_sigreturn),
		ALLOW(rt_sigprocmask),
		ALLOW(madvise),
		ALLOW(exit),
		ALLOW(exit_group),
		BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS),
	};
	const struct sock_fprog program = { ARRAY_SIZE(filter), filter };

	expect(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
	expect(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &program) ==
	       0);
}

static void map_ram(const char *path, bool remembers)
{
	const int fd = open(path, O_RDONLY);

	expect(fd >= 0);
	pages = lseek(fd, 0, SEEK_END) / PAGE_BYTES;
	ram = mmap(NULL, pages * PAGE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
		   fd, 0);
	original = calloc(pages, sizeof(*original));
	expected = calloc(pages, sizeof(*expected));
	expect(ram != MAP_FAILED && original && expected);
	for (size_t page = 0; remembers && page < pages; page++)
		original[page] = expected[page] = *first_word(page);
	close(fd);
}

static void say(unsigned long number)
{
	char line[32];

	expect(write(STDOUT_FILENO, line, sprintf(line, "%lu\n", number)) > 0);
}

static void obey(char letter, pthread_t worker)
{
	for (size_t page = 0; letter == 't' && page < pages; page++)
		(void)*first_word(page);
	if (letter == 'h' && !atomic_exchange(&halted, true))
		pthread_join(worker, NULL);
	if (letter == 'f')
		syscall(SYS_getppid);
	if (letter == 'd')
		expect(write(STDOUT_FILENO, expected, pages * sizeof(*expected)) > 0);
	else
		say(letter == 'g'   ? atomic_exchange(&longest_gap, 0) / 1000
		    : letter == 'i' ? interruptions
				    : signals);
}

int main(int argc, char **argv)
{
	const struct sigaction counting = { .sa_handler = count_signal, .sa_flags = SA_RESTART };
	const bool writes = argc > 3 && strcmp(argv[3], "write") == 0;
	const bool jailed = strcmp(argv[2], "-") != 0;
	pthread_t worker, waiter;
	sigset_t mask;
	char letter;

	map_ram(argv[1], writes);
	halted = argc <= 3;
	poller = epoll_create1(0);
	sigaction(SIGRTMIN, &counting, NULL);
	if (jailed) {
		sigaction(SIGCONT, &counting, NULL);
		expect(chroot(argv[2]) == 0 && chdir("/") == 0);
		expect(setgid(NOBODY) == 0 && setuid(NOBODY) == 0);
	}
	sigemptyset(&mask);
	sigaddset(&mask, SIGRTMIN);
	pthread_sigmask(SIG_BLOCK, &mask, NULL);
	pthread_barrier_init(&started, NULL, 3);
	expect(pthread_create(&worker, NULL, writes ? write_and_check : spin, NULL) == 0);
	expect(pthread_create(&waiter, NULL, wait_for_ever, NULL) == 0);
	pthread_barrier_wait(&started);
	if (halted)
		pthread_join(worker, NULL);
	pthread_sigmask(SIG_UNBLOCK, &mask, NULL);
	if (jailed)
		forbid_other_calls();
	say((uintptr_t)ram);
	while (read_letter(&letter) == 1)
		obey(letter, worker);
	_exit(0);
}
