/* Running the program that a user's settings name as the source of credentials. */
#pragma once

#include "layers/remote/backends/credentials.h"

/*
 * Sets *@answer to what it prints for @input, as a new string. -EKEYREJECTED, with its own words,
 * if it fails. One that hangs is killed with its children, unless it may be asking at a terminal.
 */
int credential_helper_run(struct renewal *renewal, char *const *argv, const char *input,
			  char **answer, struct layerfs_error *err);
