#include "fs/supervisor.h"

#include <signal.h>
#include <sys/wait.h>

#include <layerfs/mount.h>

#include "fs/daemon/connection.h"
#include "fs/daemon/log.h"
#include "fs/daemon/mountpoint.h"
#include "fs/daemon/service.h"
#include "fs/tree/access.h"
#include "layers/lazy/lazy.h"
#include "layers/store/lease.h"
#include "support/io.h"

/* So many workers in a row may fail at once before the next has to wait. */
#define FREE_FAILURES 8
#define SHORT_LIFE_NS 1000000000ULL
#define RETRY_DELAY_NS 200000000L

struct supervisor {
	const struct served_store *served;
	pid_t worker; /* 0 while there is none */
	uint64_t started_at;
	unsigned quick_failures;
};

static void start_worker(struct supervisor *supervisor)
{
	pid_t child = fork();

	if (child == 0)
		_exit(serve_as_worker(supervisor->served));
	if (child < 0) {
		log_line(LOG_ERR, "cannot start a worker: %s", strerror(errno));
		supervisor->quick_failures = FREE_FAILURES;
		return;
	}
	supervisor->served->state->worker_pid = supervisor->worker = child;
	supervisor->started_at = now_ns();
}

static void note_end_of_worker(struct supervisor *supervisor, int status)
{
	struct mount_state *state = supervisor->served->state;
	pid_t worker = supervisor->worker;
	bool was_killed;

	state->worker_pid = supervisor->worker = 0;
	if (status == 0)
		return;

	was_killed = WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
	if (!was_killed && now_ns() - supervisor->started_at < SHORT_LIFE_NS)
		supervisor->quick_failures++;
	else
		supervisor->quick_failures = 0;
	state_count(state, COUNT_RESTARTS, 1);
	if (WIFSIGNALED(status))
		log_line(LOG_ERR, "worker %d died (%s); starting another", worker,
			 strsignal(WTERMSIG(status)));
	else
		log_line(LOG_ERR, "worker %d exited with status %d; starting another", worker,
			 WEXITSTATUS(status));
}

/* The first process of a container also inherits the children of dead workers. */
static void reap_children(struct supervisor *supervisor)
{
	pid_t child;
	int status;

	while ((child = waitpid(-1, &status, WNOHANG)) > 0)
		if (child == supervisor->worker)
			note_end_of_worker(supervisor, status);
}

static void handle_signal(struct supervisor *supervisor, int number)
{
	struct mount_state *state = supervisor->served->state;

	if (number == SIGCHLD) {
		reap_children(supervisor);
	} else if (number == SIGHUP) {
		service_notify_reloading();
		upgrade_program(state);
		service_notify("READY=1");
	} else if (number == SIGTERM || number == SIGINT) {
		service_notify("STOPPING=1");
		service_stop(state);
	}
}

/* After an upgrade, the worker of the old program has served until now. */
static void end_old_worker(struct mount_state *state)
{
	pid_t old = state->worker_pid;

	if (old > 0 && old != getpid() && kill(old, SIGKILL) == 0)
		waitpid(old, NULL, 0);
}

static void log_store_warning(void *unused, const char *message)
{
	(void)unused;
	log_warning(message);
}

int supervisor_run(const struct served_store *served, struct layerfs_error *err)
{
	static const struct timespec retry_delay = { .tv_nsec = RETRY_DELAY_NS };
	struct supervisor supervisor = { .served = served };
	struct mount_state *state = served->state;
	sigset_t signals;

	service_block_signals(&signals);
	if (lazy_anchor_environment(err) < 0)
		return -ENOMEM;
	if (chdir("/") < 0)
		return error_errno(err, "cannot change to the root directory");
	served->store->warn = log_store_warning;
	if (lease_announce_mount(state->lease_fd, state->device, err) < 0)
		return -ENOLCK;
	state->supervisor_pid = getpid();
	end_old_worker(state);

	start_worker(&supervisor);
	service_notify("READY=1");
	while (supervisor.worker || !connection_is_over(state->device_fd)) {
		if (supervisor.quick_failures >= FREE_FAILURES && !state->has_served) {
			mountpoint_detach(state->mountpoint, true, NULL);
			return error_set(err, -EIO, "no worker can start");
		}
		if (supervisor.worker)
			handle_signal(&supervisor, sigwaitinfo(&signals, NULL));
		else if (supervisor.quick_failures >= FREE_FAILURES)
			handle_signal(&supervisor, sigtimedwait(&signals, NULL, &retry_delay));
		if (!supervisor.worker && !connection_is_over(state->device_fd))
			start_worker(&supervisor);
	}
	return 0;
}

/* Open files hold leases in the store that was mounted, so no other will do. */
static int reopen_store(const struct mount_state *state, struct layerfs_store **store,
			struct layerfs_error *err)
{
	CLEANUP(freep) char *path = string_format("%s/" FORMAT_FILE, state->store);
	struct stat leased, found;

	if (!path)
		return error_no_memory(err);
	if (fstat(state->lease_fd, &leased) < 0 || stat(path, &found) < 0 ||
	    leased.st_dev != found.st_dev || leased.st_ino != found.st_ino)
		return error_set(err, -ESTALE,
				 "the mounted store is no longer at %s; move it back to reload",
				 state->store);
	return layerfs_store_open(state->store, store, err);
}

/* The second half of upgrade_program(), in the new program. */
int layerfs_mount_resume(int state_fd, bool check_only, struct layerfs_error *err)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = NULL;
	CLEANUP(access_freep) struct access *access = NULL;
	struct mount_state *state;
	int ret = state_attach(state_fd, &state, err);

	if (ret < 0)
		return ret;
	log_start(state);
	service_pass_descriptors(state, false);
	ret = reopen_store(state, &store, err);
	if (ret == 0)
		ret = access_new(store, &state->options, true, &access, err);
	if (ret < 0) {
		log_line(LOG_ERR, "%s", err ? err->message : strerror(-ret));
		return ret;
	}
	if (check_only) {
		state->checked_by = getpid();
		return 0;
	}

	state_count(state, COUNT_UPGRADES, 1);
	log_line(LOG_NOTICE, "now running %s", state->program);
	return supervisor_run(&(struct served_store){ state, store, access }, err);
}
