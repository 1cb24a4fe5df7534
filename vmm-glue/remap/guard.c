#include "vmm-glue/remap/guard.h"

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "support/cleanup.h"
#include "support/error.h"
#include "support/io.h"

static void detach_from(pid_t parent)
{
	CLEANUP(closep) int score = open("/proc/self/oom_score_adj", O_WRONLY | O_CLOEXEC);
	sigset_t others;

	setsid();
	prctl(PR_SET_NAME, "remap-guard");
	write_all(score, "-1000", 5);
	signal(SIGTERM, SIG_DFL);
	signal(SIGCHLD, SIG_DFL);
	sigfillset(&others);
	sigdelset(&others, SIGTERM);
	sigprocmask(SIG_SETMASK, &others, NULL);
	if (prctl(PR_SET_PDEATHSIG, SIGTERM) < 0 || getppid() != parent)
		_exit(1);
}

int guard_run(int (*work)(const void *context, struct layerfs_error *err), const void *context,
	      struct layerfs_error *err)
{
	struct layerfs_error *outcome = mmap(NULL, sizeof(*outcome), PROT_READ | PROT_WRITE,
					     MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	const pid_t parent = getpid();
	pid_t child;
	int ret;

	if (outcome == MAP_FAILED)
		return error_no_memory(err);
	error_set(outcome, -ECANCELED, "the process that changes the mappings was killed");
	child = fork();
	if (child == 0) {
		struct layerfs_error cause = { 0 };

		detach_from(parent);
		cause.code = work(context, &cause);
		*outcome = cause;
		_exit(0);
	}
	if (child < 0)
		error_errno(outcome, "cannot start a process");
	else
		TEMP_FAILURE_RETRY(waitpid(child, NULL, 0));
	ret = outcome->code;
	if (ret < 0 && err)
		*err = *outcome;
	munmap(outcome, sizeof(*outcome));
	return ret;
}

void guard_hurry(pid_t thread, bool hurries)
{
	sched_setscheduler(thread, hurries ? SCHED_FIFO : SCHED_OTHER,
			   &(struct sched_param){ hurries });
}
