#include "fs/daemon/threads.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <time.h>

#include "fs/daemon/connection.h"
#include "fs/daemon/log.h"
#include "support/io.h"
#include "support/pipeline.h"
#include "support/proc.h"

/* A request gets EIO after so many crashes of its own thread, or so many deaths of any cause. */
#define MAX_CRASHES 3
#define MAX_REPLAYS 32
/*
 * Halfway there, a request gets one worker to itself for a while. If it is merely slow, and other
 * requests or kills in quick succession are to blame, that is its chance to finish.
 */
#define HEAD_START_AT (MAX_REPLAYS / 2)
#define HEAD_START_SECONDS 2
#define YOUNG_REQUEST_NS 1000000000ULL
#define STACK_BYTES MIB
/* Each new VM has a few requests that may block. Starting a thread for each takes longer. */
#define SPARE_THREADS 2

static const int crash_signals[] = { SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT };
static struct sigaction usual_crash_actions[NSIG];

static struct {
	struct mount_state *state;
	answer_function *answer;
	void *context;
	size_t wanted;
	uint64_t longest_wait_ns; /* or 0. One request past the kernel's timeout ends the mount. */

	pthread_mutex_t lock;
	size_t serving, blocked;
	size_t ahead; /* requests that have a head start */
	struct timespec head_start_end;
	pthread_cond_t head_start_over;
	struct thread threads[MAX_REQUEST_SLOTS]; /* in the order of the slots */
} pool = { .lock = PTHREAD_MUTEX_INITIALIZER, .head_start_over = PTHREAD_COND_INITIALIZER };

uint32_t thread_number(const struct thread *thread)
{
	return (uint32_t)(thread - pool.threads);
}

struct thread *thread_of_number(uint32_t number)
{
	return &pool.threads[number];
}

static void blame_request(int number)
{
	for (struct thread *thread = pool.threads; thread < pool.threads + MAX_REQUEST_SLOTS;
	     thread++)
		if (thread->exists && pthread_equal(thread->id, pthread_self()))
			thread->slot->crashes++;
	sigaction(number, &usual_crash_actions[number], NULL);
	raise(number);
}

/*
 * If the kernel has to fault a page in to deliver a request while the worker is being killed, it
 * fails the request instead.
 */
static void make_resident(void *memory, size_t len)
{
	volatile uint8_t *bytes = memory;

	for (size_t i = 0; i < len; i += PAGE_BYTES / 2)
		bytes[i] = bytes[i];
	bytes[len - 1] = bytes[len - 1];
	mlock(memory, len);
}

/* False once the connection has ended. */
static bool receive(struct thread *thread)
{
	struct request_slot *slot = thread->slot;
	struct iovec parts[2] = { { &slot->request, sizeof(slot->request) } };

	if (thread->tail)
		parts[1] = (struct iovec){ thread->tail + sizeof(slot->request), MAX_WRITE_BYTES };
	slot->request.header.len = 0;
	slot->replays = 0;
	slot->crashes = 0;
	while (readv(pool.state->device_fd, parts, ARRAY_SIZE(parts)) < 0)
		if (errno == ENODEV || errno == ECONNABORTED)
			return false;
	return true;
}

const uint8_t *thread_whole_request(struct thread *thread)
{
	const struct request_slot *slot = thread->slot;

	if (slot->request.header.len <= sizeof(slot->request))
		return slot->request.bytes;
	return memcpy(thread->tail, &slot->request, sizeof(slot->request));
}

bool threads_take_large_requests(void)
{
	return pool.threads[0].tail;
}

static void replay(struct thread *thread)
{
	struct request_slot *slot = thread->slot;
	const struct fuse_in_header *request = &slot->request.header;

	if (slot->crashes < MAX_CRASHES && slot->replays++ < MAX_REPLAYS) {
		state_count(pool.state, COUNT_REQUESTS_REPLAYED, 1);
		pool.answer(pool.context, thread);
		return;
	}
	log_line(LOG_ERR,
		 "failing a request (FUSE opcode %u, of pid %u) that keeps killing the worker",
		 request->opcode, request->pid);
	state_count(pool.state, COUNT_FAILURES, 1);
	connection_reply(pool.state->device_fd, request->unique, -EIO, NULL, 0);
}

/* After a request. False if the thread is one too many, and has left the pool. */
static bool carry_on(struct thread *thread)
{
	bool is_regular = thread_number(thread) < pool.wanted;

	thread->slot->request.header.len = 0;
	if (is_regular && !thread->is_blocked)
		return true;

	LOCK_SCOPE(&pool.lock);
	if (thread->is_blocked) {
		thread->is_blocked = false;
		thread->abandoned = false;
		pool.blocked--;
		pool.serving++;
	}
	if (is_regular || pool.serving <= pool.wanted + SPARE_THREADS)
		return true;
	pool.serving--;
	reader_free(thread->reader);
	free(thread->buffer);
	if (thread->tail) {
		munlock(thread->tail, REQUEST_TAIL_BYTES);
		madvise(thread->tail, REQUEST_TAIL_BYTES, MADV_REMOVE);
	}
	*thread = (struct thread){ 0 };
	return false;
}

static bool has_head_start(const struct request_slot *slot)
{
	return slot->request.header.len && slot->replays == HEAD_START_AT;
}

static void end_head_start(void)
{
	LOCK_SCOPE(&pool.lock);

	if (--pool.ahead == 0)
		pthread_cond_broadcast(&pool.head_start_over);
}

static void await_head_starts(void)
{
	LOCK_SCOPE(&pool.lock);

	while (pool.ahead &&
	       pthread_cond_timedwait(&pool.head_start_over, &pool.lock, &pool.head_start_end) == 0)
		continue;
}

static void *serve(void *argument)
{
	struct thread *thread = argument;
	struct request_slot *slot = thread->slot;

	thread->id = pthread_self();
	thread->mode.cancelled = &thread->abandoned;
	make_resident(slot, sizeof(*slot));
	if (thread->tail)
		make_resident(thread->tail, REQUEST_TAIL_BYTES);
	if (slot->request.header.len) {
		bool is_ahead = has_head_start(slot);

		replay(thread);
		if (is_ahead)
			end_head_start();
		if (!carry_on(thread))
			return NULL;
	}
	await_head_starts();
	while (receive(thread)) {
		if (slot->request.header.opcode == FUSE_INTERRUPT)
			kill(getpid(), SIGUSR1);
		else
			pool.answer(pool.context, thread);
		if (!carry_on(thread))
			return NULL;
	}
	kill(getpid(), SIGUSR1);
	return NULL;
}

/* Hold the lock. */
static int spawn(uint32_t position)
{
	struct thread *thread = &pool.threads[position];
	pthread_attr_t attributes;
	pthread_t id;
	int ret;

	if (pool.state->slot_count <= position)
		pool.state->slot_count = position + 1;
	*thread = (struct thread){ .slot = &pool.state->slots[position],
				   .tail = state_request_tail(pool.state, position),
				   .exists = true };
	pthread_attr_init(&attributes);
	pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
	pthread_attr_setstacksize(&attributes, STACK_BYTES);
	ret = -pthread_create(&id, &attributes, serve, thread);
	pthread_attr_destroy(&attributes);
	if (ret == 0)
		pool.serving++;
	else
		thread->exists = false;
	return ret;
}

void thread_will_block(struct thread *thread)
{
	uint32_t position = 0;

	if (thread->is_blocked)
		return;

	LOCK_SCOPE(&pool.lock);
	thread->is_blocked = true;
	thread->blocked_request = thread->slot->request.header.unique;
	thread->blocked_requester = (pid_t)thread->slot->request.header.pid;
	thread->blocked_at_ns = now_ns();
	pool.blocked++;
	/* Most waits are short, so the first few start no thread. */
	if (--pool.serving > pool.wanted / 2)
		return;
	while (position < MAX_REQUEST_SLOTS && pool.threads[position].exists)
		position++;
	if (position == MAX_REQUEST_SLOTS || spawn(position) < 0)
		log_line(LOG_WARNING, "%zu requests are waiting, and no more threads can start",
			 pool.blocked);
}

/* /proc names a kernel worker after its queue. KVM has long used the common one. */
static bool faults_for_kvm(pid_t thread)
{
	CLEANUP(freep) char *name = NULL;

	return thread > 0 && proc_read(thread, "comm", &name, NULL) == 0 &&
	       string_starts(name, "kworker/") &&
	       (strstr(name, "+kvm-async-pf") || strstr(name, "+events\n"));
}

void thread_will_block_for(struct thread *thread, _Atomic pid_t *last_reader)
{
	pid_t requester = (pid_t)thread->slot->request.header.pid;

	thread_will_block(thread);
	if (faults_for_kvm(requester)) {
		LOCK_SCOPE(&pool.lock);

		thread->blocked_requester = *last_reader;
	} else {
		*last_reader = requester;
	}
}

size_t threads_blocked(void)
{
	LOCK_SCOPE(&pool.lock);

	return pool.blocked;
}

/*
 * The kernel sends an interrupt for any signal, and none for readahead. But to fail the page fault
 * of a process that lives on is to kill it, so only this counts. Readahead may outlive its sender,
 * and a young one is left to finish: else its bytes would be fetched twice.
 */
static bool is_being_killed(pid_t requester, bool is_young)
{
	static const char key[] = "\nSigPnd:";
	CLEANUP(freep) char *status = NULL;
	const char *pending;

	if (requester <= 0) /* of another PID namespace */
		return false;
	if (kill(requester, 0) < 0 && errno == ESRCH)
		return !is_young;
	if (proc_read(requester, "status", &status, NULL) < 0)
		return false;
	pending = strstr(status, key);
	return (!is_young && strstr(status, "\nState:\tZ")) ||
	       (pending && strtoull(pending + strlen(key), NULL, 16) & 1U << (SIGKILL - 1));
}

void threads_find_abandoned(void)
{
	LOCK_SCOPE(&pool.lock);

	for (size_t i = 0; pool.blocked && i < pool.state->slot_count; i++) {
		struct thread *thread = &pool.threads[i];
		uint64_t request = thread->blocked_request;
		pid_t requester = thread->blocked_requester;
		bool is_young = now_ns() - thread->blocked_at_ns < YOUNG_REQUEST_NS, is_killed;

		if (!thread->is_blocked)
			continue;
		/* fetch_timeout does not count the time of answers that are merely slow. */
		if (pool.longest_wait_ns && !thread->abandoned &&
		    now_ns() - thread->blocked_at_ns > pool.longest_wait_ns) {
			thread->abandoned = true;
			state_count(pool.state, COUNT_FAILURES, 1);
			log_line(LOG_ERR,
				 "failing a request of pid %d before the host's FUSE timeout",
				 requester);
		}
		pthread_mutex_unlock(&pool.lock);
		is_killed = is_being_killed(requester, is_young);
		pthread_mutex_lock(&pool.lock);
		if (is_killed && thread->is_blocked && thread->blocked_request == request)
			thread->abandoned = true;
	}
}

static void sift_journal(answer_function *recover)
{
	for (uint32_t i = 0; i < pool.state->slot_count; i++) {
		struct thread left = { .slot = &pool.state->slots[i] };
		struct fuse_in_header *request = &left.slot->request.header;

		/* That has no reply, and the ID of another request. */
		if (request->opcode == FUSE_INTERRUPT ||
		    (request->len && !connection_awaits(pool.state->device_fd, request->unique)))
			request->len = 0;
		if (request->len)
			recover(pool.context, &left);
		pool.ahead += has_head_start(left.slot);
	}
	clock_gettime(CLOCK_REALTIME, &pool.head_start_end);
	pool.head_start_end.tv_sec += HEAD_START_SECONDS;
}

int threads_start(struct mount_state *state, answer_function *recover, answer_function *answer,
		  void *context, struct layerfs_error *err)
{
	const struct sigaction blame = { .sa_handler = blame_request };

	pool.state = state;
	pool.answer = answer;
	pool.context = context;
	pool.longest_wait_ns = connection_timeout() * UINT64_C(750000000);
	/* More than cores, since some wait for the disk. */
	pool.wanted = state->options.threads ? state->options.threads : pipeline_threads() + 2;
	for (size_t i = 0; i < ARRAY_SIZE(crash_signals); i++)
		sigaction(crash_signals[i], &blame, &usual_crash_actions[crash_signals[i]]);

	sift_journal(recover);

	LOCK_SCOPE(&pool.lock);
	for (uint32_t i = 0; i < MAX(pool.wanted, state->slot_count); i++) {
		int ret = i < pool.wanted || state->slots[i].request.header.len ? spawn(i) : 0;

		if (ret < 0)
			return error_cause(err, ret, "cannot start a thread");
	}
	return 0;
}
