#include <string.h>

#include <layerfs/clone.h>

#include "cli/output.h"
#include "cli/remote.h"
#include "cli/store.h"
#include "cli/values.h"

/* A damaged tag can be removed too. */
static int check_exists(struct layerfs_store *store, const char *tag, struct layerfs_error *err)
{
	CLEANUP(layerfs_snapshot_closep) struct layerfs_snapshot *snapshot = NULL;
	int ret = layerfs_tag_get(store, tag, &(struct layerfs_id){ 0 }, err);

	if (ret == 0 || ret == -EBADMSG)
		return 0;
	if (layerfs_snapshot_open(store, tag, &snapshot, NULL) == 0 && !strpbrk(tag, " \t\r\n/"))
		return error_set(
			err, -ENOENT,
			"'%s' is an ID, and rm takes tags; 'layerfs gc' deletes a snapshot "
			"that has none",
			tag);
	return check_tag(tag, err) ?: ret;
}

static void note_removed(void *removed, const char *tag)
{
	json_append(removed, json_text(tag));
}

static int remove_named(struct layerfs_store *store, char **tags, json_t **removed,
			struct layerfs_error *err)
{
	int ret = 0;

	/* All are checked first, so that a mistyped one removes none. */
	for (char **tag = tags; ret == 0 && *tag; tag++)
		ret = check_exists(store, *tag, err);
	for (char **tag = tags; ret == 0 && *tag; tag++) {
		ret = layerfs_tag_remove(store, *tag, err);
		if (ret == 0)
			note_removed(removed, *tag);
		if (ret == -ENOENT) /* named twice */
			ret = 0;
	}
	return ret;
}

static int remove_clones(struct layerfs_store *store, char **names, json_t **removed,
			 struct layerfs_error *err)
{
	int ret = 0;

	for (char **name = names; ret == 0 && *name; name++) {
		ret = layerfs_clone_remove(store, *name, err);
		if (ret == 0)
			note_removed(removed, *name);
	}
	return ret;
}

static int run_rm(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = NULL;
	const bool selects = option_given(call, "label") || option_given(call, "older-than");
	const bool clones = option_given(call, "clone");
	json_auto_t *removed = json_array();
	struct layerfs_selector selector;
	int ret;

	if (!clones && is_remote(call->operands[0]))
		return remove_from_remote(call, err);
	if (!selects && call->operand_count == 0)
		return usage_error(err, "rm: missing argument");
	if (selects && clones)
		return usage_error(err, "clones have neither labels nor an age");
	if (selects && call->operand_count > 0)
		return usage_error(err, "rm takes tags or selects them, not both: '%s'",
				   call->operands[0]);
	ret = parse_selector(call, &selector, err) ?: open_store(call, &store, err);
	if (ret == 0)
		ret = selects ? layerfs_tag_remove_selected(store, &selector, note_removed,
							    &removed, err)
			      : (clones ? remove_clones : remove_named)(store, call->operands,
									&removed, err);
	interruptible_end();
	if (call->json && (ret == 0 || json_array_size(removed) > 0))
		print_json(json_pack("{sO}", "removed", removed));
	else if (selects && ret == 0)
		print_note(call, "removed %s", counted(json_array_size(removed), "tag").text);
	return ret;
}

static const struct command_option options[] = {
	SELECTOR_OPTIONS,
	REMOTE_OPTIONS,
	{ .name = "clone", .help = "delete clones and their writes, unless they are in use" },
	{ 0 },
};

const struct command rm_command = {
	.name = "rm",
	.group = GROUP_STORE,
	.summary = "remove tags or clones",
	.usage = "TAG...\n[--label KEY=VALUE]... [--older-than DURATION] "
		 "[REMOTE]\nREMOTE:TAG...\n--clone NAME...",
	.description = "Removes each TAG, or none if one of them does not exist. Their snapshots "
		       "stay, under their IDs, until 'layerfs gc'.\n"
		       "With --label or --older-than it removes the tags that meet them all, which "
		       "'layerfs ls' "
		       "lists with the same options.\n"
		       "On a remote, a snapshot that loses its last tag is retired, and hosts that "
		       "read it lazily lose it at the next gc there. One whose tag has moved on "
		       "stays until it is removed as REMOTE@ID.\n" REMOTE_OPERAND_DESCRIPTION,
	.example = "layerfs rm warm && layerfs gc",
	.options = options,
	.max_operands = ANY_NUMBER,
	.completes = { COMPLETE_TAG },
	.run = run_rm,
};
