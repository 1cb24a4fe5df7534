#include "support/address.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "support/text.h"

#define BLANKS " \t\r\n"
#define DIGITS "0123456789"
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"

static bool is_explicit(const char *path)
{
	return *path == '/' || string_starts(path, "./") || string_starts(path, "../");
}

/* Whether the first @len characters of @text are one of @words, in any case. */
static bool is_among(const char *text, size_t len, const char *const *words)
{
	for (; *words; words++)
		if (strlen(*words) == len && strncasecmp(text, *words, len) == 0)
			return true;
	return false;
}

static bool consists_of(const char *text, const char *set)
{
	return *text && text[strspn(text, set)] == '\0';
}

/* What precedes an @ may be a password, unless an ID follows. */
static const char *skip_user(const char *text)
{
	const char *at = strrchr(text, '@');

	return at && strchr(at, '/') ? at + 1 : text;
}

static bool suggest(struct address *meant, const char *scheme, size_t scheme_len, const char *rest)
{
	rest = skip_user(rest);
	snprintf(meant->url, sizeof(meant->url), "%.*s://%.*s", (int)scheme_len, scheme,
		 (int)strcspn(rest, "?#@"), rest);
	for (size_t i = 0; i < scheme_len && meant->url[i]; i++)
		meant->url[i] = (char)tolower(meant->url[i]);
	return true;
}

bool address_has_scheme(const char *path, struct address *meant)
{
	static const char *const known[] = { "oci", "s3", "http", "https", NULL };
	const char *scheme = path + strspn(path, BLANKS);
	const size_t len = strspn(scheme, LETTERS DIGITS "+.-");
	const char *after = scheme + len;
	const bool is_mistyped =
		is_among(scheme, len, known) &&
		(string_starts(after, "//") || (*after == ':' && strchr(after, '/')));

	if (is_explicit(path) || !(string_starts(after, "://") || is_mistyped))
		return false;
	return suggest(meant, scheme, len, after + strspn(after, ":/"));
}

static bool is_surely_a_host(const char *name)
{
	struct in_addr unused;

	return strcasecmp(name, "localhost") == 0 || inet_pton(AF_INET, name, &unused) == 1;
}

/* Without a path after it, web.store is more likely a directory, and ghcr.io still is not. */
static bool is_domain(const char *name, bool has_path)
{
	static const char *const common[] = { "com", "org", "net", "io", "dev", "internal", NULL };
	const char *dot = strrchr(name, '.');

	if (!dot || *name == '.' || strlen(dot + 1) < 2 || !consists_of(dot + 1, LETTERS))
		return false;
	return has_path || is_among(dot + 1, strlen(dot + 1), common);
}

static bool starts_with_host(const char *path)
{
	const bool has_path = path[strcspn(path, "/") + strspn(strchrnul(path, '/'), "/")] != '\0';
	char first[NAME_MAX + 1], *host = first, *port;
	struct stat st;
	bool exists;

	snprintf(first, sizeof(first), "%.*s", (int)strcspn(path, "/"), path);
	exists = stat(first, &st) == 0 && S_ISDIR(st.st_mode);
	if (has_path && strrchr(first, '@'))
		host = strrchr(first, '@') + 1;
	if (*host == '[' && strchr(host, ':') && strchr(host, ']'))
		return true;
	port = strchr(host, ':');
	if (port)
		*port++ = '\0';
	/* HOST:PORT/PATH, and HOST:/PATH or USER@HOST:PATH as scp takes them. */
	if (port && has_path && (consists_of(port, DIGITS) || !*port || host != first))
		return true;
	return is_surely_a_host(host) || (!exists && is_domain(host, has_path));
}

bool address_is_likely(const char *path, struct address *meant)
{
	const char *trimmed = path + strspn(path, BLANKS);

	if (address_has_scheme(path, meant))
		return true;
	return !is_explicit(path) && starts_with_host(trimmed) &&
	       suggest(meant, "oci", strlen("oci"), trimmed);
}
