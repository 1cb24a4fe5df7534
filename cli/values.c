#include "cli/values.h"

#include <string.h>

#include "support/cleanup.h"
#include "support/text.h"

int check_tag(const char *tag, struct layerfs_error *err)
{
	return layerfs_tag_check(tag, err) < 0 ? BAD_USAGE : 0;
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
