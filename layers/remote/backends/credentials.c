#include "layers/remote/backends/credentials.h"

#include "support/io.h"
#include "support/thread.h"

#define POLL_NS (20 * NS_PER_MS)
#define RECENT_NS (4000 * NS_PER_MS)
#define RENEW_AGAIN_NS (10000 * NS_PER_MS)
#define REPEAT_WARNING_NS (60000 * NS_PER_MS)
#define MAX_LIFETIME_MS ((uint64_t)24 * 3600 * 1000)
/* Renewals in a row that lead to no accepted request: so many come at once, the next apart. */
#define PROMPT_RENEWALS 3
#define FIRST_GAP_NS (250 * NS_PER_MS)
#define MAX_GAP_DOUBLINGS 3

struct credential_cache {
	obtain_credentials *obtain;
	atomic_bool closing;
	atomic_uint fruitless;

	/* The thread's while it runs. */
	struct renewal renewal;
	struct digest last_warning;
	uint64_t warned_ns;

	pthread_mutex_t lock; /* for all below */
	pthread_cond_t ended;
	struct credentials *current;
	uint64_t due_ns, expires_ns; /* of those */
	pthread_t thread;
	bool has_thread, is_renewing;
	char awaited[256];
	uint64_t starts_ns, ended_ns; /* of the last renewal */
	int result;
	struct layerfs_error failure;
	uint64_t not_before_ns; /* as its server asked */
};

struct credentials *credentials_new(void)
{
	struct credentials *credentials = calloc(1, sizeof(*credentials));

	if (credentials)
		credentials->references = 1;
	return credentials;
}

void credentials_release(struct credentials *credentials)
{
	if (!credentials || --credentials->references > 0)
		return;
	free(credentials->header);
	free(credentials->access_key);
	free(credentials->secret_key);
	free(credentials->problem);
	free(credentials);
}

struct credential_cache *credential_cache_new(struct remote *remote, obtain_credentials *obtain)
{
	struct credential_cache *cache = malloc(sizeof(*cache));

	if (cache)
		*cache = (struct credential_cache){ obtain, .renewal = { .cache = cache, remote },
						    .lock = PTHREAD_MUTEX_INITIALIZER,
						    .ended = PTHREAD_COND_INITIALIZER };
	return cache;
}

void credential_cache_free(struct credential_cache *cache)
{
	if (!cache)
		return;
	cache->closing = true;
	if (cache->has_thread)
		pthread_join(cache->thread, NULL);
	credentials_release(cache->current);
	free(cache);
}

void renewal_awaits(struct renewal *renewal, const char *name)
{
	LOCK_SCOPE(&renewal->cache->lock);

	snprintf(renewal->cache->awaited, sizeof(renewal->cache->awaited), "%s", name);
}

void renewal_warn(struct renewal *renewal, const char *message)
{
	const struct digest digest = digest_of(message, strlen(message));
	struct credential_cache *cache = renewal->cache;
	const struct remote *remote = renewal->remote;

	if (!remote->warn || (strcmp(digest.text, cache->last_warning.text) == 0 &&
			      now_ns() - cache->warned_ns < REPEAT_WARNING_NS))
		return;
	cache->last_warning = digest;
	cache->warned_ns = now_ns();
	remote->warn(remote->listener, remote, message);
}

static void end_renewal(struct credential_cache *cache, struct credentials *fresh, int result,
			struct layerfs_error *err)
{
	LOCK_SCOPE(&cache->lock);
	uint64_t now = now_ns();

	/* What still works is not given up for a makeshift. */
	if (result == 0 && fresh->problem && !cache->renewal.was_refused && cache->current &&
	    !cache->current->problem)
		result = error_set(err, -EACCES, "%s", fresh->problem);
	if (result == 0) {
		uint64_t lifetime_ns = MIN(fresh->lifetime_ms, MAX_LIFETIME_MS) * NS_PER_MS;

		cache->due_ns = lifetime_ns ? now + lifetime_ns / 3 * 2 : UINT64_MAX;
		cache->expires_ns = lifetime_ns ? now + lifetime_ns / 6 * 5 : UINT64_MAX;
		credentials_release(TAKE_VALUE(cache->current, fresh));
	} else {
		cache->due_ns = MAX(cache->due_ns, now + RENEW_AGAIN_NS);
		cache->expires_ns = UINT64_MAX;
		credentials_release(fresh);
	}
	cache->result = result;
	cache->failure = *err;
	cache->not_before_ns = cache->renewal.backoff.not_before_ns;
	cache->ended_ns = now;
	cache->is_renewing = false;
	pthread_cond_broadcast(&cache->ended);
}

static void *renew(void *argument)
{
	struct credential_cache *cache = argument;
	struct credentials *fresh = credentials_new();
	struct layerfs_error err = { 0 };
	int ret = fresh ? 0 : error_no_memory(&err);

	while (ret == 0 && now_ns() < cache->starts_ns) {
		pause_ns(POLL_NS);
		ret = backoff_check(&cache->renewal.backoff, 0, &err);
	}
	if (ret == 0)
		ret = cache->obtain(&cache->renewal, fresh, &err);
	end_renewal(cache, fresh, ret, &err);
	/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
	return NULL;
}

/* Unless one is under way. This and the next two are called with the lock held. */
static int start_renewal(struct credential_cache *cache, const struct backoff *backoff,
			 bool was_refused, struct layerfs_error *err)
{
	const struct backoff policy = { .is_hard = backoff->is_hard,
					.stops[STOP_OWNER] = &cache->closing,
					.traffic = backoff->traffic,
					.failed_ns = backoff->failed_ns };
	uint64_t now = now_ns();
	unsigned fruitless;
	int ret;

	if (cache->is_renewing)
		return 0;
	if (cache->has_thread)
		pthread_join(cache->thread, NULL);
	fruitless = cache->fruitless++;
	if (fruitless >= PROMPT_RENEWALS)
		cache->starts_ns += FIRST_GAP_NS
				    << MIN(fruitless - PROMPT_RENEWALS, MAX_GAP_DOUBLINGS);
	cache->starts_ns = MAX(cache->starts_ns, now);
	cache->renewal.backoff = backoff_start(&policy);
	cache->renewal.was_refused = was_refused;
	strcpy(cache->awaited, "the source of the credentials");
	ret = thread_start(&cache->thread, renew, cache);
	cache->has_thread = cache->is_renewing = ret == 0;
	return ret < 0 ? error_set(err, REMOTE_AWAY, "cannot start a thread: %s", strerror(-ret))
		       : 0;
}

/* Until the renewal ends. REMOTE_AWAY once that has stalled, counted from @since_ns. */
static int await_renewal(struct credential_cache *cache, const struct backoff *backoff,
			 uint64_t since_ns, struct layerfs_error *err)
{
	uint64_t until = MAX(since_ns, cache->starts_ns) + backoff_stall_ms(backoff) * NS_PER_MS;

	for (uint64_t last_end = cache->ended_ns; cache->ended_ns == last_end;) {
		uint64_t now = now_ns(), next = now + POLL_NS;
		const struct timespec wake = { (time_t)(next / 1000000000),
					       (long)(next % 1000000000) };
		int ret = backoff_check(backoff, 0, err);

		if (ret < 0)
			return error_context(err, ret, "waiting for %s", cache->awaited);
		if (now >= until)
			return error_set(err, REMOTE_AWAY, "%s has not answered yet",
					 cache->awaited);
		pthread_cond_clockwait(&cache->ended, &cache->lock, CLOCK_MONOTONIC, &wake);
	}
	return 0;
}

static int renew_now(struct credential_cache *cache, struct backoff *backoff,
		     struct layerfs_error *err)
{
	int ret = start_renewal(cache, backoff, cache->current, err)
			  ?: await_renewal(cache, backoff, now_ns(), err);

	if (ret < 0)
		return ret;
	if (cache->result < 0) {
		backoff->not_before_ns = MAX(backoff->not_before_ns, cache->not_before_ns);
		return error_set(err, cache->result, "%s", cache->failure.message);
	}
	if (cache->ended_ns > cache->starts_ns + backoff_stall_ms(backoff) * NS_PER_MS)
		backoff_extend(backoff, cache->ended_ns - cache->starts_ns);
	return 0;
}

static struct credentials *hold(struct credentials *credentials)
{
	credentials->references++;
	return credentials;
}

int credentials_get(struct credential_cache *cache, struct backoff *backoff,
		    struct credentials **credentials, struct layerfs_error *err)
{
	LOCK_SCOPE(&cache->lock);
	uint64_t now = now_ns();
	/* Servers say many things of credentials that have expired, 404 and 500 among them. */
	bool suspect = backoff->failed_ns > cache->ended_ns && now - cache->ended_ns > RECENT_NS;
	int ret = 0;

	if (!cache->current)
		ret = renew_now(cache, backoff, err);
	else if ((suspect || now > cache->due_ns) &&
		 start_renewal(cache, backoff, false, NULL) == 0 &&
		 (suspect || now > cache->expires_ns))
		await_renewal(cache, backoff, 0, NULL);
	if (ret == 0)
		*credentials = hold(cache->current);
	return ret;
}

static bool are_equal(const struct credentials *a, const struct credentials *b)
{
	return strcmp(a->header ?: "", b->header ?: "") == 0 &&
	       strcmp(a->access_key ?: "", b->access_key ?: "") == 0 &&
	       strcmp(a->secret_key ?: "", b->secret_key ?: "") == 0;
}

int credentials_replace(struct credential_cache *cache, struct backoff *backoff,
			struct credentials **credentials, struct layerfs_error *err)
{
	LOCK_SCOPE(&cache->lock);
	int ret = 0;

	/* One that began for another reason knows nothing of the refusal, but may be enough. */
	if (cache->is_renewing && !cache->renewal.was_refused)
		ret = await_renewal(cache, backoff, now_ns(), err);
	if (ret == 0 && are_equal(cache->current, *credentials))
		ret = renew_now(cache, backoff, err);
	if (ret < 0)
		return ret;
	ret = are_equal(cache->current, *credentials) ? CREDENTIALS_UNCHANGED : 0;
	credentials_release(TAKE_VALUE(*credentials, hold(cache->current)));
	return ret;
}

void credentials_accepted(struct credential_cache *cache)
{
	cache->fruitless = 0;
}

bool credentials_are_recent(struct credential_cache *cache)
{
	LOCK_SCOPE(&cache->lock);

	return now_ns() - cache->ended_ns <= RECENT_NS;
}

int blame_problem(int code, const char *problem, struct layerfs_error *err)
{
	if (problem && err)
		error_format(err, code, 0, "%s; %s", err->message, problem);
	return code;
}
