/* How long to go on asking a remote, how long to pause in between, and who may say stop. */
#pragma once

#include <stdatomic.h>

#include "support/error.h"

#define NS_PER_MS ((uint64_t)1000000)

/* A failure that may pass: no connection, a stall, a busy server, an answer cut short. */
#define REMOTE_AWAY (-EHOSTUNREACH)

struct traffic {
	_Atomic uint64_t requests, retries, waiting, rejections, bytes_fetched, bytes_not_kept;
};

/* Who may cancel an operation. */
enum stop {
	STOP_COMMAND,
	STOP_OWNER,
	STOP_THREAD,
	STOP_COUNT,
};

/* For one operation on one thread. Another gets its own from backoff_start(). */
struct backoff {
	uint64_t timeout_ms; /* of getting nowhere; 0 for ever */
	bool is_hard;	     /* also wait for refused credentials or certificates to be mended */
	const atomic_bool *stops[STOP_COUNT]; /* each may be NULL */
	struct traffic *traffic;

	uint64_t since_ns;	/* the timeout counts from here */
	uint64_t not_before_ns; /* as a server asked with Retry-After */
	uint64_t extended_ns;	/* of waiting that the timeout has not counted */
	uint64_t tried_ns;	/* when this try began */
	uint64_t failed_ns;	/* when the last one failed. What is older is not used again. */
	unsigned failures, restarts;
};

/* The same policy, with the clock started anew. */
struct backoff backoff_start(const struct backoff *policy);

/* -ECANCELED once stopped, or -ETIMEDOUT once the timeout and @grace_ms are over. */
int backoff_check(const struct backoff *backoff, uint64_t grace_ms, struct layerfs_error *err);

/* How long a request may be silent before another is tried. */
uint64_t backoff_stall_ms(const struct backoff *backoff);
/* The same for one that must then start over. It grows with backoff->restarts. */
uint64_t backoff_restart_ms(const struct backoff *backoff);

/* The last @ns were spent on a slow answer. The timeout forgives twice its length in all. */
void backoff_extend(struct backoff *backoff, uint64_t ns);
/* Lengthens the next pause as a server asks, which is forgiven likewise. Guests wait less. */
void backoff_retry_after(struct backoff *backoff, uint64_t seconds);

/*
 * For `do ret = ...; while (backoff_retry(backoff, &ret, err));`. After REMOTE_AWAY it pauses,
 * longer each time, and returns true, or turns *@ret into -ETIMEDOUT or -ECANCELED.
 */
bool backoff_retry(struct backoff *backoff, int *ret, struct layerfs_error *err);

/* That loop around @call, in which @name points to a backoff started from @policy. */
#define RETRY(name, policy, err, call)                                                             \
	({                                                                                         \
		struct backoff state_ = backoff_start(policy), *(name) = &state_;                  \
		int ret_;                                                                          \
		do                                                                                 \
			ret_ = (call);                                                             \
		while (backoff_retry(name, &ret_, err));                                           \
		ret_;                                                                              \
	})

/* For a question whose other failures are answers. */
static inline bool backoff_gave_up(int code)
{
	return code == -ETIMEDOUT || code == -ECANCELED;
}

void pause_ns(uint64_t ns);
