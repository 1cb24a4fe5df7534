/* Parsers for what servers say. Each takes untrusted bytes with their length. No I/O. */
#pragma once

#include "layers/read/format.h"

#define UNKNOWN_SIZE UINT64_MAX

/* "bytes FIRST-LAST/TOTAL". A TOTAL of "*" is UNKNOWN_SIZE. */
bool content_range_parse(const char *text, size_t len, struct section *range, uint64_t *total);
/* A registry's "0-LAST": how many bytes of an upload it has. */
bool upload_range_parse(const char *text, size_t len, uint64_t *received);

struct challenge {
	enum {
		CHALLENGE_NONE,
		CHALLENGE_BASIC,
		CHALLENGE_BEARER
	} scheme;
	char realm[1024], service[256], scope[1024];
};

/* Picks from a WWW-Authenticate: Bearer if it is offered, else Basic. */
void challenge_parse(const char *text, size_t len, struct challenge *challenge);

/* Copies the target of the first link with the relation "next". False if none is, or fits. */
bool next_link_parse(const char *text, size_t len, char *target, size_t size);
/* Copies the text of warning number @index among those with the code 299, made printable. */
bool warning_parse(const char *text, size_t len, size_t index, char *warning, size_t size);

/* Copies the text of the first <@name> element, unescaped. False if none is, or fits. */
bool xml_element(const char *text, size_t len, const char *name, char *value, size_t size);

/*
 * The code in an error document of a registry or of S3, or "". The rest is never shown: servers
 * repeat credentials and signed URLs in it.
 */
struct error_code {
	char text[48];
};
struct error_code error_code_parse(const char *text, size_t len);

/* Safe as a header's value, and not empty: visible ASCII without blanks. */
bool is_header_token(const char *text);

/* Makes *@copy a copy of @text, unless that is NULL. False without memory. */
bool text_replace(char **copy, const char *text);
