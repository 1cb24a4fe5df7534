#include "layers/remote/http/http_text.h"

#include <jansson.h>
#include <stdio.h>
#include <string.h>

#include "support/text.h"

#define MAX_WARNING_BYTES 4096

struct cursor {
	const char *at, *end;
};

static bool skip_word(struct cursor *cursor, const char *word)
{
	size_t len = strlen(word);

	if ((size_t)(cursor->end - cursor->at) < len || strncasecmp(cursor->at, word, len) != 0)
		return false;
	cursor->at += len;
	return true;
}

static void skip_any(struct cursor *cursor, const char *set)
{
	while (cursor->at < cursor->end && *cursor->at && strchr(set, *cursor->at))
		cursor->at++;
}

static bool take_number(struct cursor *cursor, uint64_t *value)
{
	const char *start = cursor->at;

	skip_any(cursor, "0123456789");
	while (cursor->at - start > 1 && *start == '0')
		start++;
	return decimal_parse(start, (size_t)(cursor->at - start), value) && *value < INT64_MAX;
}

static bool at_end(struct cursor *cursor)
{
	skip_any(cursor, " \t\r");
	return cursor->at == cursor->end;
}

bool content_range_parse(const char *text, size_t len, struct section *range, uint64_t *total)
{
	struct cursor cursor = { text, text + len };
	uint64_t first, last;

	*total = UNKNOWN_SIZE;
	skip_any(&cursor, " \t");
	if (!skip_word(&cursor, "bytes ") || !take_number(&cursor, &first) ||
	    !skip_word(&cursor, "-") || !take_number(&cursor, &last) || !skip_word(&cursor, "/") ||
	    !(skip_word(&cursor, "*") || take_number(&cursor, total)) || !at_end(&cursor) ||
	    first > last || last >= *total)
		return false;
	*range = (struct section){ first, last - first + 1 };
	return true;
}

bool upload_range_parse(const char *text, size_t len, uint64_t *received)
{
	struct cursor cursor = { text, text + len };
	uint64_t last;

	skip_word(&cursor, "bytes=");
	if (!skip_word(&cursor, "0-") || !take_number(&cursor, &last) || !at_end(&cursor))
		return false;
	/* Registries say "0-0" of an empty upload too. */
	*received = last ? last + 1 : 0;
	return true;
}

/* A token or a quoted string. One that does not fit becomes "". */
static void take_value(struct cursor *cursor, char *value, size_t size)
{
	bool quoted = skip_word(cursor, "\"");
	size_t used = 0;

	while (cursor->at < cursor->end && !strchr(quoted ? "\"" : " \t,;=", *cursor->at)) {
		if (quoted && *cursor->at == '\\' && cursor->at + 1 < cursor->end)
			cursor->at++;
		if (used < size)
			value[used++] = *cursor->at;
		cursor->at++;
	}
	if (quoted)
		skip_word(cursor, "\"");
	value[used < size ? used : 0] = '\0';
}

/* A challenge may have one for each resource. */
static void take_scope(struct cursor *cursor, struct challenge *challenge)
{
	size_t used = strlen(challenge->scope), gap = used > 0;
	char scope[sizeof(challenge->scope)];

	take_value(cursor, scope, sizeof(scope));
	if (!*scope || used + gap + strlen(scope) >= sizeof(scope))
		return;
	challenge->scope[used] = ' ';
	memcpy(challenge->scope + used + gap, scope, strlen(scope) + 1);
}

static void take_parameter(struct cursor *cursor, const char *name, struct challenge *challenge)
{
	char ignored[1];

	skip_any(cursor, " \t");
	if (challenge && strcasecmp(name, "realm") == 0)
		take_value(cursor, challenge->realm, sizeof(challenge->realm));
	else if (challenge && strcasecmp(name, "service") == 0)
		take_value(cursor, challenge->service, sizeof(challenge->service));
	else if (challenge && strcasecmp(name, "scope") == 0)
		take_scope(cursor, challenge);
	else
		take_value(cursor, ignored, sizeof(ignored));
}

void challenge_parse(const char *text, size_t len, struct challenge *challenge)
{
	struct cursor cursor = { text, text + strnlen(text, len) };
	bool in_bearer = false;

	*challenge = (struct challenge){ 0 };
	for (skip_any(&cursor, " \t,;"); cursor.at < cursor.end; skip_any(&cursor, " \t,;")) {
		char word[16];

		take_value(&cursor, word, sizeof(word));
		skip_any(&cursor, " \t");
		if (skip_word(&cursor, "=")) {
			take_parameter(&cursor, word, in_bearer ? challenge : NULL);
			continue;
		}
		in_bearer = strcasecmp(word, "Bearer") == 0;
		if (in_bearer)
			challenge->scheme = CHALLENGE_BEARER;
		else if (strcasecmp(word, "Basic") == 0 && challenge->scheme == CHALLENGE_NONE)
			challenge->scheme = CHALLENGE_BASIC;
	}
}

/* Goes through the parameters of one link. */
static bool take_next_relation(struct cursor *cursor)
{
	bool is_next = false;

	for (skip_any(cursor, " \t"); skip_word(cursor, ";"); skip_any(cursor, " \t")) {
		char name[8], value[128] = "", *rest = value;

		skip_any(cursor, " \t");
		take_value(cursor, name, sizeof(name));
		skip_any(cursor, " \t=");
		take_value(cursor, value, sizeof(value));
		while (rest && strcasecmp(name, "rel") == 0)
			is_next |= strcasecmp(strsep(&rest, " "), "next") == 0;
	}
	return is_next;
}

bool next_link_parse(const char *text, size_t len, char *target, size_t size)
{
	struct cursor cursor = { text, text + strnlen(text, len) };

	for (skip_any(&cursor, " \t,"); skip_word(&cursor, "<"); skip_any(&cursor, " \t,")) {
		const char *start = cursor.at,
			   *end = memchr(start, '>', (size_t)(cursor.end - start));

		if (!end)
			return false;
		cursor.at = end + 1;
		if (take_next_relation(&cursor))
			return (size_t)snprintf(target, size, "%.*s", (int)(end - start), start) <
			       size;
	}
	return false;
}

bool warning_parse(const char *text, size_t len, size_t index, char *warning, size_t size)
{
	struct cursor cursor = { text, text + strnlen(text, len) };
	char raw[MAX_WARNING_BYTES];

	for (size_t i = 0; i <= index; i++) {
		skip_any(&cursor, " \t,");
		if (!skip_word(&cursor, "299 - "))
			return false;
		take_value(&cursor, raw, sizeof(raw));
	}
	text_printable(warning, size, raw);
	return true;
}

static char take_xml_character(struct cursor *cursor)
{
	static const char *const entities[] = { "&&amp;", "<&lt;", ">&gt;", "\"&quot;", "'&apos;" };

	for (size_t i = 0; i < ARRAY_SIZE(entities); i++)
		if (skip_word(cursor, entities[i] + 1))
			return entities[i][0];
	return *cursor->at++;
}

bool xml_element(const char *text, size_t len, const char *name, char *value, size_t size)
{
	const char *start, *end;
	char opening[64];

	snprintf(opening, sizeof(opening), "<%s>", name);
	start = len ? memmem(text, len, opening, strlen(opening)) : NULL;
	if (!start)
		return false;
	start += strlen(opening);
	end = memchr(start, '<', len - (size_t)(start - text));
	if (!end || (size_t)(end - start) >= size)
		return false;
	for (struct cursor cursor = { start, end }; cursor.at < end;)
		*value++ = take_xml_character(&cursor);
	*value = '\0';
	return true;
}

struct error_code error_code_parse(const char *text, size_t len)
{
	struct error_code code = { "" };
	const char *found;

	if (len && !xml_element(text, len, "Code", code.text, sizeof(code.text))) {
		json_auto_t *document = json_loadb(text, len, 0, NULL);

		if (json_unpack(document, "{s:[{s:s}]}", "errors", "code", &found) == 0)
			snprintf(code.text, sizeof(code.text), "%s", found);
	}
	if (code.text[strspn(code.text,
			     "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz_256")])
		code.text[0] = '\0';
	return code;
}

bool is_header_token(const char *text)
{
	const char *next = text;

	while (*next > ' ' && *next <= '~')
		next++;
	return next > text && *next == '\0';
}

bool text_replace(char **field, const char *text)
{
	if (!text)
		return true;
	free(*field);
	*field = strdup(text);
	return *field;
}
