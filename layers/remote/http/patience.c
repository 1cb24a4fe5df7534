#include "layers/remote/http/patience.h"

#include <sys/random.h>
#include <time.h>

#include "support/io.h"

#define FIRST_PAUSE_MS ((uint64_t)40)
#define LONGEST_PAUSE_MS ((uint64_t)4000)
#define STALL_MS ((uint64_t)3000)
#define FIRST_RESTART_MS ((uint64_t)5000)
#define MAX_RETRY_AFTER_SECONDS 60
#define EXCUSED_TIMEOUTS 2
#define STOP_POLL_NS (20 * NS_PER_MS)

struct patience patience_fresh(const struct patience *terms)
{
	struct patience fresh = *terms;

	fresh.since_ns = fresh.tried_ns = now_ns();
	fresh.not_before_ns = fresh.excused_ns = 0;
	fresh.failures = fresh.restarts = 0;
	return fresh;
}

static bool is_stopped(const struct patience *patience)
{
	for (size_t i = 0; i < ARRAY_SIZE(patience->stops); i++)
		if (patience->stops[i] && *patience->stops[i])
			return true;
	return false;
}

static bool is_over(const struct patience *patience, uint64_t grace_ms)
{
	return patience->timeout_ms &&
	       (now_ns() - patience->since_ns) / NS_PER_MS >= patience->timeout_ms + grace_ms;
}

int patience_check(const struct patience *patience, uint64_t grace_ms, struct layerfs_error *err)
{
	if (is_stopped(patience))
		return error_set(err, -ECANCELED, "interrupted");
	if (is_over(patience, grace_ms))
		return error_set(err, -ETIMEDOUT, "gave up after %g s: too slow, or no answer",
				 (double)patience->timeout_ms / 1000);
	return 0;
}

/* Leaves time to ask a mirror. */
static uint64_t within_timeout(const struct patience *patience, uint64_t ms)
{
	return patience->timeout_ms ? MIN(ms, patience->timeout_ms / 2) : ms;
}

uint64_t patience_stall_ms(const struct patience *patience)
{
	return within_timeout(patience, STALL_MS);
}

uint64_t patience_restart_ms(const struct patience *patience)
{
	return within_timeout(patience, FIRST_RESTART_MS) << 2 * MIN(patience->restarts, 3);
}

static uint64_t excusable_ns(const struct patience *patience, uint64_t ns)
{
	return MIN(ns, EXCUSED_TIMEOUTS * patience->timeout_ms * NS_PER_MS - patience->excused_ns);
}

void patience_excuse(struct patience *patience, uint64_t ns)
{
	uint64_t counted = now_ns() - patience->since_ns;
	uint64_t excused = excusable_ns(patience, MIN(ns, counted));

	patience->since_ns += excused;
	patience->excused_ns += excused;
}

void patience_defer(struct patience *patience, uint64_t seconds)
{
	uint64_t ms = MIN(seconds, MAX_RETRY_AFTER_SECONDS) * 1000;

	if (ms)
		patience->not_before_ns =
			now_ns() +
			(patience->stubborn ? MIN(ms, LONGEST_PAUSE_MS) : ms) * NS_PER_MS;
}

void pause_ns(uint64_t ns)
{
	struct timespec span = { (time_t)(ns / 1000000000), (long)(ns % 1000000000) };

	nanosleep(&span, NULL);
}

/* Half of it is random, so that the hosts of a fleet do not all come back at once. */
static uint64_t next_pause_ns(const struct patience *patience)
{
	uint64_t full = MIN(FIRST_PAUSE_MS << MIN(patience->failures, 16), LONGEST_PAUSE_MS);
	uint64_t half = full * NS_PER_MS / 2, random = 0;

	if (getrandom(&random, sizeof(random), GRND_NONBLOCK) < 0)
		random = now_ns();
	return half + random % half;
}

bool patience_retry(struct patience *patience, int *ret, struct layerfs_error *err)
{
	uint64_t until, asked_ns = 0;

	if (*ret != REMOTE_AWAY)
		return false;
	patience->failed_ns = now_ns();
	/* A try that was slow to fail has been a pause itself. */
	until = patience->tried_ns + next_pause_ns(patience);
	until = MAX(until, patience->not_before_ns);
	if (!patience->stubborn && patience->not_before_ns > patience->failed_ns)
		asked_ns = excusable_ns(patience, patience->not_before_ns - patience->failed_ns);
	patience->failures++;

	for (uint64_t now = now_ns();; now = now_ns()) {
		if (is_stopped(patience)) {
			*ret = error_set(err, -ECANCELED, "interrupted");
			return false;
		}
		if (is_over(patience, asked_ns / NS_PER_MS)) {
			*ret = error_context(err, -ETIMEDOUT, "gave up after %g s",
					     (double)patience->timeout_ms / 1000);
			return false;
		}
		if (now >= until)
			break;
		pause_ns(MIN(until - now, STOP_POLL_NS));
	}
	patience_excuse(patience, asked_ns);
	patience->tried_ns = now_ns();
	patience->traffic->retries++;
	return true;
}
