/*
 * QEMU's command line, as options that can be read, changed and dropped. A lack of memory shows
 * only in command_line_words().
 */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#include "support/array.h"
#include "support/macros.h"

#define WHOLE_VALUE "" /* the one key of a value that is no list */

struct qemu_option {
	const char *name;   /* without its dashes; "hda" for a bare image, "" for the program */
	char *const *words; /* as it was given; NULL if it was added */
	size_t word_count;
	json_t *fields; /* of its value, as texts, with dots in the keys of nested ones */
	bool is_changed, is_dropped;
};

/* Zeroed, it is empty. */
struct command_line {
	ARRAY(struct qemu_option) options;
	bool lacks_memory;
};

#define FOR_EACH_OPTION(option, line, wanted)                                                      \
	for (struct qemu_option * (option) = command_line_next(line, NULL, wanted); option;        \
	     (option) = command_line_next(line, option, wanted))

/* @argv must outlive @line. It may begin with a program that runs QEMU, such as taskset. */
void command_line_parse(struct command_line *line, char *const *argv);
void command_line_free(struct command_line *line);
/* Returns 0 or -ENOMEM. The caller frees @argv, which holds its words too. */
int command_line_words(const struct command_line *line, char ***argv);

/* The next after @option, or the first after NULL, that has the @name; any, if that is NULL. */
struct qemu_option *command_line_next(const struct command_line *line,
				      const struct qemu_option *option, const char *name);
/* The last value that an option @name gives to @key; "" if there is none. */
const char *command_line_field(const struct command_line *line, const char *name, const char *key);
/* The option @name whose @key has the @value, or NULL. */
struct qemu_option *command_line_find(const struct command_line *line, const char *name,
				      const char *key, const char *value);
/* Appends an option, and takes its @fields. Pointers to options do not survive it. */
void command_line_add(struct command_line *line, const char *name, json_t *fields);
void command_line_drop(struct command_line *line, const char *name);

/* "" if it has none. */
const char *option_field(const struct qemu_option *option, const char *key);
bool option_is_on(const struct qemu_option *option, const char *key);
void option_set(struct command_line *line, struct qemu_option *option, const char *key,
		const char *value);
/* Removes the fields that match none of the shell @patterns, which end with NULL. */
void option_keep_only(struct qemu_option *option, const char *const *patterns);
