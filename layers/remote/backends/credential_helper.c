#include "layers/remote/backends/credential_helper.h"

#include <ctype.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "support/io.h"

#define MAX_OUTPUT_BYTES MIB
#define MAX_QUOTED_BYTES 300
#define POLL_NS (2 * NS_PER_MS)
/* A slow run needs time, and a hung one a successor. So short ones follow beside the first. */
#define FIRST_RUN_SECONDS 30
#define SHORT_RUN_SECONDS 7

struct helper {
	struct renewal *renewal;
	char *const *argv;
	const char *input;
	bool has_terminal;
};

/* Its streams are files in memory, so neither it nor a daemon that it leaves behind can block. */
struct run {
	pid_t pid; /* 0 once it has ended */
	int status;
	int streams[3];
};

#define NO_RUN ((struct run){ .streams = { -1, -1, -1 } })

static void run_end(struct run *run)
{
	if (run->pid) {
		kill(getpgid(run->pid) == run->pid ? -run->pid : run->pid, SIGKILL);
		waitpid(run->pid, NULL, 0);
	}
	for (size_t i = 0; i < ARRAY_SIZE(run->streams); i++)
		closep(&run->streams[i]);
	*run = NO_RUN;
}

/* Returns a positive errno. Only our own process group may use a terminal. */
static int spawn(const struct helper *helper, struct run *run)
{
	CLEANUP(posix_spawn_file_actions_destroy) posix_spawn_file_actions_t actions;
	CLEANUP(posix_spawnattr_destroy) posix_spawnattr_t attributes;
	short flags = POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF;
	sigset_t none, all;
	int ret = 0;

	posix_spawn_file_actions_init(&actions);
	posix_spawnattr_init(&attributes);
	sigemptyset(&none);
	sigfillset(&all);
	posix_spawnattr_setsigmask(&attributes, &none);
	posix_spawnattr_setsigdefault(&attributes, &all);
	if (!helper->has_terminal)
		flags |= POSIX_SPAWN_SETPGROUP;
	posix_spawnattr_setflags(&attributes, flags);
	for (int fd = 0; ret == 0 && fd <= STDERR_FILENO; fd++)
		ret = posix_spawn_file_actions_adddup2(&actions, run->streams[fd], fd);
	ret = ret ?: posix_spawn_file_actions_addclosefrom_np(&actions, STDERR_FILENO + 1);
	return ret
		       ?: posix_spawnp(&run->pid, helper->argv[0], &actions, &attributes,
				       helper->argv, environ);
}

static int run_start(const struct helper *helper, struct run *run, struct layerfs_error *err)
{
	int ret = 0;

	for (size_t i = 0; ret == 0 && i < ARRAY_SIZE(run->streams); i++) {
		run->streams[i] = memfd_create("helper", MFD_CLOEXEC);
		ret = run->streams[i] < 0 ? negative_errno() : 0;
	}
	ret = ret
		      ?: pwrite_all(run->streams[STDIN_FILENO], helper->input,
				    strlen(helper->input), 0);
	ret = ret ?: -spawn(helper, run);
	return ret < 0 ? error_set(err, -EKEYREJECTED, "cannot run it: %s", strerror(-ret)) : 0;
}

static bool has_ended(struct run *run)
{
	if (!run->pid || waitpid(run->pid, &run->status, WNOHANG) == 0)
		return false;
	run->pid = 0;
	return true;
}

static bool floods(const struct run *run)
{
	struct stat st;

	for (int fd = STDOUT_FILENO; run->pid && fd <= STDERR_FILENO; fd++)
		if (fstat(run->streams[fd], &st) == 0 && (size_t)st.st_size > MAX_OUTPUT_BYTES)
			return true;
	return false;
}

/* A new string, or NULL. */
static char *output_of(const struct run *run, int fd)
{
	char *text = NULL;

	if (lseek(run->streams[fd], 0, SEEK_SET) == 0)
		read_to_end(run->streams[fd], MAX_OUTPUT_BYTES, &text, NULL);
	return text;
}

/* Adds the end of a stream to the message, on one line, unless it may hold credentials. */
static void quote(const struct run *run, int fd, struct layerfs_error *err)
{
	CLEANUP(freep) char *text = output_of(run, fd);
	size_t len = 0;

	if (!err || !text || strcasestr(text, "\"Secret") || strcasestr(text, "\"SessionToken"))
		return;
	for (const char *next = text; *next; next++)
		if (!isspace((unsigned char)*next))
			text[len++] = *next;
		else if (len && text[len - 1] != ' ')
			text[len++] = ' ';
	len -= len && text[len - 1] == ' ';
	text[len] = '\0';
	if (len)
		error_format(err, err->code, 0, "%s: %s", err->message,
			     text + len - MIN(len, MAX_QUOTED_BYTES));
}

/* Docker's helpers print their errors where their answers go. */
static int take_answer(const struct run *run, char **answer, struct layerfs_error *err)
{
	int status = run->status;

	if (status == 0) {
		*answer = output_of(run, STDOUT_FILENO);
		return *answer ? 0 : error_set(err, -EKEYREJECTED, "it prints too much");
	}
	error_format(err, -EKEYREJECTED, 0, "it ended with %s %d",
		     WIFEXITED(status) ? "status" : "signal",
		     WIFEXITED(status) ? WEXITSTATUS(status) : WTERMSIG(status));
	quote(run, STDOUT_FILENO, err);
	quote(run, STDERR_FILENO, err);
	return -EKEYREJECTED;
}

static int hung(const struct run *run, uint64_t seconds, struct layerfs_error *err)
{
	error_format(err, -EKEYREJECTED, 0, "killed after %d s without an answer", (int)seconds);
	quote(run, STDERR_FILENO, err);
	return -EKEYREJECTED;
}

static void warn_of_hang(const struct helper *helper, const struct run *run, uint64_t seconds)
{
	struct layerfs_error warning;

	hung(run, seconds, &warning);
	error_prepend(&warning, "%s", helper->argv[0]);
	renewal_warn(helper->renewal, warning.message);
}

static int supervise(const struct helper *helper, char **answer, struct layerfs_error *err)
{
	CLEANUP(run_end) struct run first = NO_RUN;
	CLEANUP(run_end) struct run later = NO_RUN;
	uint64_t began_ns = now_ns(), later_at = SHORT_RUN_SECONDS;
	int ret = run_start(helper, &first, err);

	for (; ret == 0; ret = ret ?: backoff_check(&helper->renewal->backoff, 0, err)) {
		uint64_t seconds =
			helper->has_terminal ? 0 : (now_ns() - began_ns) / NS_PER_MS / 1000;

		if (has_ended(&first))
			return take_answer(&first, answer, err);
		/* One that fails may only have met the lock of the first. */
		if (has_ended(&later) && later.status == 0) {
			warn_of_hang(helper, &first, seconds);
			return take_answer(&later, answer, err);
		}
		if (floods(&first) || floods(&later))
			return error_set(err, -EKEYREJECTED, "it prints too much");
		if (seconds >= FIRST_RUN_SECONDS)
			return hung(&first, seconds, err);
		if (seconds >= later_at) {
			later_at = seconds + SHORT_RUN_SECONDS;
			run_end(&later);
			ret = run_start(helper, &later, err);
		}
		pause_ns(POLL_NS);
	}
	return ret;
}

int credential_helper_run(struct renewal *renewal, char *const *argv, const char *input,
			  char **answer, struct layerfs_error *err)
{
	CLEANUP(closep)
	int terminal = renewal->backoff.is_hard ? -1 : open("/dev/tty", O_RDONLY | O_CLOEXEC);
	const struct helper helper = { renewal, argv, input, terminal >= 0 };
	int ret;

	renewal_awaits(renewal, argv[0]);
	ret = supervise(&helper, answer, err);
	return ret < 0 ? error_context(err, ret, "%s", argv[0]) : 0;
}
