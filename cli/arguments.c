#include "cli/arguments.h"

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "support/guess.h"

const struct command_option global_options[] = {
	{ .name = "store",
	  .value = "DIR",
	  .help = "the store; by default $LAYERFS_STORE, else /var/lib/layerfs for root and "
		  "$XDG_DATA_HOME/layerfs for others",
	  .completes = COMPLETE_DIRECTORY },
	{ .name = "json", .help = "print the result as JSON" },
	{ .name = "quiet", .letter = 'q', .help = "print only results, warnings and errors" },
	{ .name = "help", .letter = 'h', .help = "print help" },
	{ .name = "version", .letter = 'V', .help = "print the version, store format and hasher" },
	{ 0 },
};

const struct command *command_find(const char *name)
{
	for (const struct command *const *command = commands; *command; command++)
		if (strcmp((*command)->name, name) == 0)
			return *command;
	return NULL;
}

/* The command's own options, then the global ones; NULL past the last. */
static const struct command_option *option_at(const struct command *command, size_t index)
{
	const struct command_option *own = command ? command->options : NULL;

	for (; own && own->name; own++)
		if (index-- == 0)
			return own;
	return global_options[index].name ? &global_options[index] : NULL;
}

const char *const *option_values(const struct invocation *call, const char *name)
{
	const struct command_option *option;

	for (size_t i = 0; (option = option_at(call->command, i)); i++)
		if (strcmp(option->name, name) == 0)
			return call->values[i].items;
	return NULL;
}

bool option_given(const struct invocation *call, const char *name)
{
	return option_values(call, name) != NULL;
}

const char *option_value_at(const struct invocation *call, const char *name, size_t index)
{
	const char *const *values = option_values(call, name);

	return values ? values[index] : NULL;
}

const char *option_value(const struct invocation *call, const char *name)
{
	return option_value_at(call, name, 0);
}

static void forget_options(struct invocation *call)
{
	for (size_t i = 0; i < MAX_OPTIONS; i++)
		free(call->values[i].items);
	memset(call->values, 0, sizeof(call->values));
}

/* What other tools call these commands. */
static const struct {
	const char *theirs, *ours;
} synonyms[] = { { "check", "verify" }, { "delete", "rm" },	   { "info", "show" },
		 { "inspect", "show" }, { "list", "ls" },	   { "prune", "gc" },
		 { "remove", "rm" },	{ "version", "--version" } };

int unknown_command(const char *name, struct layerfs_error *err)
{
	struct guess guess = { .typed = name };

	for (size_t i = 0; i < ARRAY_SIZE(synonyms); i++)
		if (strcmp(name, synonyms[i].theirs) == 0)
			guess.best = synonyms[i].ours;
	for (const struct command *const *command = commands; *command; command++)
		if ((*command)->group != GROUP_HIDDEN)
			guess_consider(&guess, (*command)->name);
	if (guess.best)
		return usage_error(err, "unknown command '%s'; did you mean '%s'?", name,
				   guess.best);
	return usage_error(err, "unknown command '%s'", name);
}

static int unknown_option(const struct command *command, const char *word,
			  struct layerfs_error *err)
{
	const struct command_option *option;
	const char *name = word + strspn(word, "-");
	char typed[64];
	struct guess guess = { .typed = typed };

	snprintf(typed, sizeof(typed), "%.*s", (int)strcspn(name, "="), name);
	for (size_t i = 0; (option = option_at(command, i)); i++)
		guess_consider(&guess, option->name);
	if (guess.best)
		return usage_error(err, "unknown option '%s'; did you mean '--%s'?", word,
				   guess.best);
	return usage_error(err, "unknown option '%s'", word);
}

static int add_option(struct invocation *call, size_t index, const char *value,
		      struct layerfs_error *err)
{
	const struct command_option *option = option_at(call->command, index);
	const char *earlier = option_value(call, option->name);

	if (option->value && !value[0])
		return usage_error(err, "--%s needs a value: --%s %s", option->name, option->name,
				   option->value);
	if (earlier && !option->repeats && strcmp(earlier, value) != 0)
		return usage_error(err, "--%s is given twice, as '%s' and as '%s'", option->name,
				   earlier, value);
	if (array_push(&call->values[index], value) < 0 ||
	    array_push(&call->values[index], NULL) < 0)
		return error_no_memory(err);
	call->values[index].count--;
	return 0;
}

/* An option's key is its letter, or a number past all letters. */
struct getopt_tables {
	struct option longs[MAX_OPTIONS + 1];
	char letters[sizeof("-:") + sizeof("x:") * MAX_OPTIONS];
};

static struct getopt_tables getopt_tables(const struct command *command)
{
	struct getopt_tables tables = { .letters = "-:" };
	const struct command_option *option;

	for (size_t i = 0; i < MAX_OPTIONS && (option = option_at(command, i)); i++) {
		tables.longs[i] = (struct option){ option->name, option->value != NULL, NULL,
						   option->letter ?: UCHAR_MAX + 1 + (int)i };
		if (option->letter)
			sprintf(strchr(tables.letters, '\0'), "%c%s", option->letter,
				option->value ? ":" : "");
	}
	return tables;
}

/* What getopt_long() made of @word. An abbreviation is refused: a later option could break it. */
static int take_option(struct invocation *call, const struct option *longs, int key,
		       const char *word, struct layerfs_error *err)
{
	const struct command_option *option;
	size_t i = 0;

	while (longs[i].name && longs[i].val != (key == '?' || key == ':' ? optopt : key))
		i++;
	option = option_at(call->command, i);
	if (!option || (word[1] == '-' && strcspn(word + 2, "=") != strlen(option->name)))
		return unknown_option(call->command, word, err);
	if (key == '?')
		return usage_error(err, "--%s takes no value", option->name);
	return add_option(call, i, optarg ?: "", err);
}

/* Sorts the words as @command would. Its own name ends up as the first operand. */
static int parse_as(const struct command *command, struct invocation *call,
		    struct layerfs_error *err)
{
	const struct getopt_tables tables = getopt_tables(command);
	int ret = 0;

	call->command = command;
	call->operand_count = 0;
	forget_options(call);
	optind = 0;
	while (ret == 0 && !(command && command->runs_program && call->operand_count > 1)) {
		const char *word = call->argv[MAX(optind, 1)];
		int key = getopt_long(call->argc, call->argv, tables.letters, tables.longs, NULL);

		if (key == -1)
			break;
		if (key == 1)
			call->operands[call->operand_count++] = optarg;
		else
			ret = take_option(call, tables.longs, key, word, err);
	}
	while (ret == 0 && optind < call->argc)
		call->operands[call->operand_count++] = call->argv[optind++];
	call->operands[call->operand_count] = NULL;
	return ret;
}

static char *shift_operand(struct invocation *call)
{
	char *first = call->operands[0];

	memmove(call->operands, call->operands + 1, call->operand_count-- * sizeof(first));
	return first;
}

static bool looks_like_store(const char *word)
{
	struct stat st;

	return strchr(word, '/') || (stat(word, &st) == 0 && S_ISDIR(st.st_mode));
}

/*
 * Options may come before the command, and only the command knows which of them take a value. So
 * the command is the one that, reading the line its own way, finds its name first.
 */
static int parse_line(struct invocation *call, struct layerfs_error *err)
{
	int ret;

	for (const struct command *const *command = commands; *command; command++) {
		ret = parse_as(*command, call, err);
		if (call->operand_count > 0 && strcmp(call->operands[0], (*command)->name) == 0) {
			shift_operand(call);
			return ret;
		}
	}

	/* layerfs STORE MNT [-o OPTIONS], as mount.fuse calls it. */
	ret = parse_as(command_find("mount"), call, err);
	if (call->operand_count == 2 && looks_like_store(call->operands[0])) {
		call->store = shift_operand(call);
		return ret;
	}

	ret = parse_as(NULL, call, err);
	return call->operand_count > 0 ? unknown_command(call->operands[0], err) : ret;
}

static int count_operands(const struct invocation *call, struct layerfs_error *err)
{
	const struct command *command = call->command;

	if (call->operand_count < command->min_operands)
		return usage_error(err, "%s: missing argument", command->name);
	if (call->operand_count > command->max_operands)
		return usage_error(err, "%s: unexpected argument '%s'", command->name,
				   call->operands[command->max_operands]);
	return 0;
}

/* For a line that could not be read to its end. */
static bool asks_for_json(char **words)
{
	for (; *words && strcmp(*words, "--") != 0; words++)
		if (strcmp(*words, "--json") == 0)
			return true;
	return false;
}

int arguments_parse(int argc, char **argv, struct invocation *call, struct layerfs_error *err)
{
	int ret;

	if (argc == 0)
		return usage_error(err, "started without a program name");
	call->argc = argc;
	call->argv = argv;
	call->operands = calloc((size_t)argc, sizeof(*call->operands));
	if (!call->operands)
		return error_no_memory(err);
	ret = parse_line(call, err);
	call->json = ret < 0 ? asks_for_json(argv + 1) : option_given(call, "json");
	if (ret < 0)
		return ret;

	if (!call->store)
		call->store = option_value(call, "store");
	call->quiet = option_given(call, "quiet");
	if (!call->command || option_given(call, "help") || option_given(call, "version"))
		return 0;
	return count_operands(call, err);
}

void invocation_free(struct invocation *call)
{
	free(call->operands);
	forget_options(call);
}
