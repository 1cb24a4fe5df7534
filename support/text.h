/* Conversions between bytes, numbers and text. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "support/macros.h"

/* Writes 2 * @len lower-case digits and a NUL. */
void hex_encode(char *hex, const uint8_t *bytes, size_t len);
/* Reads exactly 2 * @len lower-case digits. Stops at the first other character, a NUL too. */
bool hex_decode(uint8_t *bytes, const char *hex, size_t len);

/* Reads all @len characters as a decimal number without a sign, blanks or leading zeros. */
bool decimal_parse(const char *text, size_t len, uint64_t *value);
/* Bytes, or a number with a unit such as K, MiB or G. All units are powers of 1024. */
bool size_parse(const char *text, uint64_t *bytes);
/* Like "90s", "1.5h" or "1d12h", in microseconds. The units are ms, s, m, h, d and w. */
bool duration_parse(const char *text, uint64_t *us);

/* Copies @text, with control characters and broken UTF-8 as \xNN, cut to fit. Returns @out. */
char *text_printable(char *out, size_t size, const char *text);

/* "1.5 MiB". Returned by value, for printf("%s", size_text(n).text). */
struct size_text {
	char text[16];
};
struct size_text size_text(uint64_t bytes);

/* A new string, or NULL without memory. */
char *string_format(const char *format, ...) PRINTF_LIKE(1, 2);
bool string_starts(const char *text, const char *prefix);
/* Compares two pointers to strings, for sorting and searching. */
int string_order(const void *a, const void *b);
/* Whether @path ends with a slash and @tail. */
bool path_ends_with(const char *path, const char *tail);
/* What follows the first @label in @text; "" if there is none. */
const char *string_after(const char *text, const char *label);
/* The value of an environment variable, or NULL if it is unset or empty. */
const char *environment(const char *name);
