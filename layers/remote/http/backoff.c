#include "layers/remote/http/backoff.h"

#include <sys/random.h>
#include <time.h>

#include "support/io.h"

#define FIRST_PAUSE_MS ((uint64_t)40)
#define LONGEST_PAUSE_MS ((uint64_t)4000)
#define STALL_MS ((uint64_t)3000)
#define FIRST_RESTART_MS ((uint64_t)5000)
#define MAX_RETRY_AFTER_SECONDS 60
#define MAX_EXTRA_TIMEOUTS 2
#define STOP_POLL_NS (20 * NS_PER_MS)

struct backoff backoff_start(const struct backoff *policy)
{
	struct backoff fresh = *policy;

	fresh.since_ns = fresh.tried_ns = now_ns();
	fresh.not_before_ns = fresh.extended_ns = 0;
	fresh.failures = fresh.restarts = 0;
	return fresh;
}

static bool is_stopped(const struct backoff *backoff)
{
	for (size_t i = 0; i < ARRAY_SIZE(backoff->stops); i++)
		if (backoff->stops[i] && *backoff->stops[i])
			return true;
	return false;
}

static bool is_over(const struct backoff *backoff, uint64_t grace_ms)
{
	return backoff->timeout_ms &&
	       (now_ns() - backoff->since_ns) / NS_PER_MS >= backoff->timeout_ms + grace_ms;
}

int backoff_check(const struct backoff *backoff, uint64_t grace_ms, struct layerfs_error *err)
{
	if (is_stopped(backoff))
		return error_set(err, -ECANCELED, "interrupted");
	if (is_over(backoff, grace_ms))
		return error_set(err, -ETIMEDOUT, "gave up after %g s: too slow, or no answer",
				 (double)backoff->timeout_ms / 1000);
	return 0;
}

/* Leaves time to ask a mirror. */
static uint64_t within_timeout(const struct backoff *backoff, uint64_t ms)
{
	return backoff->timeout_ms ? MIN(ms, backoff->timeout_ms / 2) : ms;
}

uint64_t backoff_stall_ms(const struct backoff *backoff)
{
	return within_timeout(backoff, STALL_MS);
}

uint64_t backoff_restart_ms(const struct backoff *backoff)
{
	return within_timeout(backoff, FIRST_RESTART_MS) << 2 * MIN(backoff->restarts, 3);
}

static uint64_t extension_ns(const struct backoff *backoff, uint64_t ns)
{
	return MIN(ns, MAX_EXTRA_TIMEOUTS * backoff->timeout_ms * NS_PER_MS - backoff->extended_ns);
}

void backoff_extend(struct backoff *backoff, uint64_t ns)
{
	uint64_t counted = now_ns() - backoff->since_ns;
	uint64_t extension = extension_ns(backoff, MIN(ns, counted));

	backoff->since_ns += extension;
	backoff->extended_ns += extension;
}

void backoff_retry_after(struct backoff *backoff, uint64_t seconds)
{
	uint64_t ms = MIN(seconds, MAX_RETRY_AFTER_SECONDS) * 1000;

	if (ms)
		backoff->not_before_ns =
			now_ns() + (backoff->is_hard ? MIN(ms, LONGEST_PAUSE_MS) : ms) * NS_PER_MS;
}

void pause_ns(uint64_t ns)
{
	struct timespec span = { (time_t)(ns / 1000000000), (long)(ns % 1000000000) };

	nanosleep(&span, NULL);
}

/* Half of it is random, so that the hosts of a fleet do not all come back at once. */
static uint64_t next_pause_ns(const struct backoff *backoff)
{
	uint64_t full = MIN(FIRST_PAUSE_MS << MIN(backoff->failures, 16), LONGEST_PAUSE_MS);
	uint64_t half = full * NS_PER_MS / 2, random = 0;

	if (getrandom(&random, sizeof(random), GRND_NONBLOCK) < 0)
		random = now_ns();
	return half + random % half;
}

bool backoff_retry(struct backoff *backoff, int *ret, struct layerfs_error *err)
{
	uint64_t until, asked_ns = 0;

	if (*ret != REMOTE_AWAY)
		return false;
	backoff->failed_ns = now_ns();
	/* A try that was slow to fail has been a pause itself. */
	until = backoff->tried_ns + next_pause_ns(backoff);
	until = MAX(until, backoff->not_before_ns);
	if (!backoff->is_hard && backoff->not_before_ns > backoff->failed_ns)
		asked_ns = extension_ns(backoff, backoff->not_before_ns - backoff->failed_ns);
	backoff->failures++;

	for (uint64_t now = now_ns();; now = now_ns()) {
		if (is_stopped(backoff)) {
			*ret = error_set(err, -ECANCELED, "interrupted");
			return false;
		}
		if (is_over(backoff, asked_ns / NS_PER_MS)) {
			*ret = error_context(err, -ETIMEDOUT, "gave up after %g s",
					     (double)backoff->timeout_ms / 1000);
			return false;
		}
		if (now >= until)
			break;
		pause_ns(MIN(until - now, STOP_POLL_NS));
	}
	backoff_extend(backoff, asked_ns);
	backoff->tried_ns = now_ns();
	backoff->traffic->retries++;
	return true;
}
