#include "layers/records/confidential.h"

#include <fcntl.h>

#include "layers/records/kin.h"
#include "layers/records/last_capture.h"
#include "layers/store/lease.h"
#include "support/io.h"

#define CHAIN_PREFIX "vm." /* then the boot's ID, a dot and the chain's */
/*
 * No tag has this name. Its lock is shared from a look at the sources' marks until their heir
 * shows, and held alone to mark kin, so that none is made in between.
 */
#define MARKING ".confidential"

struct confidential_name confidential_name(const struct layerfs_id *snapshot)
{
	struct confidential_name name;

	snprintf(name.text, sizeof(name.text), "%s.confidential", id_hex(snapshot).text);
	return name;
}

/* In doubt, it has. */
static bool has_mark(const struct layerfs_store *store, const char *name)
{
	const int area = store->area_fds[AREA_SIGNATURES];
	struct stat st;

	return area >= 0 && (fstatat(area, name, &st, AT_SYMLINK_NOFOLLOW) == 0 || errno != ENOENT);
}

bool is_confidential(const struct layerfs_store *store, const struct layerfs_id *snapshot)
{
	return has_mark(store, confidential_name(snapshot).text);
}

static int stage_mark(struct staging *staging, const struct layerfs_id *snapshot,
		      struct layerfs_error *err)
{
	return staging_put(staging, AREA_SIGNATURES, confidential_name(snapshot).text,
			   CONFIDENTIAL_TEXT, strlen(CONFIDENTIAL_TEXT), err);
}

struct chain_marks {
	const struct layerfs_store *store;
	char start[64]; /* of the names in this boot */
};

static struct chain_marks chain_marks(const struct layerfs_store *store)
{
	struct chain_marks marks = { .store = store };
	CLEANUP(freep) char *boot = NULL;

	read_whole_file(AT_FDCWD, "/proc/sys/kernel/random/boot_id", KIB, &boot, NULL);
	snprintf(marks.start, sizeof(marks.start), CHAIN_PREFIX "%.36s", boot ?: "");
	return marks;
}

static int forget_if_past(void *context, const char *name, struct layerfs_error *err)
{
	const struct chain_marks *marks = context;

	(void)err;
	if (string_starts(name, CHAIN_PREFIX) && !string_starts(name, marks->start))
		unlinkat(marks->store->area_fds[AREA_SIGNATURES], name, 0);
	return 0;
}

static int mark_chain(void *context, const char *record, struct layerfs_error *err)
{
	const struct chain_marks *marks = context;
	struct layerfs_id snapshot, chain;
	char name[NAME_MAX];

	(void)err;
	if (!capture_record_parse(record, &snapshot, &chain) ||
	    !is_confidential(marks->store, &snapshot))
		return 0;
	snprintf(name, sizeof(name), "%s.%s", marks->start, id_hex(&chain).text);
	/* gc must go on, above all on a full disk. */
	if (mknodat(marks->store->area_fds[AREA_SIGNATURES], name, S_IFREG | 0600, 0) < 0 &&
	    errno != EEXIST)
		store_warn(marks->store, "cannot note that the VM of %s is confidential: %s",
			   id_hex(&snapshot).text, strerror(errno));
	return 0;
}

void confidential_mark_chains(const struct layerfs_store *store)
{
	struct chain_marks marks = chain_marks(store);

	store_each(store, AREA_SIGNATURES, forget_if_past, &marks, NULL);
	store_each(store, AREA_CAPTURES, mark_chain, &marks, NULL);
}

static bool chain_is_confidential(const struct layerfs_store *store, const struct layerfs_id *chain)
{
	char name[NAME_MAX];

	snprintf(name, sizeof(name), "%s.%s", chain_marks(store).start, id_hex(chain).text);
	return has_mark(store, name);
}

/* Returns the turn. */
static int stage_with_kin(const struct layerfs_store *store, struct staging *staging,
			  const struct hidden *hidden, struct layerfs_error *err)
{
	CLEANUP(lease_end_turnp) int turn = lease_lock_tag(store, MARKING, true, err);
	CLEANUP(array_freep) id_list kin = { 0 };
	int ret = turn < 0 ? turn : kin_find(store, hidden, &kin, err);

	for (size_t i = 0; ret == 0 && i < kin.count; i++)
		if (!is_confidential(store, &kin.items[i]))
			ret = stage_mark(staging, &kin.items[i], err);
	/* Its own comes last, since that says that its descendants have theirs. */
	return ret ?: stage_mark(staging, &hidden->snapshot->id, err) ?: TAKE_FD(turn);
}

static bool any_has(const struct layerfs_store *store, const id_list *ids, bool mark)
{
	for (size_t i = 0; i < ids->count; i++)
		if (is_confidential(store, &ids->items[i]) == mark)
			return true;
	return false;
}

int confidential_mark(struct layerfs_store *store, const struct manifest *snapshot,
		      const struct layerfs_id *base, const id_list *public,
		      struct layerfs_error *err)
{
	CLEANUP(staging_freep) struct staging *staging = NULL;
	CLEANUP(array_freep) ancestry ancestors = { 0 };
	CLEANUP(array_freep) id_list kin = { 0 };
	CLEANUP(lease_end_turnp) int turn = -1;
	const struct hidden hidden = { snapshot, &ancestors, public, base };
	const bool is_marked = is_confidential(store, &snapshot->id);
	int ret = ancestry_load(&ancestors, store, &snapshot->id, err);

	if (ret == 0 && is_marked && base)
		ret = kin_find(store, &hidden, &kin, err);
	if (ret < 0 || (is_marked && !any_has(store, &kin, false)))
		return ret;
	turn = staging_begin(store, &staging, err) ?: stage_with_kin(store, staging, &hidden, err);
	return turn < 0 ? turn : staging_publish(staging, err);
}

static int add_source(const struct layerfs_store *store, const struct layerfs_id *source,
		      id_list *sources, ancestry *ancestors, struct layerfs_error *err)
{
	return array_push(sources, *source) < 0 ? error_no_memory(err)
						: ancestry_take_over(ancestors, store, source, err);
}

/* The last capture descends from all the earlier, unless gc has taken it. */
static int add_captures(const struct layerfs_store *store, const struct layerfs_id *chain,
			id_list *sources, ancestry *ancestors, struct layerfs_error *err)
{
	struct layerfs_id last;
	const bool has_last = last_capture_find(store, chain, &last);
	int ret = has_last ? add_source(store, &last, sources, ancestors, err) : 0;

	if (ret < 0 || (has_last && store_has(store, AREA_SNAPSHOTS, &last)))
		return ret;
	return chain_list_captures(store, chain, sources, err);
}

int confidential_inherit(const struct layerfs_store *store, struct staging *staging,
			 const struct heir *heir, struct layerfs_error *err)
{
	const struct layerfs_id *id = &heir->snapshot->id;
	CLEANUP(lease_end_turnp) int turn = lease_lock_tag(store, MARKING, false, err);
	CLEANUP(array_freep) ancestry ancestors = { 0 };
	CLEANUP(array_freep) id_list sources = { 0 };
	/* A VM that is just as it was restored adds nothing to that snapshot. */
	const struct layerfs_id *chain = id_list_find(heir->sources, id) ? NULL : heir->chain;
	int ret = MIN(turn, 0);

	for (size_t i = 0; ret == 0 && i < heir->sources->count; i++)
		if (!id_equal(&heir->sources->items[i], id))
			ret = add_source(store, &heir->sources->items[i], &sources, &ancestors,
					 err);
	if (ret == 0 && chain)
		ret = add_captures(store, chain, &sources, &ancestors, err);
	if (ret == 0)
		ret = ancestry_add(&ancestors, &sources, err)
			      ?: ancestry_stage(&ancestors, store, staging, id, heir->lineage, err);
	if (ret < 0)
		return ret;
	/* In this order, since gc marks a chain before it deletes a capture. */
	if (!heir->is_confidential && !any_has(store, &sources, true) &&
	    !(chain && chain_is_confidential(store, chain)))
		return TAKE_FD(turn);
	if (store_has(store, AREA_SNAPSHOTS, id) ? is_confidential(store, id)
						 : !heir->is_confidential)
		return stage_mark(staging, id, err) ?: TAKE_FD(turn);
	/* It was here before, or comes from elsewhere, so it may have descendants already. */
	lease_end_turnp(&(int){ TAKE_FD(turn) });
	return stage_with_kin(
		store, staging,
		&(struct hidden){ heir->snapshot, &ancestors, .public = heir->public }, err);
}
