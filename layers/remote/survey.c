#include "layers/remote/survey.h"

#include "layers/lazy/lazy.h"
#include "layers/remote/backends/sealed.h"
#include "layers/store/envelope.h"
#include "support/options.h"
#include "support/parallel.h"

#define REMOVAL_SUFFIX ".removed"

static void pass_on_warning(const void *listener, const struct remote *remote, const char *warning)
{
	const struct layerfs_store_options *listeners = listener;

	(void)remote;
	if (listeners->warn)
		listeners->warn(listeners->context, warning);
}

int survey_begin(struct survey *survey, const char *remote,
		 const struct layerfs_remote_options *options, struct layerfs_error *err)
{
	const struct remote_settings settings = {
		survey->name.location, .plain_http = options->flags & LAYERFS_TRANSFER_PLAIN_HTTP
	};
	int ret = remote_parse(remote, NULL, &survey->name, err)
			  ?: remote_open(&settings, &survey->remote, err);

	survey->has_secret = options->secret;
	if (ret == 0 && options->secret)
		ret = secret_load(options->secret, &survey->secret, err);
	if (ret != 0)
		return ret;
	survey->listeners = (struct layerfs_store_options){ options->progress, options->warn,
							    .context = options->context };
	survey->policy = (struct backoff){
		timeout_or(options->timeout_ms, REMOTE_DEFAULT_TIMEOUT_MS),
		.stops[STOP_COMMAND] =
			options->progress ? &options->progress->state.cancelled : NULL,
		.traffic = &survey->traffic,
	};
	survey->remote->warn = pass_on_warning;
	survey->remote->listener = &survey->listeners;
	return 0;
}

void survey_end(struct survey *survey)
{
	remote_close(survey->remote);
	secret_wipe(&survey->secret);
}

int survey_check_writable(const struct survey *survey, struct layerfs_error *err)
{
	if (survey->remote->ops->remove)
		return 0;
	return error_set(err, -EROFS, "%s is read-only",
			 survey->remote->kind == REMOTE_OCI ? "an OCI layout" : "a web server");
}

int survey_ping(struct survey *survey, struct layerfs_error *err)
{
	struct remote *remote = survey->remote;
	int ret;

	/* A registry's list of tags says more. */
	if (remote->kind == REMOTE_OCI)
		return 0;
	ret = RETRY(try, &survey->policy, err, remote->ops->ping(remote, try, err));
	/* A bucket's refusal looks like a missing file until it is asked for a list. */
	if (ret == -ENOENT && remote->kind == REMOTE_S3) {
		CLEANUP(array_freep) entry_list entries = { 0 };

		return survey_list(survey, AREA_TMP, &entries, err) ?: ret;
	}
	return ret == -ENOLINK ? -ENOENT : ret;
}

int survey_list(struct survey *survey, enum store_area area, entry_list *entries,
		struct layerfs_error *err)
{
	struct remote *remote = survey->remote;
	int ret;

	if (!remote->ops->list)
		return error_set(err, -EOPNOTSUPP,
				 "a web server lists nothing; list the directory that it serves");
	ret = remote->ops->list(remote, area, "", entries, &survey->policy, err);
	return ret < 0 ? error_context(err, ret, "cannot list its %s", store_area_name(area)) : 0;
}

int survey_remove(struct survey *survey, enum store_area area, const char *name,
		  struct layerfs_error *err)
{
	const struct remote_object object = remote_object(area, name);
	int ret = RETRY(try, &survey->policy, err,
			survey->remote->ops->remove(survey->remote, &object, try, err));

	return ret < 0 ? error_context(err, ret, "cannot delete %s", object.path) : 0;
}

int survey_resolve(struct survey *survey, const char *tag, const struct layerfs_id *pin,
		   struct inventory *inventory, struct layerfs_error *err)
{
	struct remote *remote = survey->remote;

	return RETRY(try, &survey->policy, err,
		     remote->ops->resolve(remote, tag, pin, inventory, try, err));
}

int survey_unseal(struct survey *survey, const char *tag, const struct layerfs_id *pin,
		  struct remote **sealed, struct inventory *inventory, struct layerfs_error *err)
{
	return sealed_remote_open(survey->remote, &survey->secret, sealed, err)
		       ?: RETRY(try, &survey->policy, err,
				(*sealed)->ops->resolve(*sealed, tag, pin, inventory, try, err));
}

struct layerfs_id survey_alias(const struct survey *survey, const struct layerfs_id *id)
{
	struct seal seal;

	return survey->has_secret && seal_of_id(&survey->secret, id, &seal, NULL) == 0 ? seal.alias
										       : *id;
}

int survey_get_manifest(struct survey *survey, struct remote *remote,
			const struct inventory *inventory, byte_list *text,
			struct layerfs_error *err)
{
	struct remote_object object;
	int ret;

	inventory_find(inventory, AREA_SNAPSHOTS, &inventory->snapshot, &object);
	ret = RETRY(try, &survey->policy, err,
		    remote->ops->get(remote, &object, envelope_limit(), text, try, err));
	return ret < 0 ? error_context(err, ret == -EFBIG ? -EBADMSG : ret, "%s", object.path) : 0;
}

enum tag_kind tag_kind(const char *tag, struct layerfs_id *id)
{
	const char *hex = tag + strlen(ID_TAG_PREFIX), *rest;

	if (!string_starts(tag, ID_TAG_PREFIX) || !store_name_owner(hex, id))
		return TAG_OF_USER;
	rest = hex + ID_HEX_DIGITS;
	if (!*rest)
		return TAG_OF_ID;
	return *rest++ == '.' && (strcmp(rest, SIGNED_MARKER) == 0 ||
				  key_name_parse(rest, strlen(rest), &(struct key_name){ 0 }))
		       ? TAG_OF_SIGNATURE
		       : TAG_OF_USER;
}

struct tag_walk {
	struct survey *survey;
	const entry_list *tags;
	int (*visit)(void *context, const struct sighted_tag *tag, struct layerfs_error *err);
	void *context;
};

static int visit_tag(void *context, size_t index, struct layerfs_error *err)
{
	const struct tag_walk *walk = context;
	struct sighted_tag tag = { .name = walk->tags->items[index].name };
	int ret = 0;

	tag.kind = tag_kind(tag.name, &tag.inventory.snapshot);
	if (tag.kind == TAG_OF_SIGNATURE || layerfs_tag_check(tag.name, NULL) < 0)
		return 0;
	/* Where paths find all objects, the tag of an ID says all by its name. */
	if (tag.kind == TAG_OF_USER || walk->survey->remote->kind == REMOTE_OCI) {
		tag.inventory.snapshot = (struct layerfs_id){ 0 };
		ret = survey_resolve(walk->survey, tag.name, NULL, &tag.inventory, err);
	}
	tag.state = ret == -ENOTUNIQ ? -EMEDIUMTYPE : ret == -EFBIG ? -EBADMSG : ret;
	if (tag.state == 0 || tag.state == -ENOENT || tag.state == -EBADMSG ||
	    tag.state == -EMEDIUMTYPE || tag.state == TAG_LEAVING)
		ret = walk->visit(walk->context, &tag, err);
	inventory_free(&tag.inventory);
	return ret;
}

int survey_tags(struct survey *survey, const entry_list *tags,
		int (*visit)(void *context, const struct sighted_tag *tag,
			     struct layerfs_error *err),
		void *context, struct layerfs_error *err)
{
	struct tag_walk walk = { survey, tags, visit, context };

	return parallel_for(tags->count, PARALLEL_REQUESTS, visit_tag, &walk, err);
}

struct tag_text removal_mark(const struct layerfs_id *id)
{
	struct tag_text name;

	snprintf(name.text, sizeof(name.text), "%s" REMOVAL_SUFFIX, id_hex(id).text);
	return name;
}

bool is_removal_mark(const struct remote_entry *entry, struct layerfs_id *id)
{
	return entry->area == AREA_TMP && store_name_owner(entry->name, id) &&
	       strcmp(entry->name + ID_HEX_DIGITS, REMOVAL_SUFFIX) == 0;
}

int unremoved_snapshots(const entry_list *entries, id_list *ids, struct layerfs_error *err)
{
	CLEANUP(array_freep) id_list removed = { 0 };
	struct layerfs_id id;

	for (size_t i = 0; i < entries->count; i++)
		if (is_removal_mark(&entries->items[i], &id) && array_push(&removed, id) < 0)
			return error_no_memory(err);
	id_list_sort(&removed);
	for (size_t i = 0; i < entries->count; i++)
		if (entries->items[i].area == AREA_SNAPSHOTS &&
		    id_from_hex(&id, entries->items[i].name) && !id_list_find(&removed, &id) &&
		    array_push(ids, id) < 0)
			return error_no_memory(err);
	id_list_sort(ids);
	return 0;
}
