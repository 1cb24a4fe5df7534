/* One request after another over one connection, through libcurl, with no redirect followed. */
#pragma once

#include <curl/curl.h>

#include "layers/remote/http/message.h"

/* For one thread at a time. It stays open between requests. */
struct connection {
	uint64_t opened_ns;
	const char *ca_file;
	CURLM *multi; /* holds the socket, and lets a wait be cut short */
	CURL *easy;

	/* Of its request, with all redirects. */
	struct http_response response;
	uint64_t began_ns;
	unsigned redirects;
	uint64_t moved; /* bytes either way, since the owner last cleared it */
	/* Until receive() has got bytes, another connection can take its place without a trace. */
	bool is_delivering;

	/* For libcurl's callbacks. The first two hold only during a call. */
	const struct http_request *request;
	struct layerfs_error *err;
	struct curl_slist *headers;
	size_t header_bytes;
	struct progress *progress; /* of the body */
	uint64_t sent;		   /* of the body */
	int verdict;		   /* why a callback ended the transfer */
	char detail[CURL_ERROR_SIZE];
};

/* From connection_step(): the answer is not whole yet. */
#define CONNECTION_BUSY 1

/* NULL without memory. @ca_file is NULL for the system's. */
struct connection *connection_new(const char *ca_file);
/* Hangs up on a request that is under way. Takes NULL. */
void connection_free(struct connection *connection);

/* Begins to send @request to connection->response.url. */
int connection_start(struct connection *connection, const struct http_request *request,
		     struct layerfs_error *err);
/* Does what takes no waiting. Without a body, @request may be a later one that asks the same. */
int connection_step(struct connection *connection, const struct http_request *request,
		    struct layerfs_error *err);
/* Until there is something to do, or for a moment. */
void connection_wait(struct connection *connection);
/* Gives receive() the start of the body, which is held back while it is short. */
int connection_deliver(struct connection *connection, const struct http_request *request,
		       struct layerfs_error *err);
