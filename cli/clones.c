#include "cli/clones.h"

#include <layerfs/clone.h>

#include "cli/listing.h"

#define ROW "%-*s  %8s  %-7s  %s\n"

static int add_json(void *list, const struct layerfs_clone_info *clone, struct layerfs_error *err)
{
	(void)err;
	json_append(list,
		    json_pack("{so so sI sb sb so}", "name", json_text(clone->name), "snapshot",
			      json_id(clone->damage ? NULL : &clone->snapshot), "stored_bytes",
			      clone->stored_bytes, "in_use", clone->in_use, "temporary",
			      clone->is_temporary, "damage", json_text(clone->damage)));
	return 0;
}

static int print_row(void *rows, const struct layerfs_clone_info *clone, struct layerfs_error *err)
{
	const char *state = clone->damage ? "damaged" : clone->in_use ? "in use" : "idle";

	(void)err;
	if ((*(size_t *)rows)++ == 0)
		printf(ROW, shown_id_width(), "SNAPSHOT", "WRITTEN", "STATE", "CLONE");
	printf(ROW, shown_id_width(), clone->damage ? "?" : shown_id(&clone->snapshot).text,
	       size_text(clone->stored_bytes).text, state, clone->name);
	return 0;
}

int clones_print(const struct invocation *call, struct layerfs_store *store,
		 struct layerfs_error *err)
{
	size_t rows = 0;
	json_t *list;
	int ret;

	if (option_given(call, "tags") || option_given(call, "tree"))
		return usage_error(err, "--clones goes with neither --tags nor --tree");
	if (!call->json) {
		ret = layerfs_clone_list(store, print_row, &rows, err);
		if (ret == 0 && rows == 0)
			print_note(call, "no clones in %s; 'layerfs clone' makes one",
				   layerfs_store_path(store));
		return ret;
	}
	list = json_array();
	ret = layerfs_clone_list(store, add_json, &list, err);
	if (ret == 0)
		print_json(json_pack("{sO}", "clones", list));
	json_decref(list);
	return ret;
}
