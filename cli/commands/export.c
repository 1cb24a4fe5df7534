#include <string.h>

#include "cli/store.h"
#include "support/address.h"

static const char *only_file(const struct layerfs_snapshot *snapshot)
{
	return layerfs_snapshot_file_name(snapshot, 1) ? NULL
						       : layerfs_snapshot_file_name(snapshot, 0);
}

static int export_to_stdout(struct layerfs_snapshot *snapshot, const char *name, const char *file,
			    struct layerfs_error *err)
{
	if (!*file)
		file = only_file(snapshot);
	if (!file)
		return usage_error(err, "standard output takes one file; name it, as in %s/%s",
				   name,
				   layerfs_snapshot_file_name(snapshot, 0) ?: LAYERFS_MEMORY_FILE);
	if (isatty(STDOUT_FILENO))
		return usage_error(err,
				   "standard output is a terminal; redirect it, or name a file");
	let_signals_kill();
	return layerfs_export_fd(snapshot, file, STDOUT_FILENO, err);
}

/* Cuts "SNAPSHOT/FILE" down to SNAPSHOT, and returns FILE, which may be empty. */
static const char *split_source(char *source)
{
	char *file = strchrnul(source, '/');

	for (char *end = strchr(file, '\0'); end > file && end[-1] == '/';)
		*--end = '\0';
	while (*file == '/')
		*file++ = '\0';
	return file;
}

static int run_export(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(opened_close) struct opened opened = { 0 };
	const char *destination = call->operands[1];
	CLEANUP(freep) char *name = strdup(call->operands[0]);
	struct address remote;
	const char *file;
	int ret;

	if (!name)
		return error_no_memory(err);
	if (address_has_scheme(destination, &remote))
		/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
		return usage_error(err,
				   "export writes local files; did you mean 'layerfs push' to %s?",
				   remote.url);
	file = split_source(name);
	ret = open_snapshot(call, name, &opened, err);
	if (ret < 0)
		/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
		return ret;
	if (strcmp(destination, "-") == 0)
		return export_to_stdout(opened.snapshot, name, file, err);
	return layerfs_export(opened.snapshot, *file ? file : NULL, destination, err);
}

const struct command export_command = {
	.name = "export",
	.group = GROUP_STORE,
	.summary = "write a snapshot's files out, checked and sparse",
	.usage = "SNAPSHOT DIR\nSNAPSHOT/FILE DEST",
	.description =
		"Writes all files of SNAPSHOT into DIR, which must be new or empty, or one FILE to "
		"DEST, where - is standard output. Every page is checked before it is written, and "
		"zero pages become holes where the destination can have them.\n"
		"Guest memory holds secrets, so files get mode 0600 and new directories 0700. A "
		"file at "
		"DEST is replaced only once the new one is whole.",
	.example = "layerfs export warm restored/\n"
		   "layerfs export warm/memory - | zstd >warm.mem.zst",
	.options = (const struct command_option[]){ FETCH_TIMEOUT_OPTION, { 0 } },
	.min_operands = 2,
	.max_operands = 2,
	.completes = { COMPLETE_TAG, COMPLETE_FILE },
	.run = run_export,
};
