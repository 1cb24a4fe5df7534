/*
 * One HTTP exchange, with its redirects: TLS verified, every wait and every body bounded. No
 * message holds a URL or a header, since either may be a secret; callers name the remote.
 */
#pragma once

#include "layers/remote/http/backoff.h"
#include "layers/remote/http/http_text.h"
#include "support/array.h"
#include "support/progress.h"

/* Idle connections. Thread-safe. */
struct http_client;

/* Bytes in memory or, if @bytes is NULL, in a file. */
struct http_body {
	const void *bytes;
	int fd;
	uint64_t offset, size;
	struct progress *progress; /* counts them while they are sent, and for good once accepted */
};

/* Copies @len of its bytes, from its byte number @at. */
int http_body_read(const struct http_body *body, void *buf, size_t len, uint64_t at,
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
	HTTP_RETRY_AFTER,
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

/* @ca_file, else $SSL_CERT_FILE, replaces the system's file; $SSL_CERT_DIR its folder. */
int http_client_new(const char *ca_file, struct http_client **client, struct layerfs_error *err);
void http_client_free(struct http_client *client);

/*
 * Returns 0 once a server has given a final answer, whatever its status. A failure that may pass is
 * REMOTE_AWAY; a bad certificate is -EKEYREJECTED, and no TLS where it is due -EPROTOTYPE.
 * @response must be zeroed or used before; free it in either case.
 *
 * Silence is REMOTE_AWAY after a few seconds, but a request without a body stays open. Sending the
 * same again takes whichever answer comes first.
 */
int http_send(struct http_client *client, const struct http_request *request,
	      struct http_response *response, struct backoff *backoff, struct layerfs_error *err);
void http_response_free(struct http_response *response);

/* 0 for a success, else REMOTE_AWAY, -ENOENT, -EACCES or -EPROTO. */
int http_check(const struct http_response *response, struct layerfs_error *err);
/* True for a refusal after a redirect: a signed URL has expired, and asking anew gives another. */
bool http_link_expired(const struct http_response *response);
