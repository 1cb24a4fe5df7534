#include "vmm-glue/capture/pause.h"

#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>

#include "support/io.h"
#include "support/proc.h"
#include "vmm-glue/remap/guard.h"

#define TURN_POLL_US 2000

/* A VMM drops the commands of a client that has gone, so this stays for the reply. */
static void rescue(const struct layerfs_vmm *vmm)
{
	const char *mark = vmm->driver->rescue_reply;
	struct pollfd input = { .fd = vmm->monitor.fd, .events = POLLIN };
	char reply[4 * KIB];
	ssize_t got;

	if (monitor_send(&vmm->monitor, vmm->driver->rescue_request, -1) < 0)
		return;
	do
		got = poll(&input, 1, MONITOR_REPLY_SECONDS * 1000) > 0
			      ? read(input.fd, reply, sizeof(reply))
			      : 0;
	while (got > 0 && !memmem(reply, (size_t)got, mark, strlen(mark)));
}

/*
 * No signal handler runs on SIGKILL, and copying a guest's RAM invites the OOM killer. So a guard
 * resumes the guest if this process ends without dismissing it.
 */
static void stand_by(const void *vmm, int lifeline)
{
	if (read(lifeline, &(char){ 0 }, 1) != 1)
		rescue(vmm);
}

struct pause {
	struct layerfs_vmm *vmm;
	enum after_pause after;
	int (*work)(void *context, struct layerfs_error *err);
	void *context;
};

static unsigned count_resumes(const struct layerfs_vmm *vmm)
{
	return vmm->driver->resumes ? vmm->driver->resumes(vmm) : 0;
}

static int work_undisturbed(const struct pause *pause, struct layerfs_error *err)
{
	struct layerfs_vmm *vmm = pause->vmm;
	const unsigned resumes = count_resumes(vmm);
	bool running = false;
	int ret;

	vmm->is_held = true;
	ret = pause->work(pause->context, err) ?: vmm->driver->is_running(vmm, &running, err);
	vmm->is_held = false;
	if (ret == 0 && (running || count_resumes(vmm) != resumes))
		return error_set(
			err, -EBUSY,
			"%s: another client resumed the guest during the capture; try again",
			vmm->monitor.path);
	return ret;
}

static int pause_work_resume(const struct pause *pause, struct layerfs_error *err)
{
	struct layerfs_vmm *vmm = pause->vmm;
	int resumed, ret = vmm->driver->pause(vmm, err) ?: work_undisturbed(pause, err);

	if (ret == 0 && pause->after == RESUME_ON_FAILURE)
		return 0;
	/* Also if the pause went unanswered: it may yet take effect. */
	resumed = vmm->driver->resume(vmm, ret < 0 ? NULL : err);
	return ret < 0 ? ret : resumed;
}

static int pause_guarded(const struct pause *pause, struct layerfs_error *err)
{
	struct guard guard;
	int ret = guard_post(&guard, pause->vmm->pid, "pause-guard", stand_by, pause->vmm, err);
	const uint64_t start = now_ns();
	sigset_t all, before;

	if (ret < 0)
		return ret;
	sigfillset(&all);
	pthread_sigmask(SIG_BLOCK, &all, &before);
	ret = pause_work_resume(pause, err);
	pause->vmm->paused_ns = now_ns() - start;
	send(guard.lifeline, "", 1, MSG_NOSIGNAL);
	guard_await(&guard);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return ret;
}

/*
 * Of two captures at once, the second would take the first one's pause for the user's. The lock is
 * on a folder that only those can open who may trace the VMM. Returns its descriptor.
 */
static int await_turn(const struct layerfs_vmm *vmm, struct layerfs_error *err)
{
	const uint64_t deadline = monitor_deadline(MONITOR_REPLY_SECONDS);
	CLEANUP(closep) int lock = proc_open(vmm->pid, "fd", err);

	while (lock >= 0 && flock(lock, LOCK_EX | LOCK_NB) < 0) {
		if (errno != EWOULDBLOCK || now_ns() > deadline)
			return error_errno(err, "%s: another layerfs keeps the guest paused",
					   vmm->monitor.path);
		usleep(TURN_POLL_US);
	}
	return TAKE_FD(lock);
}

int vmm_while_paused(struct layerfs_vmm *vmm, enum after_pause after,
		     int (*work)(void *context, struct layerfs_error *err), void *context,
		     struct layerfs_error *err)
{
	const struct pause pause = { vmm, after, work, context };
	CLEANUP(closep) int turn = -1;
	bool running;
	int ret;

	if (vmm->is_held)
		return work(context, err);
	vmm->paused_ns = 0;
	turn = await_turn(vmm, err);
	ret = turn < 0 ? turn : vmm->driver->is_running(vmm, &running, err);
	if (ret < 0)
		return ret;
	return running ? pause_guarded(&pause, err) : work_undisturbed(&pause, err);
}
