#include "layers/records/last_capture.h"

#include <fcntl.h>

#define RECORD_BYTES (sizeof(struct record_name) - 1)
#define EARLIER ".earlier"
#define SHORTCUT "last"

static struct record_name name_of(const struct layerfs_id *owner, const char *rest)
{
	struct record_name name;

	snprintf(name.text, sizeof(name.text), "%s.%.64s", id_hex(owner).text, rest);
	return name;
}

static bool read_shortcut(int area, const char *name, struct record_name *record)
{
	record->text[RECORD_BYTES] = '\0';
	return readlinkat(area, name, record->text, RECORD_BYTES) == RECORD_BYTES;
}

int last_capture_stage(struct staging *staging, const struct layerfs_id *snapshot,
		       const struct layerfs_id *chain, struct layerfs_error *err)
{
	return staging_put(staging, AREA_CAPTURES, name_of(snapshot, id_hex(chain).text).text, "",
			   0, err);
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
	size_t found;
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

struct record_name last_capture_unlink(const struct layerfs_store *store,
				       const struct layerfs_id *chain)
{
	const int area = store->area_fds[AREA_CAPTURES];
	const struct record_name shortcut = name_of(chain, SHORTCUT);
	struct record_name before;
	const bool was_read = read_shortcut(area, shortcut.text, &before);

	return unlinkat(area, shortcut.text, 0) == 0 && was_read ? before
								 : (struct record_name){ "" };
}

void last_capture_link(const struct layerfs_store *store, const struct layerfs_id *snapshot,
		       const struct layerfs_id *chain, const struct record_name *before)
{
	const int area = store->area_fds[AREA_CAPTURES];
	const struct record_name shortcut = name_of(chain, SHORTCUT);
	struct search search = { store, chain, .last = *snapshot };

	if (symlinkat(name_of(snapshot, id_hex(chain).text).text, area, shortcut.text) < 0) {
		unlinkat(area, shortcut.text, 0); /* another capture was under way too */
	} else if (before->text[0]) {
		retire_if_other(&search, before->text, NULL);
		return;
	}
	store_each(store, AREA_CAPTURES, retire_if_other, &search, NULL);
}

static int note_if_last(void *context, const char *name, struct layerfs_error *err)
{
	struct search *search = context;
	struct layerfs_id snapshot;

	(void)err;
	if (is_of_chain(search, name, &snapshot) && !name[RECORD_BYTES] &&
	    store_has(search->store, AREA_SNAPSHOTS, &snapshot)) {
		search->last = snapshot;
		search->found++;
	}
	return 0;
}

bool last_capture_find(const struct layerfs_store *store, const struct layerfs_id *chain,
		       struct layerfs_id *snapshot)
{
	const int area = store->area_fds[AREA_CAPTURES];
	struct search search = { .store = store, .chain = chain };
	struct record_name record;

	if (read_shortcut(area, name_of(chain, SHORTCUT).text, &record))
		note_if_last(&search, record.text, NULL);
	else
		store_each(store, AREA_CAPTURES, note_if_last, &search, NULL);
	*snapshot = search.last;
	/* A crash can leave two, and nothing tells which is the later. */
	return search.found == 1;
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
