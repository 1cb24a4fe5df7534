#include "layers/records/last_capture.h"

int last_capture_stage(struct staging *staging, const struct layerfs_id *snapshot,
		       const struct layerfs_id *chain, struct layerfs_error *err)
{
	char name[2 * ID_HEX_DIGITS + 2];

	snprintf(name, sizeof(name), "%s.%s", id_hex(snapshot).text, id_hex(chain).text);
	return staging_put(staging, AREA_CAPTURES, name, "", 0, err);
}

bool last_capture_parse(const char *name, struct layerfs_id *snapshot, struct layerfs_id *chain)
{
	return store_name_owner(name, snapshot) && name[ID_HEX_DIGITS] == '.' &&
	       id_from_hex(chain, name + ID_HEX_DIGITS + 1);
}

struct search {
	const struct layerfs_store *store;
	const struct layerfs_id *chain;
	struct layerfs_id last;
};

static bool is_of_chain(const struct search *search, const char *name, struct layerfs_id *snapshot)
{
	struct layerfs_id chain;

	return last_capture_parse(name, snapshot, &chain) && id_equal(&chain, search->chain);
}

static int forget_if_other(void *context, const char *name, struct layerfs_error *err)
{
	const struct search *search = context;
	struct layerfs_id snapshot;

	(void)err;
	if (is_of_chain(search, name, &snapshot) && !id_equal(&snapshot, &search->last))
		unlinkat(search->store->area_fds[AREA_CAPTURES], name, 0);
	return 0;
}

void last_capture_forget_others(const struct layerfs_store *store,
				const struct layerfs_id *snapshot, const struct layerfs_id *chain)
{
	store_each(store, AREA_CAPTURES, forget_if_other,
		   &(struct search){ store, chain, *snapshot }, NULL);
}

static int stop_if_found(void *context, const char *name, struct layerfs_error *err)
{
	struct search *search = context;

	(void)err;
	return is_of_chain(search, name, &search->last) &&
	       store_has(search->store, AREA_SNAPSHOTS, &search->last);
}

bool last_capture_find(const struct layerfs_store *store, const struct layerfs_id *chain,
		       struct layerfs_id *snapshot)
{
	struct search search = { .store = store, .chain = chain };
	const bool found = store_each(store, AREA_CAPTURES, stop_if_found, &search, NULL) > 0;

	*snapshot = search.last;
	return found;
}
