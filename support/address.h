/* Tells a server's address, whole or mistyped, from the path of a directory. */
#pragma once

#include <stdbool.h>

struct address {
	/* "oci://HOST/PATH", or with the scheme that was typed. It holds no password or query. */
	char url[256];
};

/* Whether @path is a URL, even with a slash missing. Never one that starts with /, ./ or ../. */
bool address_has_scheme(const char *path, struct address *meant);
/*
 * The same, or it starts with a host. What only might be a host, like backup.old/web, is none if
 * there is such a directory.
 */
bool address_is_likely(const char *path, struct address *meant);
