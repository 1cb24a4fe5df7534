/* What push and pull share. */
#pragma once

#include <layerfs/remote.h>

#include "cli/command.h"

#define PLAIN_HTTP_OPTION                                                                          \
	{                                                                                          \
		.name = "plain-http", .help = "reach the registry without TLS"                     \
	}
#define SECRET_OPTION                                                                              \
	{                                                                                          \
		.name = "secret", .value = "FILE", .completes = COMPLETE_FILE,                     \
		.help = "the remote is encrypted with the secret in FILE; see keygen"              \
	}
#define TIMEOUT_OPTION                                                                             \
	{                                                                                          \
		.name = "timeout", .value = "SECONDS",                                             \
		.help = "give up after so long without progress (30; 0: never)"                    \
	}
#define REMOTE_DESCRIPTION                                                                         \
	"REMOTE is oci://HOST/REPOSITORY, s3://BUCKET/PREFIX, http(s)://HOST/PATH (read-only) "    \
	"or a directory, followed by :TAG, @ID or both. Credentials come from Docker's "           \
	"config.json, and from the AWS_* variables or an AWS profile.\n"

/* A bad one is BAD_USAGE. */
int check_remote(const char *text, const char *tag, struct layerfs_error *err);

/* The ID on standard output, and a line like "sent 1 of 2 layers, 3.1 MiB" on standard error. */
void print_transfer(const struct invocation *call, const char *verb,
		    const struct layerfs_transfer_report *report);
