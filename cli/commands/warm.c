#include <layerfs/mount.h>

#include "cli/output.h"
#include "cli/store.h"

/* A shell leaves a slash after a tag that it has completed as a directory. */
static bool is_path(const char *operand)
{
	const char *slash = strchr(operand, '/');

	return slash && (slash[1] || access(operand, F_OK) == 0);
}

static int run_warm(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(opened_close) struct opened opened = { 0 };
	const char *name = call->operands[0];
	struct layerfs_warm_options options = {
		.flags = (option_given(call, "composed") ? LAYERFS_WARM_COMPOSED : 0) |
			 (option_given(call, "all") ? LAYERFS_WARM_ALL : 0),
	};
	uint64_t bytes = 0;
	int ret = interruptible_begin(call, &options.progress, err);

	if (ret == 0 && is_path(name))
		ret = layerfs_warm_path(name, &options, &bytes, err);
	else if (ret == 0)
		ret = open_snapshot(call, name, &opened, err)
			      ?: layerfs_warm(opened.snapshot, &options, &bytes, err);
	if (ret == -ENOENT && opened.snapshot)
		return error_set(err, ret, "no mount shows '%s': run 'layerfs mount' first", name);
	if (ret < 0)
		return ret;
	interruptible_end();
	if (call->json)
		print_json(json_pack("{sI}", "bytes", bytes));
	else if (!call->quiet)
		printf("%s warm\n", size_text(bytes).text);
	return 0;
}

const struct command warm_command = {
	.name = "warm",
	.group = GROUP_SERVE,
	.summary = "fill the page cache ahead of a burst of clones",
	.usage = "[--composed] [--all] SNAPSHOT|PATH",
	.description =
		"Reads the working set of each file of SNAPSHOT, or all of a file "
		"that has none, in every mount that shows it. A PATH under one mount, of a "
		"snapshot or of one of its files, warms only that. It is safe beside running "
		"VMs.",
	.example = "layerfs warm web\n"
		   "layerfs warm --composed /mnt/vms/tags/web/memory",
	.options =
		(const struct command_option[]){
			{ .name = "composed",
			  .help = "for 'layerfs run' and the library, which map layers" },
			{ .name = "all", .help = "every page, and not only the working set" },
			{ 0 },
		},
	.min_operands = 1,
	.max_operands = 1,
	.completes = { COMPLETE_TAG },
	.run = run_warm,
};
