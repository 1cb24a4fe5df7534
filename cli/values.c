#include "cli/values.h"

#include <string.h>
#include <strings.h>

#include <layerfs/verify.h>

#include "support/cleanup.h"
#include "support/text.h"

int check_tag(const char *tag, struct layerfs_error *err)
{
	return layerfs_tag_check(tag, err) < 0 ? BAD_USAGE : 0;
}

int parse_tagging(const struct invocation *call, const char *tag, struct parsed_tagging *tagging,
		  struct layerfs_error *err)
{
	const char *expected = option_value(call, "if-tag");

	tagging->options = (struct layerfs_tag_options){ .labels = option_values(call, "label") };
	if (expected && strcasecmp(expected, "none") == 0)
		tagging->options.flags = LAYERFS_TAG_IF_NONE;
	else if (expected && layerfs_id_parse(expected, &tagging->expected, NULL) == 0)
		tagging->options.if_tag = &tagging->expected;
	else if (expected)
		return usage_error(err, "--if-tag takes a whole ID or 'none', not '%s'", expected);
	return layerfs_tag_options_check(&tagging->options, err) < 0 ? BAD_USAGE
								     : check_tag(tag, err);
}

int parse_selector(const struct invocation *call, struct layerfs_selector *selector,
		   struct layerfs_error *err)
{
	const char *age = option_value(call, "older-than");

	*selector = (struct layerfs_selector){ .labels = option_values(call, "label") };
	for (const char *const *label = selector->labels; label && *label; label++)
		if (layerfs_label_check(*label, err) < 0)
			return BAD_USAGE;
	if (age && !duration_parse(age, &selector->older_than_us))
		return usage_error(err, "'%s' is not a duration; give one like 90s, 30m, 12h or 7d",
				   age);
	if (age && selector->older_than_us == 0)
		selector->older_than_us = 1;
	return 0;
}

int parse_compression(const char *text, struct layerfs_compression *compression,
		      struct layerfs_error *err)
{
	return layerfs_compression_parse(text ? text : "zstd", compression, err) < 0 ? BAD_USAGE
										     : 0;
}

int parse_size(const char *text, uint64_t *bytes, struct layerfs_error *err)
{
	if (!size_parse(text, bytes))
		return usage_error(err, "'%s' is not a size; give one like 500M or 1.5G", text);
	return 0;
}

int parse_timeout(const struct invocation *call, uint64_t *ms, struct layerfs_error *err)
{
	const char *text = option_value(call, "timeout");
	uint64_t seconds;

	if (!text)
		return 0;
	if (!decimal_parse(text, strlen(text), &seconds) || seconds > UINT32_MAX)
		return usage_error(err, "--timeout takes a number of seconds, not '%s'", text);
	*ms = seconds * 1000 ?: LAYERFS_NO_TIMEOUT;
	return 0;
}

static int add_file(const char *text, added_files *files, struct layerfs_error *err)
{
	const char *equals = strchr(text, '=');
	CLEANUP(freep) char *name = NULL;

	if (!equals || equals == text || !equals[1])
		return usage_error(err, "--add takes NAME=FILE, not '%s'", text);
	name = strndup(text, (size_t)(equals - text));
	if (!name || array_reserve(files, 1) < 0)
		return error_no_memory(err); // NOLINT(clang-analyzer-unix.Malloc)
	if (layerfs_file_name_check(name, err) < 0)
		return error_context(err, BAD_USAGE, "--add"); // NOLINT(clang-analyzer-unix.Malloc)
	files->items[files->count++] = (struct layerfs_import_file){ TAKE_PTR(name), equals + 1 };
	return 0;
}

int parse_added_files(const struct invocation *call, added_files *files, struct layerfs_error *err)
{
	const char *text;
	int ret = 0;

	for (size_t i = 0; ret == 0 && (text = option_value_at(call, "add", i)); i++)
		ret = add_file(text, files, err);
	return ret;
}

void added_files_free(added_files *files)
{
	for (size_t i = 0; i < files->count; i++)
		free((char *)files->items[i].name);
	free(files->items);
}
