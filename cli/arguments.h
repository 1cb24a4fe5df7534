/* From the words of a command line to a command, its options and its operands. */
#pragma once

#include "cli/command.h"

/*
 * Fills a zeroed @call, to be freed in any case. Its command stays NULL if the line names none.
 * Operands are not counted if --help or --version is given.
 */
int arguments_parse(int argc, char **argv, struct invocation *call, struct layerfs_error *err);
void invocation_free(struct invocation *call);

/* Fills @err with a guess at what was meant, and returns BAD_USAGE. */
int unknown_command(const char *name, struct layerfs_error *err);
