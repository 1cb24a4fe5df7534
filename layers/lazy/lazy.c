#include "layers/lazy/lazy.h"

#include <layerfs/remote.h>

#include "layers/lazy/complete.h"
#include "layers/lazy/lazy_blob.h"
#include "layers/store/lease.h"
#include "support/io.h"
#include "support/options.h"
#include "support/parallel.h"

/* A layer in an outage holds up the filling of others for so long. A slow remote gets longer. */
#define SHORTEST_FILL_TURN_MS ((uint64_t)4000)
#define LONGEST_FILL_TURN_MS ((uint64_t)128000)

struct lazy {
	struct blob_opener opener;
	struct network network;
	struct progress filling; /* its flag cancels every fetch, and the check of a filled layer */
	bool fills;
	_Atomic uint64_t layers_filled;

	pthread_mutex_t lock; /* for all below */
	pthread_cond_t changed;
	id_list to_connect, to_fill;
	bool has_thread;
	pthread_t thread;
};

static int fill_layer(struct lazy *lazy, const struct layerfs_id *id, uint64_t timeout_ms,
		      struct layerfs_error *err)
{
	struct layerfs_store *store = lazy->network.store;
	struct fetch fetch = fetch_begin(&lazy->network, id, NULL);
	CLEANUP(closep) int leases = lease_holder_open(store, err);
	int ret = leases < 0 ? leases : lease_take(leases, id, err);

	if (!partial_is_all_there_is(store, id))
		return 0;
	fetch.progress = &lazy->filling;
	fetch.backoff.timeout_ms = timeout_ms;
	if (ret == 0)
		ret = fetch_whole_layer(&fetch, 1, err);
	lazy->layers_filled += ret == 0;
	return ret;
}

static bool await_work(struct lazy *lazy)
{
	LOCK_SCOPE(&lazy->lock);

	while (lazy->to_connect.count + lazy->to_fill.count == 0 && !lazy->filling.cancelled)
		pthread_cond_wait(&lazy->changed, &lazy->lock);
	return !lazy->filling.cancelled;
}

/* Takes the ID that follows *@id, so that a layer which is put back comes after all others. */
static bool take_next(struct lazy *lazy, id_list *ids, struct layerfs_id *id)
{
	LOCK_SCOPE(&lazy->lock);
	size_t at = 0;

	if (ids->count == 0)
		return false;
	while (at < ids->count && id_compare(&ids->items[at], id) <= 0)
		at++;
	at = at < ids->count ? at : 0;
	*id = ids->items[at];
	memmove(&ids->items[at], &ids->items[at + 1], (--ids->count - at) * sizeof(*id));
	return true;
}

static void *work(void *context);

static void add_work(struct lazy *lazy, id_list *ids, const struct layerfs_id *id)
{
	LOCK_SCOPE(&lazy->lock);

	if (array_push(ids, *id) == 0)
		id_list_sort(ids);
	if (!lazy->has_thread)
		lazy->has_thread = thread_start(&lazy->thread, work, lazy) == 0;
	pthread_cond_signal(&lazy->changed);
}

static void fill_for_a_turn(struct lazy *lazy, const struct layerfs_id *id, uint64_t *turn_ms)
{
	struct layerfs_error err = { 0 };
	const uint64_t began_ns = now_ns();
	const int ret = fill_layer(lazy, id, *turn_ms, &err);

	if (ret == 0 || ret == -ECANCELED)
		return;
	if ((ret == -ETIMEDOUT || ret == -EBADMSG) && now_ns() - began_ns >= *turn_ms * NS_PER_MS) {
		*turn_ms = MIN(2 * *turn_ms, LONGEST_FILL_TURN_MS);
		add_work(lazy, &lazy->to_fill, id);
	} else {
		network_log(&lazy->network, "cannot fill in the background: %s", err.message);
	}
}

static void *work(void *context)
{
	uint64_t turn_ms = SHORTEST_FILL_TURN_MS;
	struct layerfs_id connected = { 0 }, filled = { 0 };
	struct lazy *lazy = context;

	while (await_work(lazy)) {
		if (take_next(lazy, &lazy->to_connect, &connected)) {
			struct fetch fetch = fetch_begin(&lazy->network, &connected, NULL);

			fetch_connect(&fetch);
		} else if (take_next(lazy, &lazy->to_fill, &filled)) {
			fill_for_a_turn(lazy, &filled, &turn_ms);
		}
	}
	return NULL;
}

void lazy_connect(struct lazy *lazy, const struct layerfs_id *layer)
{
	add_work(lazy, &lazy->to_connect, layer);
}

static int try_copies(struct blob_opener *opener, struct layerfs_store *store,
		      const struct layerfs_id *id, const struct read_mode *mode,
		      struct blob_check *check, struct layerfs_error *err)
{
	struct lazy *lazy = CONTAINER_OF(opener, struct lazy, opener);
	int ret = lazy_blob_try(&lazy->network, id, mode, check, err);

	if (ret == 0 && lazy->fills && partial_is_all_there_is(store, id))
		add_work(lazy, &lazy->to_fill, id);
	return ret;
}

int lazy_anchor_environment(struct layerfs_error *err)
{
	static const char *const names[] = {
		"AWS_CA_BUNDLE", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE",
		"DOCKER_CONFIG", "SSL_CERT_DIR",    "SSL_CERT_FILE"
	};

	for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
		const char *path = environment(names[i]);
		CLEANUP(freep) char *absolute = path ? path_absolute(path) : NULL;

		if (absolute && setenv(names[i], absolute, 1) < 0)
			return error_no_memory(err);
	}
	return 0;
}

int lazy_attach(struct layerfs_store *store, const struct lazy_options *options, struct lazy **out,
		struct layerfs_error *err)
{
	struct lazy *lazy = malloc(sizeof(*lazy));

	if (!lazy)
		return error_no_memory(err);
	*lazy = (struct lazy){
		.opener = { try_copies },
		.fills = options->fill,
		.lock = PTHREAD_MUTEX_INITIALIZER,
		.changed = PTHREAD_COND_INITIALIZER,
	};
	network_init(&lazy->network, store, options->timeout_ms);
	lazy->network.policy.is_hard = !options->has_user;
	lazy->network.policy.stops[STOP_OWNER] = &lazy->filling.cancelled;
	store->opener = &lazy->opener;
	*out = lazy;
	return 0;
}

void lazy_detach(struct lazy *lazy)
{
	if (!lazy)
		return;
	pthread_mutex_lock(&lazy->lock);
	lazy->filling.cancelled = true;
	pthread_cond_signal(&lazy->changed);
	pthread_mutex_unlock(&lazy->lock);
	if (lazy->has_thread)
		pthread_join(lazy->thread, NULL);
	lazy->network.store->opener = &offline_opener;
	network_destroy(&lazy->network);
	free(lazy->to_connect.items);
	free(lazy->to_fill.items);
	free(lazy);
}

struct lazy_counts lazy_counts(const struct lazy *lazy)
{
	const struct traffic *traffic = &lazy->network.traffic;

	return (struct lazy_counts){
		.requests = traffic->requests,
		.bytes_fetched = traffic->bytes_fetched,
		.retries = traffic->retries,
		.reads_waiting = traffic->waiting,
		.ranges_rejected = traffic->rejections,
		.bytes_not_kept = traffic->bytes_not_kept,
		.layers_filled = lazy->layers_filled,
	};
}

struct layerfs_error lazy_outage_cause(struct lazy *lazy)
{
	return network_cause(&lazy->network);
}

static void stop_fetching(void *lazy)
{
	lazy_detach(lazy);
}

int layerfs_store_fetch_on_demand(struct layerfs_store *store, uint64_t timeout_ms,
				  struct layerfs_error *err)
{
	const struct lazy_options options = {
		.timeout_ms = timeout_or(timeout_ms, REMOTE_DEFAULT_TIMEOUT_MS), .has_user = true
	};
	struct lazy *lazy;
	int ret = store->fetcher ? error_set(err, -EALREADY, "the store fetches on demand already")
				 : lazy_attach(store, &options, &lazy, err);

	if (ret == 0) {
		store->fetcher = lazy;
		store->stop_fetcher = stop_fetching;
	}
	return ret;
}
