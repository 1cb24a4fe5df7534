/* A client's connections between requests: idle ones, and those that still await an answer. */
#pragma once

#include "layers/remote/http/http_connection.h"

/* Thread-safe. */
struct http_client;

/* @ca_file, else $SSL_CERT_FILE, replaces the system's file; $SSL_CERT_DIR its folder. */
int http_client_new(const char *ca_file, struct http_client **client, struct layerfs_error *err);
void http_client_free(struct http_client *client);

/* An idle one that was opened after @failed_ns, or a new one. NULL without memory. */
struct connection *pool_borrow(struct http_client *client, uint64_t failed_ns);
void pool_give_back(struct http_client *client, struct connection *connection);
/* Whatever has broken one connection may have broken all. */
void pool_retire_idle(struct http_client *client);

/* Takes @connection, and keeps it for the next try of @request if there is room. Takes NULL. */
void pool_keep_pending(struct http_client *client, const struct http_request *request,
		       struct connection *connection);
/* The first that was kept for a request like @request, or NULL. */
struct connection *pool_take_pending(struct http_client *client,
				     const struct http_request *request);
