#include "layers/lazy/sources.h"

#include <stdarg.h>
#include <sys/resource.h>

#include "layers/read/checksum.h"
#include "layers/remote/backends/sealed.h"
#include "support/io.h"

#define DESCRIPTORS_PER_TURN 8
#define TURN_POLL_NS (5 * NS_PER_MS)
#define SHUNNED_NS (30000 * NS_PER_MS)
/* Between two reports of a remote's failure: for the same cause, and for another. */
#define REPEAT_INTERVAL_NS (5000 * NS_PER_MS)
#define REPORT_INTERVAL_NS (500 * NS_PER_MS)

void network_init(struct network *network, struct layerfs_store *store, uint64_t timeout_ms)
{
	*network = (struct network){
		.store = store,
		.policy = { .timeout_ms = timeout_ms,
			    .stops[STOP_COMMAND] =
				    store->progress ? &store->progress->cancelled : NULL,
			    .traffic = &network->traffic },
		.lock = PTHREAD_MUTEX_INITIALIZER,
	};
}

void network_destroy(struct network *network)
{
	for (size_t i = 0; i < network->remotes.count; i++)
		remote_close(network->remotes.items[i]);
	free(network->remotes.items);
	free(network->looks.items);
	free(network->failed_reads.items);
}

void network_log(const struct network *network, const char *format, ...)
{
	char text[1536], printable[sizeof(text)];
	va_list values;

	va_start(values, format);
	vsnprintf(text, sizeof(text), format, values);
	va_end(values);
	text_printable(printable, sizeof(printable), text);
	if (!network->is_quiet)
		store_warn(network->store, "%s", printable);
}

static bool is_remote_of(struct remote *remote, const struct remote_settings *settings)
{
	if (remote_is_sealed(remote) || strcmp(remote->location, settings->location) != 0)
		return false;
	if (remote->kind == REMOTE_OCI)
		return remote->plain_http || !settings->plain_http;
	return !settings->region || (strcmp(remote->region ?: "", settings->region) == 0 &&
				     strcmp(remote->endpoint ?: "", settings->endpoint ?: "") == 0);
}

static void pass_on_warning(const void *network, const struct remote *remote, const char *warning)
{
	network_log(network, "%s: %s", remote->location, warning);
}

int network_remote(struct network *network, const struct remote_settings *settings,
		   struct remote **remote, struct layerfs_error *err)
{
	LOCK_SCOPE(&network->lock);
	int ret;

	for (size_t i = 0; i < network->remotes.count; i++) {
		if (is_remote_of(network->remotes.items[i], settings)) {
			*remote = network->remotes.items[i];
			return 0;
		}
	}
	if (array_reserve(&network->remotes, 1) < 0)
		return error_no_memory(err);
	ret = remote_open(settings, remote, err);
	if (ret < 0)
		return ret;
	(*remote)->warn = pass_on_warning;
	(*remote)->listener = network;
	network->remotes.items[network->remotes.count++] = *remote;
	return 0;
}

int network_seal(struct network *network, const struct secret *secret, struct remote **remote,
		 struct layerfs_error *err)
{
	LOCK_SCOPE(&network->lock);
	int ret = array_reserve(&network->remotes, 1) < 0
			  ? error_no_memory(err)
			  : sealed_remote_open(*remote, secret, remote, err);

	if (ret == 0)
		network->remotes.items[network->remotes.count++] = *remote;
	return ret;
}

int network_take_turn(struct network *network, const struct backoff *backoff, struct network **turn,
		      struct layerfs_error *err)
{
	struct rlimit limit = { 0 };

	getrlimit(RLIMIT_NOFILE, &limit);
	while (network->downloads++ > limit.rlim_cur / DESCRIPTORS_PER_TURN) {
		int ret = backoff_check(backoff, 0, err);

		network->downloads--;
		if (ret < 0)
			return ret;
		pause_ns(TURN_POLL_NS);
	}
	*turn = network;
	return 0;
}

void network_end_turn(struct network **turn)
{
	if (*turn)
		(*turn)->downloads--;
}

struct remote_object source_object(const struct source *source, const struct layerfs_id *layer)
{
	struct remote_object object = remote_object(
		AREA_LAYERS, id_hex(source->seal.is_set ? &source->seal.alias : layer).text);

	object.digest = source->digest;
	object.seal = source->seal;
	return object;
}

bool source_is_same(const struct source *a, const struct source *b)
{
	return a->remote == b->remote && a->seal.is_set == b->seal.is_set &&
	       (!a->seal.is_set || id_equal(&a->seal.alias, &b->seal.alias));
}

void network_report_failure(const struct network *network, struct remote *remote,
			    const char *message)
{
	uint64_t now = now_ns(), reported = remote->reported_at_ns;
	uint64_t cause = XXH3_64bits(message, strlen(message));
	bool is_repeat = cause == remote->reported_cause;

	if ((is_repeat && remote->reported_away) ||
	    (reported && now < reported + (is_repeat ? REPEAT_INTERVAL_NS : REPORT_INTERVAL_NS)) ||
	    !atomic_compare_exchange_strong(&remote->reported_at_ns, &reported, now))
		return;
	remote->reported_cause = cause;
	remote->reported_away = true;
	network_log(network, "%s; will retry", message);
}

void network_report_answer(const struct network *network, struct remote *remote)
{
	if (atomic_exchange(&remote->reported_away, false))
		network_log(network, "%s answers again", remote->location);
}

void network_set_cause(struct network *network, const struct layerfs_id *layer, const char *cause)
{
	LOCK_SCOPE(&network->lock);

	error_format(&network->cause, REMOTE_AWAY, 0, "layer %s: %s", id_hex(layer).text, cause);
}

struct layerfs_error network_cause(struct network *network)
{
	LOCK_SCOPE(&network->lock);

	return network->cause;
}

static size_t order_sources(const struct sources *sources, struct preference preference,
			    const struct source **order)
{
	const struct source *shunned[MAX_SOURCES];
	size_t count = 0, shunned_count = 0;

	for (size_t i = 0; i < sources->count; i++) {
		const struct source *source =
			&sources->items[(preference.first + i) % sources->count];
		uint64_t failed_at = source->remote->failed_at_ns;

		if (!preference.is_suspicious && failed_at && now_ns() - failed_at < SHUNNED_NS)
			shunned[shunned_count++] = source;
		else
			order[count++] = source;
	}
	for (size_t i = 0; i < shunned_count; i++)
		order[count++] = shunned[i];
	return count;
}

/* Failures that are ours, and that no other source would change. */
static bool ends_round(int code)
{
	return backoff_gave_up(code) || code == -ENOMEM || code == -ENOSPC || code == -EDQUOT ||
	       code == OTHER_ENCODING;
}

int sources_ask(struct network *network, const struct sources *sources,
		struct preference preference, source_question *ask, void *context,
		struct layerfs_error *err)
{
	const struct source *order[MAX_SOURCES];
	size_t count = order_sources(sources, preference, order);
	int result = -ENOENT;

	for (size_t i = 0; i < count; i++) {
		struct remote *remote = order[i]->remote;
		struct layerfs_error own = { 0 };
		int ret = ask(order[i], context, &own);

		if (ret == 0) {
			remote->failed_at_ns = 0;
			remote->used_at_ns = now_ns();
			if (!preference.is_suspicious)
				network_report_answer(network, remote);
			return 0;
		}
		error_prepend(&own, "%s", remote->location);
		if (ret == REMOTE_AWAY) {
			remote->failed_at_ns = now_ns();
			network_report_failure(network, remote, own.message);
		}
		if (ends_round(ret) || ret == REMOTE_AWAY || i == 0 ||
		    (result == -ENOENT && ret != -ENOENT))
			result = error_set(err, ret, "%s", own.message);
		if (ends_round(ret))
			break;
	}
	return result;
}
