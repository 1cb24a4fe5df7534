/*
 * The threads that take requests from the kernel, each through its slot of the journal. One that
 * has to wait for long is replaced meanwhile, so that no number of them delays the rest.
 */
#pragma once

#include "fs/daemon/state.h"
#include "layers/read/reader.h"

struct thread {
	struct request_slot *slot;
	atomic_bool abandoned; /* its sender is being killed, or its time is up */
	struct read_mode mode; /* waits until then */

	/* For the answering function to set up on first use. They are freed with the thread. */
	struct reader *reader;
	uint8_t *buffer;

	/* Private. */
	uint8_t *tail; /* of its slot, or NULL */
	pthread_t id;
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

/* A thread's number, and back. */
uint32_t thread_number(const struct thread *thread);
struct thread *thread_of_number(uint32_t number);

/* Its request in one piece, also if that is longer than a slot. */
const uint8_t *thread_whole_request(struct thread *thread);
bool threads_take_large_requests(void);

/* Its request may take long. */
void thread_will_block(struct thread *thread);
/*
 * The same for a read of an open file, whose last reader this keeps in *@last_reader. KVM hands a
 * vCPU's fault to a kernel thread, which nobody kills, so such a read is abandoned with that
 * reader.
 */
void thread_will_block_for(struct thread *thread, _Atomic pid_t *last_reader);
size_t threads_blocked(void);

/* Sets thread->abandoned where it applies. Call it now and then. */
void threads_find_abandoned(void);
