#include "cli/output.h"
#include "cli/store.h"
#include "cli/values.h"

static int parse_options(const struct invocation *call, added_files *files,
			 struct layerfs_import_options *options, struct layerfs_error *err)
{
	int ret = parse_added_files(call, files, err);

	if (ret < 0)
		return ret;
	*options = (struct layerfs_import_options){
		.parent = option_value(call, "parent"),
		.name = option_value(call, "as"),
		.files = files->items,
		.file_count = files->count,
		.flags = (option_given(call, "diff") ? LAYERFS_IMPORT_DIFF : 0) |
			 (option_given(call, "dedup") ? LAYERFS_IMPORT_DEDUP : 0) |
			 (option_given(call, "image") ? LAYERFS_IMPORT_IMAGE : 0) |
			 (option_given(call, "resize") ? LAYERFS_IMPORT_RESIZE : 0) |
			 (option_given(call, "raw") ? LAYERFS_IMPORT_RAW : 0),
	};
	if (options->name && layerfs_file_name_check(options->name, err) < 0)
		return error_context(err, BAD_USAGE, "--as");
	if (!options->parent && option_given(call, "diff"))
		return usage_error(err,
				   "--diff needs --parent SNAPSHOT, for its holes to inherit from");
	return parse_compression(option_value(call, "compress"), &options->compression, err);
}

static int run_import(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(added_files_free) added_files files = { 0 };
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = NULL;
	const char *source = call->operands[0], *tag = call->operands[1];
	struct layerfs_import_options options;
	struct layerfs_id id;
	struct parsed_tagging tagging;
	int ret = parse_tagging(call, tag, &tagging, err);

	if (ret == 0 && strcmp(source, "-") == 0 && isatty(STDIN_FILENO))
		ret = usage_error(err,
				  "standard input is a terminal; pipe an image in, or name a file");
	if (ret == 0)
		ret = parse_options(call, &files, &options, err);
	options.tagging = &tagging.options;
	if (ret == 0)
		ret = open_fetching_store(call, &store, err);
	if (ret == 0)
		ret = layerfs_import(store, source, tag, &options, &id, err);
	if (ret == 0)
		print_snapshot_id(call, &id);
	return ret;
}

static const struct command_option import_options[] = {
	{ .name = "parent",
	  .value = "SNAPSHOT",
	  .help = "store only the pages that differ from SNAPSHOT",
	  .completes = COMPLETE_TAG },
	{ .name = "diff",
	  .help = "SOURCE is a sparse diff: its holes inherit from the parent, and its written "
		  "bytes, zeros too, replace" },
	{ .name = "resize",
	  .help = "allow a pipe that is empty or shorter than the parent's file, or a diff of "
		  "another length" },
	{ .name = "dedup",
	  .help = "store no changed page that exists anywhere in the parent's bottom layer" },
	COMPRESS_OPTION,
	{ .name = "as", .value = "NAME", .help = "call the file NAME instead of memory" },
	ADD_OPTION,
	{ .name = "raw", .help = "take the bytes as they are, whatever they look like" },
	{ .name = "image",
	  .help = "also record the Terrapin tree of each flat file, so that a mount serves it "
		  "under images/" },
	TAGGING_OPTIONS,
	FETCH_TIMEOUT_OPTION,
	{ 0 },
};

const struct command import_command = {
	.name = "import",
	.group = GROUP_STORE,
	.summary = "store a memory image or a directory as a snapshot",
	.usage = "SOURCE TAG [OPTION]...",
	.description =
		"Stores SOURCE as a snapshot, points TAG at it and prints its ID. The snapshot is "
		"durable by then; after a failure no tag has moved, and nothing is left that gc "
		"would not clear.\n"
		"SOURCE is a file, a block device, a directory tree, or - for standard input. A "
		"zstd-compressed image is decompressed. Other compressed files, archives, disk "
		"images like qcow2, "
		"migration streams and cores are refused as memory, since no VMM can map them.\n"
		"A pipe that is empty, or shorter than the parent's file, is refused: its writer "
		"may have died.\n"
		"Importing the good bytes again, over the same parent, repairs a damaged layer.",
	.example = "layerfs import guest.mem base --add state=guest.state\n"
		   "layerfs import later.mem warm --parent base --add state=later.state",
	.options = import_options,
	.min_operands = 2,
	.max_operands = 2,
	.completes = { COMPLETE_FILE, COMPLETE_TAG },
	.missing_store = MISSING_STORE_IS_CREATED,
	.run = run_import,
};
