/* --help, from the descriptions of the commands. */
#pragma once

#include <stdio.h>
#include <string.h>

#include "cli/command.h"

extern const char *const group_titles[GROUP_COUNT];
extern const char exit_status_help[];

void help_overview(FILE *out);
void help_explain(const struct command *command);
void help_usage(FILE *out, const struct command *command);

/* Fills lines from @indent on with the words of one paragraph. The cursor is at @indent. */
void print_wrapped(FILE *out, const char *text, int indent);

/* For going through the lines of a description. */
static inline int line_length(const char *line)
{
	return (int)strcspn(line, "\n");
}

static inline const char *next_line(const char *line)
{
	line += line_length(line);
	return *line ? line + 1 : line;
}
