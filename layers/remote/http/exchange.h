/* What http.c needs of libcurl: one request over one connection, with no redirect followed. */
#pragma once

#include "layers/remote/http/http.h"

/* For one thread at a time. It stays open between requests. */
struct connection {
	uint64_t opened_ns;

	/* Of its request, with all redirects. */
	struct http_response response;
	uint64_t began_ns;
	unsigned redirects;
	uint64_t moved; /* bytes either way, since the owner last cleared it */
	/* Until receive() has got bytes, another connection can take its place without a trace. */
	bool is_delivering;
};

/* From connection_step(): the answer is not whole yet. */
#define CONNECTION_BUSY 1

/* NULL without memory. */
struct connection *connection_new(void);
/* Hangs up on a request that is under way. Takes NULL. */
void connection_free(struct connection *connection);

/* Begins to send @request to connection->response.url. */
int connection_start(struct connection *connection, const char *ca_file,
		     const struct http_request *request, struct layerfs_error *err);
/* Does what takes no waiting. Without a body, @request may be a later one that asks the same. */
int connection_step(struct connection *connection, const struct http_request *request,
		    struct layerfs_error *err);
/* Until there is something to do, or for a moment. */
void connection_wait(struct connection *connection);
/* Gives receive() the start of the body, which is held back while it is short. */
int connection_deliver(struct connection *connection, const struct http_request *request,
		       struct layerfs_error *err);

static inline bool status_is_success(long status)
{
	return status >= 200 && status < 300;
}
