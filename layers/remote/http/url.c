#include "layers/remote/http/url.h"

#include <arpa/inet.h>
#include <curl/curl.h>
#include <string.h>

#include "support/cleanup.h"

#define UNRESERVED "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-._~"

DEFINE_CLEANUP(CURLU *, curl_url_cleanup)
DEFINE_CLEANUP(char *, curl_free)

char *url_escape(const char *text, const char *keep)
{
	char *escaped = malloc(3 * strlen(text) + 1), *next = escaped;

	if (!escaped)
		return NULL;
	for (; *text; text++) {
		if (strchr(UNRESERVED, *text) || strchr(keep, *text))
			*next++ = *text;
		else
			next += sprintf(next, "%%%02X", (unsigned char)*text);
	}
	*next = '\0';
	return escaped;
}

char *url_resolve(const char *base, const char *reference)
{
	CLEANUP(curl_url_cleanupp) CURLU *url = curl_url();
	CLEANUP(curl_freep) char *text = NULL;

	if (!url || curl_url_set(url, CURLUPART_URL, base, 0) != CURLUE_OK ||
	    curl_url_set(url, CURLUPART_URL, reference, 0) != CURLUE_OK ||
	    curl_url_get(url, CURLUPART_URL, &text, 0) != CURLUE_OK)
		return NULL;
	return url_is_tls(text) || string_starts(text, "http://") ? strdup(text) : NULL;
}

/* libcurl's own reading of the URL, since that is where it will connect. */
static char *part_of(const char *text, CURLUPart which)
{
	CLEANUP(curl_url_cleanupp) CURLU *url = curl_url();
	char *part = NULL;

	if (url && curl_url_set(url, CURLUPART_URL, text, 0) == CURLUE_OK)
		curl_url_get(url, which, &part, CURLU_DEFAULT_PORT);
	return part;
}

bool url_same_origin(const char *a, const char *b)
{
	static const CURLUPart parts[] = { CURLUPART_SCHEME, CURLUPART_HOST, CURLUPART_PORT };

	for (size_t i = 0; i < ARRAY_SIZE(parts); i++) {
		CLEANUP(curl_freep) char *of_a = part_of(a, parts[i]);
		CLEANUP(curl_freep) char *of_b = part_of(b, parts[i]);

		if (!of_a || !of_b || strcasecmp(of_a, of_b) != 0)
			return false;
	}
	return true;
}

bool url_is_tls(const char *url)
{
	return strncasecmp(url, "https://", strlen("https://")) == 0;
}

bool url_is_loopback(const char *url)
{
	CLEANUP(curl_freep) char *host = part_of(url, CURLUPART_HOST);
	struct in_addr address;

	if (!host)
		return false;
	if (inet_pton(AF_INET, host, &address) == 1)
		return ntohl(address.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
	return strcasecmp(host, "localhost") == 0 || strcmp(host, "[::1]") == 0;
}
