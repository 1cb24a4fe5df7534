#include "fs/serve.h"

#include <malloc.h>

#include "fs/cache/kept.h"
#include "fs/cache/restores.h"
#include "fs/control.h"
#include "fs/daemon/connection.h"
#include "fs/daemon/log.h"
#include "fs/daemon/service.h"
#include "fs/disk/disk.h"
#include "fs/disk/requests.h"
#include "fs/open.h"
#include "fs/operations.h"
#include "fs/read.h"
#include "fs/report.h"

static void recover(void *context, struct thread *thread)
{
	struct worker *worker = context;
	const struct fuse_in_header *request = &thread->slot->request.header;

	/* The kernel never heard of what the dead worker opened for it. */
	if (request->opcode == FUSE_OPEN || request->opcode == FUSE_OPENDIR)
		open_close(worker, handles_find_by_request(&worker->handles, request->unique));
}

static void answer(void *context, struct thread *thread)
{
	struct worker *worker = context;

	if (disk_request_answer(worker, thread))
		return;
	if (thread->slot->request.header.opcode == FUSE_READ)
		read_answer(worker, thread);
	else if (thread->slot->request.header.opcode == FUSE_IOCTL)
		control_answer(worker, thread);
	else
		operations_answer(worker, thread);
}

static int start(struct worker *worker, struct layerfs_error *err)
{
	const struct lazy_options remotes = {
		.timeout_ms = worker->state->options.fetch_timeout * 1000ULL,
		.fill = worker->state->options.fill,
	};
	struct tenant *tenant = access_tenant(worker->access);
	int ret = lazy_attach(worker->store, &remotes, &worker->lazy, err);

	if (ret == 0 && tenant)
		ret = tenant_start(tenant, worker->state, err);
	if (ret == 0)
		ret = contents_init(&worker->contents, worker->store, tenant, err);
	if (ret == 0)
		ret = nodes_init(&worker->nodes, worker->state, err);
	if (ret == 0)
		ret = handles_init(&worker->handles, worker->state, err);
	if (ret == 0)
		ret = operations_start(worker, err);
	if (ret == 0)
		ret = threads_start(worker->state, recover, answer, worker, err);
	return ret;
}

static bool is_supervised(struct mount_state *state)
{
	if (state->supervisor_pid && state->supervisor_pid != getppid()) {
		state->supervisor_pid = 0;
		log_line(LOG_ERR, "the supervisor is gone; SIGHUP to pid %d starts another",
			 getpid());
	}
	return state->supervisor_pid;
}

static void handle_signal(struct mount_state *state, int number)
{
	if (!is_supervised(state)) {
		if (number == SIGHUP)
			upgrade_program(state);
		else if (number == SIGTERM || number == SIGINT)
			service_stop(state);
	} else if (number == SIGHUP) {
		kill(state->supervisor_pid, SIGHUP);
	} else if (number == SIGTERM) {
		raise(SIGKILL); /* nothing to put in order: the next worker goes on from here */
	}
}

int serve_as_worker(const struct served_store *served)
{
	static const struct timespec tick = { .tv_sec = 1 };
	static struct worker worker; /* its threads outlive this call */
	struct layerfs_error err;
	sigset_t signals;

	worker.state = served->state;
	worker.store = served->store;
	worker.access = served->access;
	worker.store->drops_behind = true;
	worker.state->worker_pid = getpid();
	service_block_signals(&signals);
	/* A threshold that stays, so that the buffers of a passing burst go back to the kernel. */
	mallopt(M_MMAP_THRESHOLD, 128 * KIB);
	if (start(&worker, &err) < 0) {
		log_line(LOG_ERR, "the worker cannot start: %s", err.message);
		return EXIT_FAILURE;
	}
	worker.state->has_served = true;
	sha256_prepare();

	while (!connection_is_over(worker.state->device_fd)) {
		handle_signal(worker.state, sigtimedwait(&signals, NULL, &tick));
		threads_find_abandoned();
		disks_tick(&worker);
		kept_expire();
		contents_expire(&worker.contents);
		restores_tick(&worker);
		report_count_fetches(&worker);
		log_tick();
	}
	disks_close_all(&worker);
	restores_end_all(&worker);
	return EXIT_SUCCESS;
}
