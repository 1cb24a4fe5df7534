/* A request, a response, and what its status means. */
#pragma once

#include <openssl/evp.h>

#include "layers/remote/http/backoff.h"
#include "layers/remote/http/http_text.h"
#include "support/array.h"
#include "support/progress.h"

/* Bytes from make(), else in memory, else in a file. */
struct http_body {
	const void *bytes;
	int fd;
	uint64_t offset, size;
	struct progress *progress; /* counts them while they are sent, and for good once accepted */
	int (*make)(const void *source, void *buf, size_t len, uint64_t at,
		    struct layerfs_error *err);
	const void *source;
};

/* Copies @len of its bytes, from its byte number @at. */
int http_body_read(const struct http_body *body, void *buf, size_t len, uint64_t at,
		   struct layerfs_error *err);

int http_body_hash(const struct http_body *body, const EVP_MD *type, uint8_t *hash,
		   struct layerfs_error *err);

/* They go only to the scheme, host and port of @origin. Each may be NULL. */
struct http_credentials {
	const char *origin;
	const char *header;
	const char *sigv4, *access_key, *secret_key;
};

enum http_field {
	HTTP_CHALLENGE,
	HTTP_CONTENT_RANGE,
	HTTP_CONTENT_TYPE,
	HTTP_ETAG,
	HTTP_LINK,
	HTTP_LOCATION,
	HTTP_RANGE,
	HTTP_WARNING,
	HTTP_FIELD_COUNT,
};

typedef ARRAY(char) byte_list;

struct http_response {
	long status;
	char *url; /* that answered */
	bool redirected;
	char *fields[HTTP_FIELD_COUNT]; /* NULL if absent */
	uint64_t length;		/* as announced, or UNKNOWN_SIZE */
	uint64_t retry_after;		/* seconds; 0 if it asks for none */
	byte_list body;
};

/* From receive(): hang up, all is well. */
#define HTTP_ENOUGH 1

struct http_request {
	const char *method; /* NULL for GET */
	const char *url;
	const char *headers[4]; /* up to the first NULL */
	const char *range;	/* "0-9,20-29" */
	struct http_credentials credentials;
	const char *form; /* to POST instead of a body. It is secret, and follows no redirect. */
	const struct http_body *body;
	uint64_t work_bytes; /* that the server must go through before it answers */
	uint64_t success_ms; /* for which the body of a success may be a mere trickle */

	/* The body of a success goes here or, if this is NULL, into the response, up to @limit. */
	int (*receive)(void *context, const struct http_response *response, const uint8_t *bytes,
		       size_t len, struct layerfs_error *err);
	void *context;
	size_t limit; /* -EFBIG past it. 0 if the body is of no interest. */
};

void http_response_free(struct http_response *response);

/* 0 for a success, else REMOTE_AWAY, -ENOENT, -EACCES or -EPROTO. */
int http_check(const struct http_response *response, struct layerfs_error *err);

static inline struct error_code http_error_code(const struct http_response *response)
{
	return error_code_parse(response->body.items, response->body.count);
}

bool http_is_web_page(const struct http_response *response);
/* True for a refusal after a redirect: a signed URL has expired, and asking anew gives another. */
bool http_link_expired(const struct http_response *response);

static inline bool status_is_success(long status)
{
	return status >= 200 && status < 300;
}

static inline bool status_is_busy(long status)
{
	return status == 408 || status == 429 || (status >= 500 && status != 501 && status != 507);
}
