#include "layers/records/last_capture.h"

#define RECORD_BYTES (2 * ID_HEX_DIGITS + 1)
#define EARLIER ".earlier"

int last_capture_stage(struct staging *staging, const struct layerfs_id *snapshot,
		       const struct layerfs_id *chain, struct layerfs_error *err)
{
	char name[RECORD_BYTES + 1];

	snprintf(name, sizeof(name), "%s.%s", id_hex(snapshot).text, id_hex(chain).text);
	return staging_put(staging, AREA_CAPTURES, name, "", 0, err);
}

bool capture_record_parse(const char *name, struct layerfs_id *snapshot, struct layerfs_id *chain)
{
	return store_name_owner(name, snapshot) && name[ID_HEX_DIGITS] == '.' &&
	       hex_decode(chain->bytes, name + ID_HEX_DIGITS + 1, sizeof(chain->bytes));
}

struct search {
	const struct layerfs_store *store;
	const struct layerfs_id *chain;
	struct layerfs_id last;
	id_list *all;
};

static bool is_of_chain(const struct search *search, const char *name, struct layerfs_id *snapshot)
{
	struct layerfs_id chain;

	return capture_record_parse(name, snapshot, &chain) && id_equal(&chain, search->chain);
}

static int retire_if_other(void *context, const char *name, struct layerfs_error *err)
{
	const struct search *search = context;
	const int area = search->store->area_fds[AREA_CAPTURES];
	char earlier[RECORD_BYTES + sizeof(EARLIER)];
	struct layerfs_id snapshot;

	(void)err;
	if (!is_of_chain(search, name, &snapshot) || name[RECORD_BYTES] ||
	    id_equal(&snapshot, &search->last))
		return 0;
	snprintf(earlier, sizeof(earlier), "%s" EARLIER, name);
	renameat(area, name, area, earlier);
	return 0;
}

void last_capture_retire_others(const struct layerfs_store *store,
				const struct layerfs_id *snapshot, const struct layerfs_id *chain)
{
	store_each(store, AREA_CAPTURES, retire_if_other,
		   &(struct search){ store, chain, .last = *snapshot }, NULL);
}

static int stop_if_found(void *context, const char *name, struct layerfs_error *err)
{
	struct search *search = context;

	(void)err;
	return is_of_chain(search, name, &search->last) && !name[RECORD_BYTES] &&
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

static int list_if_of_chain(void *context, const char *name, struct layerfs_error *err)
{
	const struct search *search = context;
	struct layerfs_id snapshot;

	if (is_of_chain(search, name, &snapshot) && array_push(search->all, snapshot) < 0)
		return error_no_memory(err);
	return 0;
}

int chain_list_captures(const struct layerfs_store *store, const struct layerfs_id *chain,
			id_list *captures, struct layerfs_error *err)
{
	return store_each(store, AREA_CAPTURES, list_if_of_chain,
			  &(struct search){ store, chain, .all = captures }, err);
}
