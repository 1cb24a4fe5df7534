#include "cli/remote.h"

#include <signal.h>

#include "cli/interrupt.h"
#include "cli/output.h"
#include "cli/values.h"

bool is_remote(const char *operand)
{
	return operand && (strstr(operand, "://") || string_starts(operand, "oci:") ||
			   string_starts(operand, "/") || string_starts(operand, "./"));
}

static int begin_remote_call(const struct invocation *call, struct layerfs_remote_options *options,
			     struct layerfs_error *err)
{
	for (char **operand = call->operands; *operand; operand++) {
		if (!is_remote(*operand))
			return usage_error(
				err, "'%s' is no remote; a directory is written ./DIR or /DIR",
				*operand);
		if (check_remote(*operand, NULL, err) < 0)
			return BAD_USAGE;
	}
	options->warn = print_warning;
	options->secret = option_value(call, "secret");
	options->flags |= option_given(call, "plain-http") ? LAYERFS_TRANSFER_PLAIN_HTTP : 0;
	return parse_timeout(call, &options->timeout_ms, err)
		       ?: interruptible_begin(call, &options->progress, err);
}

static int invalid_is_usage(int ret)
{
	return ret == -EINVAL ? BAD_USAGE : ret;
}

int open_remote(const struct invocation *call, uint64_t flags, struct layerfs_store **store,
		char snapshot[LAYERFS_ID_TEXT_SIZE], struct layerfs_error *err)
{
	struct layerfs_remote_options options = { .flags = flags };
	struct layerfs_id id;
	int ret;

	if (call->operand_count > 1)
		return usage_error(err, "%s takes one remote at a time", call->command->name);
	/* So that the store is closed, and its files go, even if the reader of a pipe has left. */
	signal(SIGPIPE, SIG_IGN);
	ret = begin_remote_call(call, &options, err)
		      ?: layerfs_remote_open(call->operands[0], &options, store,
					     snapshot ? &id : NULL, err);
	if (ret == 0 && snapshot)
		memcpy(snapshot, id_text(&id).text, LAYERFS_ID_TEXT_SIZE);
	return invalid_is_usage(ret);
}

struct removed {
	json_t *tags, *retired;
};

static void note_removed(void *context, const char *tag, const struct layerfs_id *id)
{
	struct removed *removed = context;

	if (tag)
		json_append(&removed->tags, json_text(tag));
	else
		json_append(&removed->retired, json_id(id));
}

int remove_from_remote(const struct invocation *call, struct layerfs_error *err)
{
	const bool selects = option_given(call, "label") || option_given(call, "older-than");
	struct removed removed = { json_array(), json_array() };
	struct layerfs_selector selector;
	struct layerfs_remote_options options = { .context = &removed,
						  .removed = note_removed,
						  .selector = selects ? &selector : NULL };
	int ret = parse_selector(call, &selector, err) ?: begin_remote_call(call, &options, err);

	if (ret == 0)
		ret = layerfs_remote_remove((const char *const *)call->operands, &options, err);
	interruptible_end();
	if (call->json && (ret == 0 || json_array_size(removed.tags) > 0))
		print_json(
			json_pack("{sO sO}", "removed", removed.tags, "retired", removed.retired));
	else if (ret == 0)
		print_note(call, "removed %s, and retired %s",
			   counted(json_array_size(removed.tags), "tag").text,
			   counted(json_array_size(removed.retired), "snapshot").text);
	json_decref(removed.tags);
	json_decref(removed.retired);
	return invalid_is_usage(ret);
}

int collect_remote(const struct invocation *call, bool dry_run, struct layerfs_gc_report *report,
		   struct layerfs_error *err)
{
	struct layerfs_remote_options options = { .flags = dry_run ? LAYERFS_REMOTE_DRY_RUN : 0 };
	const char *grace = option_value(call, "grace");
	int ret;

	if (grace && strcmp(grace, "0") != 0 && !duration_parse(grace, &options.grace_us))
		return usage_error(err, "'%s' is not a duration; give one like 90s, 30m, 12h or 7d",
				   grace);
	options.flags |= grace && options.grace_us == 0 ? LAYERFS_REMOTE_NO_GRACE : 0;
	ret = begin_remote_call(call, &options, err)
		      ?: layerfs_remote_gc(call->operands[0], &options, report, err);
	if (ret == 0 && string_starts(call->operands[0], "oci://"))
		print_note(call,
			   "a registry frees layers itself, once it deletes untagged manifests "
			   "('registry garbage-collect --delete-untagged')");
	return invalid_is_usage(ret);
}
