#include "fs/cache/populate.h"

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "fs/cache/pace.h"
#include "fs/daemon/threads.h"

/* Linux 6 reads no more than the first for one piece of advice, and Linux 7 a whole request. */
#define ADVICE_PAGES ((size_t)32)
#define MAX_RUN_PAGES ((size_t)64)

struct child {
	_Atomic pid_t pid;
	const struct population *population;
	struct pace pace;
	LIST_ENTRY(child) link;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, child) children;

static bool await_page(int fd, uint64_t page)
{
	char byte;

	return syscall(SYS_pread64, fd, &byte, 1, page * PAGE_BYTES) == 1;
}

static size_t run_at(const page_list *pages, size_t at, size_t most)
{
	size_t run = 1;

	while (run < MIN(most, pages->count - at) &&
	       pages->items[at + run] == pages->items[at] + run)
		run++;
	return run;
}

static void advise_pages(struct pace *pace, int fd, const page_list *pages)
{
	const uint64_t *page = pages->items;

	for (size_t i = 0, run, awaited = 0; i < pages->count; i += run) {
		run = run_at(pages, i, MAX_RUN_PAGES);
		for (size_t at = 0; at < run; at += ADVICE_PAGES)
			posix_fadvise(fd, (off_t)(page[i + at] * PAGE_BYTES),
				      (off_t)((run - at) * PAGE_BYTES), POSIX_FADV_WILLNEED);
		pace_advance(pace, run);
		if (i >= awaited + pace->room) {
			awaited = i - pace->room / 2;
			await_page(fd, page[awaited]);
		}
	}
}

static bool read_file(struct child *child, int root, const struct file_pages *file)
{
	const struct population *population = child->population;
	const int fd = file->path ? (int)syscall(SYS_openat, root, file->path, O_RDONLY) : -1;
	const page_list *pages = &file->pages;
	bool has_all = fd >= 0;

	posix_fadvise(fd, 0, 0, population->evicts ? POSIX_FADV_DONTNEED : POSIX_FADV_RANDOM);
	if (has_all)
		advise_pages(&child->pace, fd, pages);
	for (size_t i = 0; has_all && i < pages->count;
	     i += population->awaits_each ? 1 : run_at(pages, i, ADVICE_PAGES))
		has_all = await_page(fd, pages->items[i]);
	syscall(SYS_close, fd);
	return has_all;
}

/* It shares the worker's memory, so it makes system calls and nothing else. */
static _Noreturn void be_the_child(const struct mount_state *state, struct child *child)
{
	const struct population *population = child->population;
	bool has_all = true;
	int root;

	/* Whatever waits for the mount must not keep its connection, or any lock, alive. */
	syscall(SYS_close_range, 0, ~0U, 0);
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	prctl(PR_SET_NAME, "layerfs-fill");
	/* Woken, it takes no core from a guest. */
	sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){ 0 });
	child->pid = (pid_t)syscall(SYS_getpid);
	/* Through a mount of its own, where that is allowed, it never makes the real one busy. */
	root = (int)syscall(SYS_open_tree, AT_FDCWD, state->mountpoint, OPEN_TREE_CLONE);
	if (root < 0)
		root = (int)syscall(SYS_openat, AT_FDCWD, state->mountpoint, O_PATH);
	for (size_t i = 0; i < population->files.count; i++)
		has_all &= read_file(child, root, &population->files.items[i]);
	syscall(SYS_exit_group, has_all ? EXIT_SUCCESS : EXIT_FAILURE);
	__builtin_unreachable();
}

static int run_child(const struct mount_state *state, struct child *child)
{
	int status;
	/* fork() would copy the page tables, and posix_spawn() takes ten times as long. */
	// NOLINTBEGIN(clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork)
	const pid_t pid = vfork();

	if (pid == 0)
		be_the_child(state, child);
	// NOLINTEND(clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork)
	child->pid = 0;
	if (pid < 0 || waitpid(pid, &status, 0) < 0)
		return negative_errno();
	return status == 0 ? 0 : -EIO;
}

int populate(struct worker *worker, const struct population *population)
{
	struct child child = { .population = population,
			       .pace = population->reader == READER_WORKING_SET
					       ? pace_of_set(population->restore,
							     population->position)
					       : pace_of_scan() };
	int ret;

	if (population->files.count == 0)
		return 0;
	/* The child's requests need threads too, while this one waits for it. */
	if (threads_blocked() > MAX_REQUEST_SLOTS / 2)
		return -EAGAIN;
	pthread_mutex_lock(&lock);
	LIST_INSERT_HEAD(&children, &child, link);
	pthread_mutex_unlock(&lock);
	ret = run_child(worker->state, &child);

	LOCK_SCOPE(&lock);
	LIST_REMOVE(&child, link);
	return ret;
}

void population_free(struct population *population)
{
	for (size_t i = 0; i < population->files.count; i++) {
		free(population->files.items[i].path);
		free(population->files.items[i].pages.items);
	}
	free(population->files.items);
}

void populate_identify(pid_t opener, struct open_file *file)
{
	LOCK_SCOPE(&lock);

	for (struct child *child = LIST_FIRST(&children); child; child = LIST_NEXT(child, link)) {
		if (opener > 0 && child->pid == opener) {
			file->reader = child->population->reader;
			restore_join(child->population->restore, file);
		}
	}
}
