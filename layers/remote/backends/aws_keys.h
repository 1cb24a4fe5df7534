/* The keys for S3: from the environment, a profile or its credential_process, and nowhere else. */
#pragma once

#include "layers/remote/backends/credentials.h"

bool aws_environment_has_keys(void);
int aws_keys_of_environment(struct credentials *credentials, struct layerfs_error *err);
/* Without keys there, @credentials stay anonymous. */
int aws_keys_of_profile(struct renewal *renewal, struct credentials *credentials,
			struct layerfs_error *err);

/* The parser of what a credential_process prints. No message quotes it. */
int aws_keys_parse(const char *text, size_t len, time_t now, struct credentials *credentials,
		   struct layerfs_error *err);
/*
 * Cuts @command into at most @size - 1 words and a NULL. Quotes and backslashes work as in a shell,
 * and nothing is expanded. False if it has no word, too many, or an open quote.
 */
bool command_split(char *command, char **words, size_t size);
