/* Any lines as the words of a command line, which is parsed but not run. */
#include "cli/arguments.h"
#include "cli/values.h"
#include "tests/fuzz/fuzz.h"

#define MAX_WORDS 32

static void make_seeds(void)
{
	fuzz_seed_text("--store=s\nimport\n-\nvm\n--parent\nbase\n--add\nstate=a\n--add=b/c=d\n-q");
	fuzz_seed_text("/store\n/mnt\n-foro,threads=2\n--only\nvm");
	fuzz_seed_text("run\n--\nprogram\n--help");
	fuzz_seed_text("pull\n--timeout=30\n--lazy\nremote:tag\n1.5 GiB");
}

static void parse_values(const struct invocation *call)
{
	CLEANUP(added_files_free) added_files files = { 0 };
	struct layerfs_error err;
	uint64_t number;

	for (size_t i = 0; i < call->operand_count; i++)
		if (!fuzz_refused(parse_size(call->operands[i], &number, &err), &err))
			require(number <= INT64_MAX);
	if (call->command == command_find("pull"))
		fuzz_refused(parse_timeout(call, &number, &err), &err);
	if (call->command == command_find("import") && parse_added_files(call, &files, &err) == 0)
		for (size_t i = 0; i < files.count; i++)
			require(files.items[i].name[0] && files.items[i].name[0] != '/');
}

static bool run(const uint8_t *data, size_t len)
{
	CLEANUP(freep) char *text = fuzz_string(data, len);
	CLEANUP(invocation_free) struct invocation call = { 0 };
	char *argv[MAX_WORDS + 1] = { "layerfs" }, *rest = text;
	struct layerfs_error err;
	int argc = 1;

	while (argc < MAX_WORDS && rest)
		argv[argc++] = strsep(&rest, "\n");
	if (fuzz_refused(arguments_parse(argc, argv, &call, &err), &err) || !call.command)
		return false;
	require(!call.operands[call.operand_count]);
	if (!option_given(&call, "help") && !option_given(&call, "version"))
		require(call.operand_count >= call.command->min_operands &&
			call.operand_count <= call.command->max_operands);
	parse_values(&call);
	return true;
}

FUZZ_TARGET(command_line)
