#include "layers/lazy/retry.h"

#include "layers/lazy/origin.h"
#include "layers/lazy/relocate.h"
#include "support/io.h"

/* A server that is busy or down is more often just that than it has moved a layer. */
#define FAILURES_BEFORE_A_FRESH_LOOK 2
/*
 * The kernel repeats a failed read twice at once. So a fetch that follows a failed one goes on with
 * its clock, but gets one short try. Soon after the timeout, that outage is forgotten.
 */
#define FOLLOWS_WITHIN_NS (1000 * NS_PER_MS)
#define SHORT_TRY_MS ((uint64_t)500)
#define REMEMBERED_MS ((uint64_t)2000)

struct fetch fetch_begin(struct network *network, const struct layerfs_id *layer,
			 const struct sources *sources)
{
	return (struct fetch){ network, *layer, sources, .backoff = backoff_start(&network->policy),
			       .began_ns = now_ns() };
}

static int find_sources(const struct fetch *fetch, struct sources *sources,
			struct layerfs_error *err)
{
	int ret = fetch->sources ? 0 : origin_load(fetch->network, &fetch->layer, sources, err);

	/* A pull has completed the layer. */
	if (ret == -ENOENT)
		return error_set(err, -EBADMSG, "it no longer has a remote");
	if (ret < 0)
		return ret == -EMFILE || ret == -ENFILE ? REMOTE_AWAY : ret;
	if (fetch->sources)
		*sources = *fetch->sources;
	relocate_recall(fetch->network, &fetch->layer, sources);
	return 0;
}

struct round {
	struct fetch *fetch;
	struct sources sources;
	source_question *ask;
	void *context;
	struct layerfs_error failures[MAX_SOURCES];
	bool needs_look[MAX_SOURCES];
};

/* A directory on NFS can fail with -ETIMEDOUT too, so the code alone does not tell. */
static bool is_outage(const struct fetch *fetch, int code)
{
	if (backoff_gave_up(code))
		return backoff_check(&fetch->backoff, 0, NULL) == 0;
	return code < 0 && code != -ENOMEM && code != OTHER_ENCODING && code != ONE_RANGE_ONLY;
}

bool fetch_needs_fresh_look(const struct fetch *fetch, int code)
{
	const struct backoff *backoff = &fetch->backoff;

	return is_outage(fetch, code) &&
	       (code != REMOTE_AWAY || (backoff->failures >= FAILURES_BEFORE_A_FRESH_LOOK &&
					backoff->not_before_ns < now_ns()));
}

static int ask_source(const struct source *source, void *context, struct layerfs_error *err)
{
	struct round *round = context;
	struct fetch *fetch = round->fetch;
	size_t index = (size_t)(source - round->sources.items);
	uint64_t began_ns = now_ns();
	int ret = round->ask(source, round->context, err);

	if (ret == 0)
		fetch->answered = source->remote;
	if (ret == 0 && fetch->preference.is_suspicious)
		fetch->preference.first = index;
	if (!is_outage(fetch, ret))
		return ret;
	error_format(&round->failures[index], ret, 0, "%s: %s", source->remote->location,
		     err->message);
	/* A look at a silent source would keep the others waiting. */
	round->needs_look[index] = fetch_needs_fresh_look(fetch, ret) &&
				   (ret != REMOTE_AWAY || round->sources.count == 1 ||
				    now_ns() - began_ns < SILENCE_NS);
	/* These two may be true of this layer alone, so its source is not shunned for others. */
	if (ret == -ENOENT || ret == -ENOLINK)
		return -ENOENT;
	return ret == -EBADMSG ? ret : REMOTE_AWAY;
}

static int ask_all(struct round *round, struct layerfs_error *err)
{
	struct fetch *fetch = round->fetch;

	for (size_t i = 0; i < round->sources.count; i++)
		round->failures[i].code = 0;
	return sources_ask(fetch->network, &round->sources, fetch->preference, ask_source, round,
			   err);
}

/* Says what each source has answered: to the log, to whoever asks why reads wait, and in @err. */
static void explain(const struct round *round, int code, struct layerfs_error *err)
{
	struct network *network = round->fetch->network;
	struct layerfs_error all = { 0 };

	for (size_t i = 0; i < round->sources.count; i++) {
		const struct layerfs_error *failure = &round->failures[i];

		if (!failure->code)
			continue;
		network_report_failure(network, round->sources.items[i].remote, failure->message);
		error_format(&all, code, 0, "%s%s%s", all.message, all.code ? "; " : "",
			     failure->message);
	}
	network_set_cause(network, &round->fetch->layer, all.message);
	if (err)
		*err = all;
}

static bool relocate_any(struct round *round)
{
	struct fetch *fetch = round->fetch;

	for (size_t i = 0; i < round->sources.count; i++)
		if (round->needs_look[i] && relocate(fetch->network, &fetch->layer,
						     &round->sources.items[i], &fetch->backoff))
			return true;
	return false;
}

int fetch_round(struct fetch *fetch, source_question *ask, void *context, struct layerfs_error *err)
{
	struct round round = { fetch, .ask = ask, .context = context };
	int ret = find_sources(fetch, &round.sources, err);

	if (ret < 0)
		return ret;
	ret = ask_all(&round, err);
	if (is_outage(fetch, ret) && relocate_any(&round))
		ret = ask_all(&round, err);
	if (is_outage(fetch, ret))
		explain(&round, ret, err);
	return ret;
}

static void count_as_waiting(struct fetch *fetch)
{
	if (fetch->is_read && !fetch->is_waiting)
		fetch->backoff.traffic->waiting++;
	fetch->is_waiting = true;
}

static bool pause_for_outage(struct fetch *fetch, struct backoff *backoff, int *ret,
			     struct layerfs_error *err)
{
	if (*ret != REMOTE_AWAY || fetch->one_try)
		return false;
	count_as_waiting(fetch);
	return backoff_retry(backoff, ret, err);
}

bool fetch_retry(struct fetch *fetch, int *ret, struct layerfs_error *err)
{
	return pause_for_outage(fetch, &fetch->backoff, ret, err);
}

/* A source that sent no bytes at all has been reported, and looked at, by its round. */
static void blame(struct fetch *fetch, struct sources *sources, struct layerfs_error cause)
{
	for (size_t i = 0; i < sources->count; i++) {
		struct remote *remote = sources->items[i].remote;

		if (remote != fetch->answered)
			continue;
		error_prepend(&cause, "%s: wrong bytes", remote->location);
		network_report_failure(fetch->network, remote, cause.message);
		network_set_cause(fetch->network, &fetch->layer, cause.message);
		relocate(fetch->network, &fetch->layer, &sources->items[i], &fetch->backoff);
	}
}

int fetch_until_right(struct fetch *fetch,
		      int (*attempt)(struct fetch *fetch, void *context, struct layerfs_error *err),
		      void *context, struct layerfs_error *err)
{
	/* Bytes that arrive hold back the clock of an attempt. Wrong ones must not hold back this.
	 */
	struct backoff clock = fetch->backoff;
	struct layerfs_error failure = { 0 };
	size_t tries;
	int ret;

	for (tries = 1; (ret = attempt(fetch, context, &failure)) == -EBADMSG; tries++) {
		struct sources sources = { 0 };
		size_t round_tries;

		if (find_sources(fetch, &sources, NULL) == -EBADMSG)
			break;
		round_tries = MAX(sources.count, 1);
		if (TAKE_VALUE(fetch->got_further, false))
			clock = backoff_start(&clock);
		fetch->backoff = backoff_start(&clock);
		blame(fetch, &sources, failure);
		ret = REMOTE_AWAY;
		if (tries % round_tries == 0 && !pause_for_outage(fetch, &clock, &ret, &failure))
			return error_set(err, ret == -ETIMEDOUT ? -EBADMSG : ret, "%s",
					 failure.message);
		fetch->backoff = backoff_start(&clock);
		fetch->preference = (struct preference){ tries, .is_suspicious = true };
		fetch->answered = NULL;
		/* Ever more seldom, since that takes all of a layer's tables. */
		fetch->anew = __builtin_popcountl(tries / round_tries) == 1;
	}
	if (ret == -ETIMEDOUT && tries > 1)
		return error_set(err, -EBADMSG, "after wrong bytes: %s", failure.message);
	if (ret == 0 && fetch->answered)
		network_report_answer(fetch->network, fetch->answered);
	return ret < 0 ? error_set(err, ret, "%s", failure.message) : 0;
}

/* Hold the network's lock. NULL if no read of the layer has ever failed. */
static struct failed_read *find_failed_read(const struct fetch *fetch)
{
	const struct network *network = fetch->network;

	for (size_t i = 0; i < network->failed_reads.count; i++)
		if (id_equal(&network->failed_reads.items[i].layer, &fetch->layer))
			return &network->failed_reads.items[i];
	return NULL;
}

/* When the outage began that @fetch follows; 0 if it follows none. */
static uint64_t outage_since(const struct fetch *fetch)
{
	LOCK_SCOPE(&fetch->network->lock);
	const struct failed_read *failed = find_failed_read(fetch);
	uint64_t timeout_ms = fetch->backoff.timeout_ms;

	if (!failed || fetch->began_ns >= failed->ended_ns + FOLLOWS_WITHIN_NS ||
	    (timeout_ms &&
	     fetch->began_ns >= failed->since_ns + (timeout_ms + REMEMBERED_MS) * NS_PER_MS))
		return 0;
	return failed->since_ns;
}

bool fetch_is_failing(const struct fetch *fetch)
{
	return outage_since(fetch);
}

void fetch_begin_read(struct fetch *fetch)
{
	struct backoff *backoff = &fetch->backoff;
	uint64_t since = outage_since(fetch), left_ms = MIN(SHORT_TRY_MS, backoff->timeout_ms / 2);

	fetch->is_read = true;
	if (!since)
		return;
	count_as_waiting(fetch);
	backoff->since_ns -= MIN(fetch->began_ns - MIN(fetch->began_ns, since),
				 (backoff->timeout_ms - left_ms) * NS_PER_MS);
}

static void note_failed_read(const struct fetch *fetch)
{
	const struct failed_read fresh = { fetch->layer, outage_since(fetch) ?: fetch->began_ns,
					   now_ns() };
	LOCK_SCOPE(&fetch->network->lock);
	struct failed_read *failed = find_failed_read(fetch);

	if (failed)
		*failed = fresh;
	else
		array_push(&fetch->network->failed_reads, fresh);
}

void fetch_end_read(struct fetch *fetch, bool has_failed)
{
	if (fetch->is_read && fetch->is_waiting)
		fetch->backoff.traffic->waiting--;
	if (has_failed)
		note_failed_read(fetch);
}
