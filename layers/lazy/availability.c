#include "layers/lazy/availability.h"

#include "layers/lazy/copy/partial.h"
#include "layers/lazy/lazy.h"
#include "layers/lazy/retry.h"
#include "layers/store/tag.h"
#include "support/io.h"
#include "support/options.h"
#include "support/parallel.h"

#define UNASKED 1

struct probe {
	struct fetch fetch;
	uint64_t since_ns;
};

static int ask_for_header(const struct source *source, void *context, struct layerfs_error *err)
{
	struct probe *probe = context;
	struct remote_object object = source_object(source, &probe->fetch.layer);
	uint64_t began_ns = now_ns();
	int ret;

	/* Else each layer would wait for a dead remote in its turn. */
	if (source->remote->silent_at_ns > probe->since_ns)
		return error_set(err, REMOTE_AWAY, "no answer");
	ret = remote_find_layer(source->remote, &object, &probe->fetch.layer, &probe->fetch.backoff,
				err);
	if (ret == REMOTE_AWAY && now_ns() - began_ns > SILENCE_NS)
		source->remote->silent_at_ns = now_ns();
	return ret;
}

int availability_probe(struct network *network, const struct layerfs_id *layer, uint64_t since_ns,
		       struct layerfs_error *err)
{
	struct probe probe = { fetch_begin(network, layer, NULL), since_ns };

	return fetch_round(&probe.fetch, ask_for_header, &probe, err);
}

struct lacking_layer {
	struct layerfs_id id;
	int result; /* of its last probe, or UNASKED */
	char *cause;
};

struct survey {
	struct network network;
	ARRAY(struct lacking_layer) layers;
	uint64_t pass_began_ns, last_start_ns;
};

static void survey_destroy(struct survey *survey)
{
	for (size_t i = 0; i < survey->layers.count; i++)
		free(survey->layers.items[i].cause);
	free(survey->layers.items);
	network_destroy(&survey->network);
}

static bool lacks_bytes(struct layerfs_store *store, const struct layerfs_id *id)
{
	CLEANUP(partial_close) struct partial partial = PARTIAL_CLOSED;

	return partial_is_all_there_is(store, id) &&
	       (partial_open(store, id, &partial, NULL) < 0 ||
		!partial_has(&partial, (struct section){ 0, partial.header.file_size }));
}

static bool needs(const struct layerfs_snapshot_info *snapshot, const struct layerfs_id *layer)
{
	for (size_t f = 0; snapshot && f < snapshot->file_count; f++)
		for (size_t i = 0; i < snapshot->files[f].layer_count; i++)
			if (id_equal(&snapshot->files[f].layers[i], layer))
				return true;
	return false;
}

static int list_lacking(struct survey *survey, const struct layerfs_listing *listing,
			const char *const *names, struct layerfs_error *err)
{
	CLEANUP(array_freep) id_list snapshots = { 0 };
	int ret = names_resolve(survey->network.store, names, &snapshots, err);

	for (size_t i = 0; ret == 0 && i < listing->layer_count; i++) {
		const struct layerfs_id *id = &listing->layers[i].id;
		bool is_wanted = snapshots.count == 0;

		if (listing->layers[i].whole)
			continue;
		for (size_t s = 0; !is_wanted && s < snapshots.count; s++)
			is_wanted =
				needs(layerfs_listing_snapshot(listing, &snapshots.items[s]), id);
		if (is_wanted && lacks_bytes(survey->network.store, id) &&
		    array_push(&survey->layers, (struct lacking_layer){ *id, UNASKED, NULL }) < 0)
			return error_no_memory(err);
	}
	return ret;
}

static int probe_layer(void *context, size_t index, struct layerfs_error *err)
{
	struct survey *survey = context;
	struct lacking_layer *layer = &survey->layers.items[index];
	struct layerfs_error cause = { 0 };

	if ((layer->result != UNASKED && layer->result != REMOTE_AWAY) ||
	    now_ns() > survey->last_start_ns)
		return 0;
	layer->result =
		availability_probe(&survey->network, &layer->id, survey->pass_began_ns, &cause);
	if (layer->result == -ECANCELED || layer->result == -ENOMEM)
		return error_set(err, layer->result, "%s", cause.message);
	/* A pull may have completed it meanwhile. */
	if (layer->result < 0 && !lacks_bytes(survey->network.store, &layer->id))
		layer->result = 0;
	free(layer->cause);
	layer->cause = strdup(cause.message);
	return layer->cause ? 0 : error_no_memory(err);
}

/* REMOTE_AWAY if another pass could tell more. */
static int probe_layers(struct survey *survey, struct layerfs_error *err)
{
	int ret;

	survey->pass_began_ns = now_ns();
	ret = parallel_for(survey->layers.count, PARALLEL_MAX_WIDTH, probe_layer, survey, err);
	for (size_t i = 0; ret == 0 && i < survey->layers.count; i++)
		if (survey->layers.items[i].result == REMOTE_AWAY)
			ret = error_set(err, REMOTE_AWAY, "%s", survey->layers.items[i].cause);
	return ret;
}

static int report_layer(const struct layerfs_listing *listing, const struct lacking_layer *layer,
			bool is_gone, const struct layerfs_check_options *options,
			struct layerfs_error *err)
{
	CLEANUP(array_freep) id_list hurt = { 0 };
	struct layerfs_error cause;

	error_format(&cause, 0, 0, "layer %s: it is not all here, and %s: %s",
		     id_hex(&layer->id).text, is_gone ? "gone from its remotes" : "unreachable now",
		     layer->cause);
	for (size_t i = 0; i < listing->snapshot_count; i++)
		if (needs(&listing->snapshots[i], &layer->id) &&
		    array_push(&hurt, listing->snapshots[i].id) < 0)
			return error_no_memory(err);
	if (options->on_damage)
		options->on_damage(options->context,
				   &(struct layerfs_damage){ "layer", id_hex(&layer->id).text,
							     cause.message, hurt.items,
							     .hurt_count = hurt.count });
	return 0;
}

int layerfs_check_remotes(struct layerfs_store *store, const struct layerfs_listing *listing,
			  const struct layerfs_check_options *options,
			  struct layerfs_check_report *report, struct layerfs_error *err)
{
	CLEANUP(survey_destroy) struct survey survey = { .last_start_ns = UINT64_MAX };
	int ret = OPTIONS_CHECK(options, LAYERFS_CHECK_QUICK, err);
	const uint64_t timeout_ms = timeout_or(options->timeout_ms, REMOTE_DEFAULT_TIMEOUT_MS);
	const bool is_quick = options->flags & LAYERFS_CHECK_QUICK;
	struct backoff backoff;

	*report = (struct layerfs_check_report){ 0 };
	network_init(&survey.network, store, timeout_ms);
	if (ret == 0)
		ret = list_lacking(&survey, listing, options->snapshots, err);
	if (ret < 0)
		return ret;
	backoff = backoff_start(&survey.network.policy);
	if (is_quick) {
		survey.network.is_quiet = true;
		survey.last_start_ns =
			timeout_ms ? backoff.since_ns + timeout_ms / 2 * NS_PER_MS : UINT64_MAX;
	}
	do
		ret = probe_layers(&survey, err);
	while (!is_quick && backoff_retry(&backoff, &ret, err));
	if (ret == REMOTE_AWAY || ret == -ETIMEDOUT)
		ret = 0;

	for (size_t i = 0; ret == 0 && i < survey.layers.count; i++) {
		const struct lacking_layer *layer = &survey.layers.items[i];
		bool is_gone = layer->result == -ENOENT || layer->result == -EBADMSG;

		report->unasked += layer->result == UNASKED;
		if (layer->result >= 0)
			continue;
		++*(is_gone ? &report->gone : &report->unreachable);
		ret = report_layer(listing, layer, is_gone, options, err);
	}
	return ret;
}
