/* layerfs_remote_remove(): takes tags off a remote, and with its last one retires a snapshot. */
#include "layers/records/provenance.h"
#include "layers/remote/survey.h"
#include "support/options.h"

DEFINE_CLEANUP(struct layerfs_listing *, layerfs_listing_free)

/* A user's tag; or, without a name, a snapshot that is to go by its ID. */
struct target {
	struct tag_text tag;
	struct layerfs_id id;
	bool has_id; /* a damaged tag has none */
	bool goes;
};

struct removal {
	struct survey survey;
	const struct layerfs_remote_options *options;
	entry_list tags, manifests;
	pthread_mutex_t lock;
	ARRAY(struct target) targets; /* all users' tags, and the IDs that were asked for */
	size_t tag_count;	      /* the former, which come first and are sorted */
};

static void removal_destroy(struct removal *removal)
{
	free(removal->tags.items);
	free(removal->manifests.items);
	free(removal->targets.items);
	survey_end(&removal->survey);
}

static int note_tag(void *context, const struct sighted_tag *tag, struct layerfs_error *err)
{
	struct removal *removal = context;
	struct target target = { .id = tag->inventory.snapshot, .has_id = tag->state == 0 };
	LOCK_SCOPE(&removal->lock);

	if (tag->kind != TAG_OF_USER || tag->state == -ENOENT || tag->state == -EMEDIUMTYPE)
		return 0;
	snprintf(target.tag.text, sizeof(target.tag.text), "%s", tag->name);
	return array_push(&removal->targets, target) < 0 ? error_no_memory(err) : 0;
}

/* A target begins with its name. */
static int compare_names(const void *a, const void *b)
{
	return strcmp(a, b);
}

static int read_tags(struct removal *removal, struct layerfs_error *err)
{
	struct survey *survey = &removal->survey;
	int ret = survey_check_writable(survey, err) ?: survey_ping(survey, err);

	if (ret == 0)
		ret = survey_list(survey, AREA_TAGS, &removal->tags, err)
			      ?: survey_tags(survey, &removal->tags, note_tag, removal, err);
	removal->tag_count = removal->targets.count;
	array_sort(removal->targets.items, removal->tag_count, sizeof(struct target),
		   compare_names);
	return ret;
}

static struct target *find_tag(const struct removal *removal, const char *tag)
{
	return removal->tag_count ? bsearch(tag, removal->targets.items, removal->tag_count,
					    sizeof(struct target), compare_names)
				  : NULL;
}

static const struct remote_entry *find_entry(const entry_list *entries, const char *name)
{
	for (size_t i = 0; i < entries->count; i++)
		if (strcmp(entries->items[i].name, name) == 0)
			return &entries->items[i];
	return NULL;
}

static bool names(const struct removal *removal, const struct target *target,
		  const struct layerfs_id *id)
{
	const struct layerfs_id alias = survey_alias(&removal->survey, id);

	return id_equal(&target->id, id) || id_equal(&target->id, &alias);
}

static bool is_stored(const struct removal *removal, const struct layerfs_id *id)
{
	for (size_t i = 0; i < removal->tag_count; i++)
		if (id_equal(&removal->targets.items[i].id, id))
			return true;
	return find_entry(&removal->tags, tag_of_id(id).text) ||
	       find_entry(&removal->manifests, id_hex(id).text);
}

/* By its alias if that is there. It goes by lists alone: to ask for a secret ID would tell it. */
static int choose_stored(struct removal *removal, const struct layerfs_id *id,
			 struct layerfs_error *err)
{
	struct target target = { .id = survey_alias(&removal->survey, id),
				 .has_id = true,
				 .goes = true };
	int ret = 0;

	if (!is_stored(removal, &target.id) && removal->manifests.count == 0)
		ret = survey_list(&removal->survey, AREA_SNAPSHOTS, &removal->manifests, err);
	if (ret < 0)
		return ret;
	if (!is_stored(removal, &target.id))
		target.id = *id;
	if (!is_stored(removal, &target.id))
		return error_set(err, -ENOENT, "there is no snapshot " ID_PREFIX "%s",
				 id_hex(id).text);
	return array_push(&removal->targets, target) < 0 ? error_no_memory(err) : 0;
}

static int choose_named(struct removal *removal, const char *text, struct layerfs_error *err)
{
	struct remote_name name;
	struct target *target;
	struct layerfs_id id;
	int ret = remote_parse(text, NULL, &name, err);

	if (ret < 0)
		return ret;
	if (strcmp(name.location, removal->survey.name.location) != 0)
		return error_set(err, -EINVAL, "the snapshots to remove must be on one remote");
	if (is_digest_reference(name.tag) || (!name.tag[0] && !name.pinned))
		return error_set(err, -EINVAL, "say what to remove, with :TAG or @ID");
	id = name.pin;
	if (!name.tag[0] || (!name.pinned && tag_kind(name.tag, &id) == TAG_OF_ID))
		return choose_stored(removal, &id, err);
	target = find_tag(removal, name.tag);
	if (!target && find_entry(&removal->tags, name.tag))
		return error_set(err, -EMEDIUMTYPE, "tag '%s' is no layerfs snapshot, and stays",
				 name.tag);
	if (!target)
		return error_set(err, -ENOENT, "there is no tag '%s'", name.tag);
	if (name.pinned && !names(removal, target, &name.pin))
		return error_set(err, -ESTALE, "tag '%s' does not name " ID_PREFIX "%s", name.tag,
				 id_hex(&name.pin).text);
	target->goes = true;
	return 0;
}

/* Labels and times are encrypted too, so a forgotten key must not pass for "nothing to remove". */
static int check_readable(const struct removal *removal, const struct layerfs_store *view,
			  const struct layerfs_listing *listing, struct layerfs_error *err)
{
	size_t unread = 0;

	for (size_t i = 0; i < listing->snapshot_count; i++)
		unread += listing->snapshots[i].encrypted;
	if (unread > 0 && unread == listing->snapshot_count && !removal->survey.has_secret)
		return error_set(err, -ENOKEY,
				 "all its snapshots are encrypted; to select among them, give "
				 "--secret FILE");
	if (unread > 0)
		store_warn(view, "passed over %zu snapshot%s whose --secret was not given", unread,
			   unread == 1 ? "" : "s");
	return 0;
}

/* What ls would show. A tag that has moved since is another's. */
static int choose_selected(struct removal *removal, const char *remote, struct layerfs_error *err)
{
	const struct layerfs_list_options picking = { .selector = removal->options->selector };
	struct layerfs_remote_options opening = *removal->options;
	CLEANUP(layerfs_store_closep) struct layerfs_store *view = NULL;
	CLEANUP(layerfs_listing_freep) struct layerfs_listing *listing = NULL;
	int ret;

	opening.flags &= LAYERFS_TRANSFER_PLAIN_HTTP;
	ret = layerfs_remote_open(remote, &opening, &view, NULL, err)
		      ?: layerfs_list(view, &picking, &listing, err);
	if (ret != 0)
		return ret;
	ret = check_readable(removal, view, listing, err) ?: read_tags(removal, err);
	for (size_t i = 0; ret == 0 && i < listing->tag_count; i++) {
		const struct layerfs_tag_info *tag = &listing->tags[i];
		struct target *target = find_tag(removal, tag->name);

		if (target && tag->snapshot)
			target->goes = names(removal, target, &tag->snapshot->id);
	}
	for (size_t i = 0; ret == 0 && i < listing->snapshot_count; i++)
		if (listing->snapshots[i].tag_count == 0 && !listing->snapshots[i].left_out)
			ret = choose_stored(removal, &listing->snapshots[i].id, err);
	return ret;
}

/* Sets @retired to the snapshots that are to go, and that no tag will name any more. */
static int find_retired(const struct removal *removal, id_list *retired, struct layerfs_error *err)
{
	const struct target *targets = removal->targets.items;
	CLEANUP(array_freep) id_list named = { 0 };

	for (size_t i = 0; i < removal->tag_count; i++)
		if (!targets[i].goes && array_push(&named, targets[i].id) < 0)
			return error_no_memory(err);
	id_list_sort(&named);
	for (size_t i = 0; i < removal->targets.count; i++) {
		const bool stays = id_list_find(&named, &targets[i].id);

		if (stays && i >= removal->tag_count && !removal->options->selector)
			return error_set(err, -EBUSY,
					 "a tag still names " ID_PREFIX "%s; remove that instead",
					 id_hex(&targets[i].id).text);
		if (!stays && targets[i].has_id && array_push(retired, targets[i].id) < 0)
			return error_no_memory(err);
	}
	id_list_sort(retired);
	return 0;
}

static void report(const struct removal *removal, const char *tag, const struct layerfs_id *id)
{
	if (removal->options->removed)
		removal->options->removed(removal->options->context, tag, id);
}

static int remove_tag(struct removal *removal, const struct target *target,
		      struct layerfs_error *err)
{
	struct survey *survey = &removal->survey;
	int ret = survey_remove(survey, AREA_TAGS, target->tag.text, err);

	/* A directory's own rm has seen to that. */
	if (ret == 0 && target->has_id && survey->remote->kind == REMOTE_S3)
		ret = survey_remove(survey, AREA_PROVENANCE,
				    provenance_name(&target->id, target->tag.text).text, err);
	return ret;
}

static int mark_removed(struct survey *survey, const struct layerfs_id *id,
			struct layerfs_error *err)
{
	struct remote_object object = remote_object(AREA_TMP, removal_mark(id).text);
	const struct upload upload = { &object, .body = { "\n", .size = 1 } };

	if (survey->remote->kind == REMOTE_OCI)
		return 0;
	return survey->remote->ops->put(survey->remote, &upload, &survey->policy, err);
}

struct rescue {
	struct removal *removal;
	id_list *retired;
};

static int rescue_if_retired(void *context, const struct sighted_tag *tag,
			     struct layerfs_error *err)
{
	const struct rescue *rescue = context;
	struct survey *survey = &rescue->removal->survey;
	LOCK_SCOPE(&rescue->removal->lock);
	id_list *retired = rescue->retired;
	const struct layerfs_id *found = id_list_find(retired, &tag->inventory.snapshot);
	size_t place;
	int ret;

	if (tag->state < 0 || !found)
		return 0;
	place = (size_t)(found - retired->items);
	memmove(&retired->items[place], found + 1, (--retired->count - place) * sizeof(*found));
	ret = survey->remote->ops->commit(survey->remote, &tag->inventory, "", &survey->policy,
					  err);
	return MIN(ret, 0);
}

static int compare_entries(const void *a, const void *b)
{
	return strcmp(((const struct remote_entry *)a)->name,
		      ((const struct remote_entry *)b)->name);
}

static bool was_listed(const struct removal *removal, const struct remote_entry *tag)
{
	const struct remote_entry *before =
		removal->tags.count == 0 ? NULL
					 : bsearch(tag, removal->tags.items, removal->tags.count,
						   sizeof(*tag), compare_entries);

	return before && before->written_us == tag->written_us;
}

/* What a push has tagged meanwhile gets the tag of its ID back, and is taken from @retired. */
static int rescue_pushed(struct removal *removal, id_list *retired, struct layerfs_error *err)
{
	CLEANUP(array_freep) entry_list tags = { 0 };
	int ret = survey_list(&removal->survey, AREA_TAGS, &tags, err);
	uint64_t newest_us = 0;
	size_t count = 0;

	/* A list is not of one moment, so a tag is passed over only if both have it, as old. */
	array_sort(removal->tags.items, removal->tags.count, sizeof(struct remote_entry),
		   compare_entries);
	for (size_t i = 0; i < removal->tags.count; i++)
		newest_us = MAX(newest_us, removal->tags.items[i].written_us);
	for (size_t i = 0; i < tags.count; i++)
		if (tag_kind(tags.items[i].name, &(struct layerfs_id){ 0 }) == TAG_OF_USER &&
		    (tags.items[i].written_us >= newest_us || !was_listed(removal, &tags.items[i])))
			tags.items[count++] = tags.items[i];
	tags.count = count;
	return ret
		       ?: survey_tags(&removal->survey, &tags, rescue_if_retired,
				      &(struct rescue){ removal, retired }, err);
}

/* The tag of an ID goes last, so that what an interruption leaves can be listed and removed. */
static int retire(struct removal *removal, id_list *retired, struct layerfs_error *err)
{
	const bool is_real = !(removal->options->flags & LAYERFS_REMOTE_DRY_RUN);
	int ret = 0;

	for (size_t i = 0; is_real && ret == 0 && i < retired->count; i++)
		ret = mark_removed(&removal->survey, &retired->items[i], err);
	for (enum tag_kind kind = TAG_OF_SIGNATURE; is_real && kind != TAG_OF_USER; kind--) {
		for (size_t i = 0; ret == 0 && i < removal->tags.count; i++) {
			const char *tag = removal->tags.items[i].name;
			struct layerfs_id id;

			if (tag_kind(tag, &id) == kind && id_list_find(retired, &id))
				ret = survey_remove(&removal->survey, AREA_TAGS, tag, err);
		}
	}
	if (is_real && ret == 0 && retired->count > 0)
		ret = rescue_pushed(removal, retired, err);
	for (size_t i = 0; ret == 0 && i < retired->count; i++)
		report(removal, NULL, &retired->items[i]);
	return ret;
}

static int remove_chosen(struct removal *removal, struct layerfs_error *err)
{
	CLEANUP(array_freep) id_list retired = { 0 };
	int ret = find_retired(removal, &retired, err);

	for (size_t i = 0; ret == 0 && i < removal->tag_count; i++) {
		const struct target *target = &removal->targets.items[i];

		if (target->goes && !(removal->options->flags & LAYERFS_REMOTE_DRY_RUN))
			ret = remove_tag(removal, target, err);
		if (target->goes && ret == 0)
			report(removal, target->tag.text, target->has_id ? &target->id : NULL);
	}
	return ret ?: retire(removal, &retired, err);
}

int layerfs_remote_remove(const char *const *remotes, const struct layerfs_remote_options *options,
			  struct layerfs_error *err)
{
	CLEANUP(removal_destroy) struct removal removal = { .lock = PTHREAD_MUTEX_INITIALIZER };
	int ret = OPTIONS_CHECK(options, LAYERFS_TRANSFER_PLAIN_HTTP | LAYERFS_REMOTE_DRY_RUN, err);

	removal.options = options;
	if (ret == 0 && (!remotes[0] || (options->selector &&
					 (remotes[1] || selector_is_empty(options->selector)))))
		return error_set(
			err, -EINVAL,
			"name the snapshots to remove, or one remote and a label or an age");
	if (ret == 0)
		ret = survey_begin(&removal.survey, remotes[0], options, err);
	if (ret != 0)
		return ret;
	if (options->selector)
		ret = choose_selected(&removal, remotes[0], err);
	else
		ret = read_tags(&removal, err);
	for (; ret == 0 && !options->selector && *remotes; remotes++)
		ret = choose_named(&removal, *remotes, err);
	if (ret == 0)
		ret = remove_chosen(&removal, err);
	return ret < 0 ? error_context(err, ret, "%s", removal.survey.name.location) : 0;
}
