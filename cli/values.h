/* Values that several commands take. A bad one is BAD_USAGE. */
#pragma once

#include <layerfs/store.h>

#include "cli/command.h"

#define ADD_OPTION                                                                                 \
	{                                                                                          \
		.name = "add", .value = "NAME=FILE", .repeats = true,                              \
		.help = "also store FILE, as NAME; may be repeated"                                \
	}
#define COMPRESS_OPTION                                                                            \
	{                                                                                          \
		.name = "compress", .value = "HOW", .completes = COMPLETE_COMPRESSION,             \
		.help = "zstd (the default), zstd:LEVEL or none"                                   \
	}
#define TAGGING_OPTIONS                                                                            \
	{ .name = "label",                                                                         \
	  .value = "KEY=VALUE",                                                                    \
	  .repeats = true,                                                                         \
	  .help = "give TAG this label; may be repeated" },                                        \
	{                                                                                          \
		.name = "if-tag", .value = "ID|none",                                              \
		.help = "fail unless TAG names ID at that moment, or does not exist"               \
	}
#define SELECTOR_OPTIONS                                                                           \
	{ .name = "label",                                                                         \
	  .value = "KEY=VALUE",                                                                    \
	  .repeats = true,                                                                         \
	  .help = "select the tags with this label; if repeated, with all of them" },              \
	{                                                                                          \
		.name = "older-than", .value = "DURATION",                                         \
		.help = "select the tags that were set this long ago, like 90m or 7d"              \
	}

struct parsed_tagging {
	struct layerfs_tag_options options;
	struct layerfs_id expected;
};

/* Checks @tag, and reads TAGGING_OPTIONS. */
int parse_tagging(const struct invocation *call, const char *tag, struct parsed_tagging *tagging,
		  struct layerfs_error *err);
int parse_selector(const struct invocation *call, struct layerfs_selector *selector,
		   struct layerfs_error *err);
int check_tag(const char *tag, struct layerfs_error *err);
/* @text may be NULL, for the default. */
int parse_compression(const char *text, struct layerfs_compression *compression,
		      struct layerfs_error *err);
int parse_size(const char *text, uint64_t *bytes, struct layerfs_error *err);
/* --timeout SECONDS, as the library takes it. Without it @ms stays as it is. */
int parse_timeout(const struct invocation *call, uint64_t *ms, struct layerfs_error *err);

typedef ARRAY(struct layerfs_import_file) added_files;

/* Each --add NAME=FILE. Free the zeroed @files afterwards, also after a failure. */
int parse_added_files(const struct invocation *call, added_files *files, struct layerfs_error *err);
void added_files_free(added_files *files);
