/*
 * The threads that take requests from the kernel, each through its slot of the journal. One that
 * has to wait for long is replaced meanwhile, so that no number of them delays the rest.
 */
#pragma once

#include "fs/daemon/state.h"

struct reader;

struct thread {
	struct request_slot *slot;
	atomic_bool abandoned; /* its sender is being killed, or its time is up */

	/* For the answering function to set up on first use. They are freed with the thread. */
	struct reader *reader;
	uint8_t *buffer;

	/* Private. */
	bool exists, is_blocked;
	uint64_t blocked_request, blocked_at_ns;
	pid_t blocked_requester;
};

/* It must reply to the request in thread->slot, unless that kind has no reply. */
typedef void answer_function(void *context, struct thread *thread);

/*
 * Clears the journal of all that the kernel no longer waits for, calls @recover for each request
 * that is left, and then starts answering, those first. SIGUSR1 tells the process that a requester
 * was interrupted, or that the connection has ended.
 */
int threads_start(struct mount_state *state, answer_function *recover, answer_function *answer,
		  void *context, struct layerfs_error *err);

/* NULL on any other thread. */
struct thread *threads_current(void);
/* The current request may take long. Does nothing on other threads. */
void threads_will_block(void);
size_t threads_blocked(void);

/* Sets thread->abandoned where it applies. Call it now and then. */
void threads_find_abandoned(void);
