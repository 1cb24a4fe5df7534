#include "layers/remote/gc_lock.h"

#include <sys/random.h>

#include "support/io.h"
#include "support/thread.h"

/* Each side measures on its own clock. The gap between the last two is for a DELETE under way. */
#define RENEW_NS (3000 * NS_PER_MS)
#define VALID_NS (15000 * NS_PER_MS)
#define DEAD_NS (30000 * NS_PER_MS)
#define POLL_NS (100 * NS_PER_MS)
#define TICK_NS (10 * NS_PER_MS)
#define RELEASE_TIMEOUT_MS 5000

/* "deleting RUN COUNT" or "finished RUN COUNT" */
#define RUNNING "deleting "
#define FINISHED "finished "
#define RUN_BYTES 8
#define RUN_END (sizeof(RUNNING) - 1 + 2 * (size_t)RUN_BYTES)
#define MAX_STATE_BYTES (64 * KIB)

struct gc_lock {
	struct remote *remote;
	const struct backoff *policy;
	char run[2 * RUN_BYTES + 1];
	unsigned writes;
	_Atomic uint64_t renewed_ns; /* when the last write began; 0 once another has the file */
	atomic_bool is_over;
	atomic_bool is_unsure; /* a DELETE has had no answer, and may still take effect */
};

static struct remote_object state_file(void)
{
	return remote_object(AREA_TMP, "gc");
}

int gc_state_read(struct remote *remote, struct gc_state *state, const struct backoff *policy,
		  struct layerfs_error *err)
{
	const struct remote_object file = state_file();
	CLEANUP(array_freep) byte_list text = { 0 };
	int ret = RETRY(try, policy, err,
			remote_get_optional(remote, &file, MAX_STATE_BYTES, &text, try, err));

	*state = (struct gc_state){ 0 };
	memcpy(state->text, text.items ?: "", MIN(text.count, sizeof(state->text) - 1));
	return ret < 0 && ret != -EBADMSG ? error_context(err, ret, "%s", file.path) : 0;
}

static struct gc_state state_of(const struct gc_lock *lock, const char *word)
{
	struct gc_state state = { 0 };

	snprintf(state.text, sizeof(state.text), "%s%s %u\n", word, lock->run, lock->writes);
	return state;
}

static int write_state(struct remote *remote, const struct gc_state *state,
		       const struct backoff *policy, struct layerfs_error *err)
{
	struct remote_object file = state_file();
	const struct upload upload = { &file,
				       .body = { state->text, .size = strlen(state->text) } };
	int ret = remote->ops->put(remote, &upload, policy, err);

	return ret < 0 ? error_context(err, ret, "%s", file.path) : 0;
}

static bool is_running(const struct gc_state *state)
{
	return string_starts(state->text, RUNNING);
}

static bool is_same_run(const struct gc_state *a, const struct gc_state *b)
{
	return is_running(a) && memcmp(a->text, b->text, RUN_END) == 0;
}

/* Updates @state until its run is over. One that has died is declared so, to spare others the wait.
 */
static int await_end(struct remote *remote, struct gc_state *state, const struct backoff *policy,
		     struct layerfs_error *err)
{
	const struct gc_state first = *state;
	uint64_t changed_ns = now_ns();

	if (is_running(state) && remote->warn)
		remote->warn(remote->listener, remote, "waiting for a gc of the bucket to end");
	for (unsigned polls = 1; is_same_run(state, &first); polls++) {
		const struct gc_state last = *state;
		const uint64_t asked_ns = now_ns();
		int ret = gc_state_read(remote, state, policy, err);

		if (ret < 0)
			return ret;
		if (strcmp(state->text, last.text) != 0) {
			changed_ns = now_ns();
		} else if (asked_ns > changed_ns + DEAD_NS) {
			memcpy(state->text, FINISHED, strlen(FINISHED));
			return write_state(remote, state, policy, err);
		} else {
			pause_ns(MIN(polls, 10) * POLL_NS);
		}
	}
	return 0;
}

int gc_outwait(struct remote *remote, struct gc_state *seen, const struct backoff *policy,
	       struct layerfs_error *err)
{
	const struct gc_state before = *seen;
	int ret = gc_state_read(remote, seen, policy, err);

	if (ret < 0 || (!is_running(seen) && strcmp(seen->text, before.text) == 0))
		return ret;
	return await_end(remote, seen, policy, err) ?: 1;
}

static bool is_valid(const struct gc_lock *lock)
{
	const uint64_t renewed_ns = lock->renewed_ns;

	return renewed_ns && now_ns() - renewed_ns < VALID_NS;
}

/* Writes @word if the file is still this run's. */
static void renew(struct gc_lock *lock, const char *word, const struct backoff *policy)
{
	const uint64_t began_ns = now_ns();
	struct gc_state found, own = state_of(lock, RUNNING);

	if (gc_state_read(lock->remote, &found, policy, NULL) < 0)
		return;
	if (!is_same_run(&found, &own) || !is_valid(lock)) {
		lock->renewed_ns = 0;
		return;
	}
	lock->writes++;
	own = state_of(lock, word);
	if (write_state(lock->remote, &own, policy, NULL) == 0 && is_valid(lock))
		lock->renewed_ns = began_ns;
}

static void *keep_fresh(void *argument)
{
	struct gc_lock *lock = argument;

	for (; !lock->is_over && is_valid(lock); pause_ns(TICK_NS))
		if (now_ns() - lock->renewed_ns > RENEW_NS)
			renew(lock, RUNNING, lock->policy);
	return NULL;
}

/* Of two that write at once, the one that reads the other's run back waits for it. */
static int take(struct gc_lock *lock, struct layerfs_error *err)
{
	const struct gc_state own = state_of(lock, RUNNING);
	struct gc_state state;
	int ret = gc_state_read(lock->remote, &state, lock->policy, err);

	while (ret == 0 && !is_same_run(&state, &own)) {
		if (is_running(&state)) {
			ret = await_end(lock->remote, &state, lock->policy, err);
			continue;
		}
		if (lock->writes++ == 3)
			return error_set(err, -ENOLCK, "the bucket does not keep what is written");
		lock->renewed_ns = now_ns();
		ret = write_state(lock->remote, &own, lock->policy, err)
			      ?: gc_state_read(lock->remote, &state, lock->policy, err);
	}
	return ret;
}

int gc_lock_run(struct remote *remote, const struct backoff *policy,
		int (*work)(void *context, struct gc_lock *lock, struct layerfs_error *err),
		void *context, struct layerfs_error *err)
{
	const struct backoff unstoppable = { RELEASE_TIMEOUT_MS, .traffic = policy->traffic };
	struct gc_lock lock = { remote, .policy = policy };
	uint8_t run[RUN_BYTES];
	pthread_t thread;
	int ret;

	if (getrandom(run, sizeof(run), 0) != sizeof(run))
		return error_errno(err, "cannot get random bytes");
	hex_encode(lock.run, run, sizeof(run));
	ret = take(&lock, err);
	if (ret == 0 && (ret = thread_start(&thread, keep_fresh, &lock)) < 0)
		error_cause(err, ret, "cannot start a thread");
	if (ret == 0) {
		ret = work(context, &lock, err);
		lock.is_over = true;
		pthread_join(thread, NULL);
	}
	if (!lock.is_unsure && is_valid(&lock))
		renew(&lock, FINISHED, &unstoppable);
	return ret;
}

static int remove_once(struct gc_lock *lock, const struct remote_object *object,
		       struct backoff *backoff, struct layerfs_error *err)
{
	int ret;

	if (!is_valid(lock))
		return error_set(
			err, -ENOLCK,
			"gc was held up or overtaken, and pushes no longer wait for it; run "
			"it again");
	ret = lock->remote->ops->remove(lock->remote, object, backoff, err);
	if (ret == REMOTE_AWAY || backoff_gave_up(ret))
		lock->is_unsure = true;
	return ret;
}

int gc_lock_remove(struct gc_lock *lock, const struct remote_object *object,
		   struct layerfs_error *err)
{
	int ret = RETRY(try, lock->policy, err, remove_once(lock, object, try, err));

	return ret < 0 ? error_context(err, ret, "cannot delete %s", object->path) : 0;
}
