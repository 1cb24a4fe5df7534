/* Results go to standard output, and all else to standard error. */
#pragma once

#include <jansson.h>
#include <string.h>

#include <layerfs/verify.h>

#include "cli/command.h"
#include "support/text.h"

/* Takes the object that print_json_end() prints. NULL is a lack of memory, here and below. */
void print_json(json_t *value);
/* Prints it as one line, if there is one. A negative @result always prints, as its "error". */
void print_json_end(int result, const char *message);
/* Text from outside, made printable and so UTF-8; an ID. Either is null for NULL. */
json_t *json_text(const char *text);
json_t *json_texts(const char *const *texts, size_t count);
json_t *json_id(const struct layerfs_id *id);
/* These take @value. If they cannot add it, they release the container and set it to NULL. */
void json_append(json_t **array, json_t *value);
void json_put(json_t **object, const char *key, json_t *value);

/* The result of a command that makes a snapshot: its ID alone, or {"id": ...}. */
void print_snapshot_id(const struct invocation *call, const struct layerfs_id *id);

/* Fails if any result could not be written. */
int flush_results(struct layerfs_error *err);

/* One line of standard error each, made printable. All are thread-safe. */
void print_error(const char *message);
void print_warning(void *unused, const char *message);
/* Not with --quiet. */
void print_note(const struct invocation *call, const char *format, ...) PRINTF_LIKE(2, 3);

/* These return by value, for printf("%s", counted(n, "layer").text). */
struct phrase {
	char text[64];
};
/* "1 layer", "2 layers". */
struct phrase counted(uint64_t count, const char *noun);

struct id_text {
	char text[LAYERFS_ID_TEXT_SIZE];
};
/* "terrapin-sha256:HEX"; HEX alone. */
struct id_text id_text(const struct layerfs_id *id);
struct id_text id_digits(const struct layerfs_id *id);

struct printable {
	char text[4 * PATH_MAX];
};
/* A name from outside, as text that cannot steer a terminal. */
struct printable printable(const char *text);
