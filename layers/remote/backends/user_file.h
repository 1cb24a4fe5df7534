/* The files in which other tools keep a user's settings. */
#pragma once

#include "support/error.h"

/* $@variable@suffix if that is set, else $HOME/@in_home. A new string, or NULL without memory. */
char *user_file_path(const char *variable, const char *suffix, const char *in_home);

/* A new string, without a byte order mark, and "" if there is no such file. Takes a NULL @path. */
int user_file_read(const char *path, char **text, struct layerfs_error *err);
