#include "support/text.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void hex_encode(char *hex, const uint8_t *bytes, size_t len)
{
	static const char digits[] = "0123456789abcdef";

	for (size_t i = 0; i < len; i++) {
		*hex++ = digits[bytes[i] >> 4];
		*hex++ = digits[bytes[i] & 15];
	}
	*hex = '\0';
}

/* A table, because hashes defeat the branch predictor and a deep manifest is little else. */
static int hex_value(char digit)
{
	static const int8_t value_plus_one[256] = {
		['0'] = 1,  ['1'] = 2,	['2'] = 3,  ['3'] = 4,	['4'] = 5,  ['5'] = 6,
		['6'] = 7,  ['7'] = 8,	['8'] = 9,  ['9'] = 10, ['a'] = 11, ['b'] = 12,
		['c'] = 13, ['d'] = 14, ['e'] = 15, ['f'] = 16,
	};

	return value_plus_one[(uint8_t)digit] - 1;
}

bool hex_decode(uint8_t *bytes, const char *hex, size_t len)
{
	for (size_t i = 0; i < len; i++) {
		int high = hex_value(hex[2 * i]);
		int low = high < 0 ? -1 : hex_value(hex[2 * i + 1]);

		if (low < 0)
			return false;
		bytes[i] = (uint8_t)(high << 4 | low);
	}
	return true;
}

bool decimal_parse(const char *text, size_t len, uint64_t *value)
{
	uint64_t sum = 0;

	if (len == 0 || (len > 1 && text[0] == '0'))
		return false;
	for (size_t i = 0; i < len; i++)
		if (text[i] < '0' || text[i] > '9' || __builtin_mul_overflow(sum, 10, &sum) ||
		    __builtin_add_overflow(sum, text[i] - '0', &sum))
			return false;
	*value = sum;
	return true;
}

static bool reorders_or_breaks_line(uint32_t code)
{
	return (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
}

/* The length of the printable UTF-8 character at @text, or 0. */
static size_t printable_length(const uint8_t *text)
{
	static const uint32_t smallest[] = { 0, 0, 0xa0, 0x800, 0x10000 };
	size_t len = text[0] >= 0xf0 ? 4 : text[0] >= 0xe0 ? 3 : 2;
	uint32_t code = text[0] & (0x7fU >> len);

	if (text[0] < 0xc0 || text[0] > 0xf4)
		return text[0] >= ' ' && text[0] <= '~';
	for (size_t i = 1; i < len; i++) {
		if ((text[i] & 0xc0) != 0x80)
			return 0;
		code = code << 6 | (text[i] & 0x3fU);
	}
	if (code < smallest[len] || code > 0x10ffff || (code >= 0xd800 && code <= 0xdfff))
		return 0;
	return reorders_or_breaks_line(code) ? 0 : len;
}

char *text_printable(char *out, size_t size, const char *text)
{
	size_t used = 0;

	while (*text) {
		size_t len = printable_length((const uint8_t *)text);
		size_t needed = len ? len : strlen("\\xNN");

		if (used + needed >= size)
			break;
		if (len)
			memcpy(out + used, text, len);
		else
			snprintf(out + used, size - used, "\\x%02x", (uint8_t)*text);
		used += needed;
		text += MAX(len, 1);
	}
	out[used] = '\0';
	return out;
}

/* 0 if @text is no unit. */
static uint64_t unit_bytes(const char *text)
{
	static const char prefixes[] = "KMGTP";
	const char *prefix = *text ? strchr(prefixes, toupper((unsigned char)*text)) : NULL;

	if (prefix)
		text += tolower((unsigned char)text[1]) == 'i' ? 2 : 1;
	if (*text && strcasecmp(text, "B") != 0)
		return 0;
	return prefix ? (uint64_t)1 << (10 * (prefix - prefixes + 1)) : 1;
}

bool size_parse(const char *text, uint64_t *bytes)
{
	char *end;
	double number = strtod(text, &end);
	uint64_t unit = unit_bytes(end + strspn(end, " "));

	if (end == text || end != text + strspn(text, "0123456789.") || unit == 0 ||
	    number * (double)unit >= 0x1p63)
		return false;
	*bytes = (uint64_t)(number * (double)unit);
	return true;
}

struct size_text size_text(uint64_t bytes)
{
	static const char *const units[] = { "B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB" };
	double value = (double)bytes;
	struct size_text out;
	size_t unit = 0;

	for (; value >= 1023.5; unit++)
		value /= 1024;
	snprintf(out.text, sizeof(out.text), "%.*f %s", unit > 0 && value < 99.95, value,
		 units[unit]);
	return out;
}

char *string_format(const char *format, ...)
{
	va_list values;
	char *text;
	int ret;

	va_start(values, format);
	ret = vasprintf(&text, format, values);
	va_end(values);
	return ret < 0 ? NULL : text;
}

bool string_starts(const char *text, const char *prefix)
{
	return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool path_ends_with(const char *path, const char *tail)
{
	size_t len = strlen(path), tail_len = strlen(tail);

	return len > tail_len && path[len - tail_len - 1] == '/' &&
	       strcmp(path + len - tail_len, tail) == 0;
}

const char *string_after(const char *text, const char *label)
{
	const char *found = strstr(text, label);

	return found ? found + strlen(label) : "";
}

const char *environment(const char *name)
{
	const char *value = getenv(name);

	return value && *value ? value : NULL;
}

int string_order(const void *a, const void *b)
{
	return strcmp(*(const char *const *)a, *(const char *const *)b);
}

/* Takes a unit off the front of *@text. 0 if there is none. A capital M could mean months. */
static uint64_t take_unit_us(const char **text)
{
	static const struct {
		const char *name;
		uint64_t ms;
	} units[] = { { "ms", 1 },	{ "s", 1000 },	   { "m", 60000 },
		      { "h", 3600000 }, { "d", 86400000 }, { "w", 604800000 } };

	for (size_t i = 0; i < ARRAY_SIZE(units); i++) {
		if (string_starts(*text, units[i].name)) {
			*text += strlen(units[i].name);
			return units[i].ms * 1000;
		}
	}
	return 0;
}

bool duration_parse(const char *text, uint64_t *us)
{
	double sum = 0;

	do {
		double number = 0, place = 1;
		uint64_t unit;

		if (!isdigit((unsigned char)*text))
			return false;
		for (; isdigit((unsigned char)*text); text++)
			number = number * 10 + (*text - '0');
		if (*text == '.' && isdigit((unsigned char)text[1]))
			for (text++; isdigit((unsigned char)*text); text++)
				number += (*text - '0') * (place /= 10);
		unit = take_unit_us(&text);
		sum += number * (double)unit;
		if (unit == 0 || !(sum < (double)INT64_MAX))
			return false;
	} while (*text);
	*us = (uint64_t)sum;
	return true;
}
