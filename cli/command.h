/*
 * A command is one file, commands/NAME.c, that defines `const struct command NAME_command`.
 * Parsing, --help, the man pages and the completions all follow from that description.
 */
#pragma once

#include <limits.h>

#include "support/array.h"
#include "support/error.h"

/* What a shell offers for an operand or for an option's value. */
enum completion {
	COMPLETE_NOTHING,
	COMPLETE_FILE,
	COMPLETE_DIRECTORY,
	COMPLETE_TAG,
	COMPLETE_COMPRESSION,
	COMPLETE_PID,
	COMPLETE_PROGRAM,
	COMPLETE_COMMAND,
};

struct command_option {
	const char *name;  /* without its dashes */
	const char *value; /* its placeholder, like "FILE"; NULL for a flag */
	const char *help;  /* a phrase in lower case, without a full stop */
	enum completion completes;
	char letter; /* of the short form, or 0 */
	bool repeats;
};

/* The headings of `layerfs --help`. */
enum command_group {
	GROUP_HIDDEN, /* for layerfs itself to call */
	GROUP_STORE,
	GROUP_INSPECT,
	GROUP_SERVE,
	GROUP_SHARE,
	GROUP_COUNT,
};

#define ANY_NUMBER UINT_MAX
#define COMPLETED_OPERANDS 2

/* What a command does where there is no store. */
enum missing_store {
	MISSING_STORE_FAILS,
	MISSING_STORE_IS_EMPTY,
	MISSING_STORE_IS_CREATED,
};

struct invocation;

struct command {
	const char *name;
	enum command_group group;
	const char *summary; /* a phrase in lower case, of at most 64 characters */
	const char *usage;   /* what follows the name; one line for each form */
	/* Paragraphs, parted by "\n", which get wrapped. One that starts with a blank does not. */
	const char *description;
	const char *example;		      /* lines of shell, of at most 76 characters */
	const struct command_option *options; /* ends with a zeroed entry; may be NULL */

	unsigned min_operands, max_operands;
	/* For the first operand and the second. With ANY_NUMBER, the first goes for all. */
	enum completion completes[COMPLETED_OPERANDS];
	bool runs_program; /* all from the first operand on is passed untouched */
	enum missing_store missing_store;

	/*
	 * Returns 0 or a negative errno, whose message main() prints unless it is empty. The exit
	 * status is 2 for BAD_USAGE, 3 for -EBADMSG and otherwise 1.
	 */
	int (*run)(const struct invocation *call, struct layerfs_error *err);
};

/* Below every negative errno. */
#define BAD_USAGE (-4096)
#define usage_error(err, ...) error_set(err, BAD_USAGE, __VA_ARGS__)

#define MAX_OPTIONS 32 /* of one command, with the global ones */

struct invocation {
	const struct command *command;
	int argc;
	char **argv;
	char **operands; /* ends with NULL */
	size_t operand_count;
	const char *store; /* --store, or STORE in the form of fstab; NULL for the default */
	bool json, quiet;
	ARRAY(const char *) values[MAX_OPTIONS]; /* by option; "" for a flag */
};

bool option_given(const struct invocation *call, const char *name);
/* NULL if it was not given. */
const char *option_value(const struct invocation *call, const char *name);
/* The values of an option that repeats, ending with NULL. NULL if it was not given. */
const char *const *option_values(const struct invocation *call, const char *name);
/* Value number @index of an option that repeats, or NULL just past the last. */
const char *option_value_at(const struct invocation *call, const char *name, size_t index);

/* Sorted by name, and ending with NULL. The build makes it from the names of the files. */
extern const struct command *const commands[];
extern const struct command_option global_options[];

/* NULL if there is none. */
const struct command *command_find(const char *name);
