#include "layers/remote/http/pool.h"

#include <string.h>
#include <sys/resource.h>

#include "support/cleanup.h"
#include "support/io.h"
#include "support/text.h"

#define MAX_IDLE_CONNECTIONS 16
#define MAX_PENDING_REQUESTS 256
/* Each has three, and local reads must be left enough. */
#define DESCRIPTORS_PER_PENDING 32
/* By then its caller has been served elsewhere, or is gone. */
#define UNCLAIMED_NS (90000 * NS_PER_MS)

struct pending {
	struct connection *connection;
	char *key;
	uint64_t kept_ns;
};

struct http_client {
	const char *ca_file;
	_Atomic uint64_t failed_ns;

	pthread_mutex_t lock; /* for all below */
	struct connection *idle[MAX_IDLE_CONNECTIONS];
	size_t idle_count;
	ARRAY(struct pending) pending; /* in the order in which they were kept */
};

int http_client_new(const char *ca_file, struct http_client **out, struct layerfs_error *err)
{
	struct http_client *client;
	CURLcode code = curl_global_init(CURL_GLOBAL_DEFAULT);

	if (code != CURLE_OK)
		return error_set(err, -ELIBACC, "cannot start libcurl: %s",
				 curl_easy_strerror(code));
	client = malloc(sizeof(*client));
	if (!client)
		return error_no_memory(err);
	*client = (struct http_client){
		.ca_file = ca_file ? ca_file : environment("SSL_CERT_FILE"),
		.lock = PTHREAD_MUTEX_INITIALIZER,
	};
	*out = client;
	return 0;
}

static struct connection *remove_pending(struct http_client *client, size_t index)
{
	struct pending *pending = &client->pending.items[index];
	struct connection *connection = pending->connection;

	free(pending->key);
	memmove(pending, pending + 1, (--client->pending.count - index) * sizeof(*pending));
	return connection;
}

void http_client_free(struct http_client *client)
{
	if (!client)
		return;
	for (size_t i = 0; i < client->idle_count; i++)
		connection_free(client->idle[i]);
	while (client->pending.count)
		connection_free(remove_pending(client, client->pending.count - 1));
	free(client->pending.items);
	free(client);
}

struct connection *pool_borrow(struct http_client *client, uint64_t failed_ns)
{
	LOCK_SCOPE(&client->lock);

	while (client->idle_count) {
		struct connection *connection = client->idle[--client->idle_count];

		if (connection->opened_ns > failed_ns && connection->opened_ns > client->failed_ns)
			return connection;
		connection_free(connection);
	}
	return connection_new(client->ca_file);
}

void pool_give_back(struct http_client *client, struct connection *connection)
{
	LOCK_SCOPE(&client->lock);

	if (client->idle_count < MAX_IDLE_CONNECTIONS)
		client->idle[client->idle_count++] = connection;
	else
		connection_free(connection);
}

void pool_retire_idle(struct http_client *client)
{
	client->failed_ns = now_ns();
}

static char *key_of(const struct http_request *request)
{
	return string_format("%s\n%s\n%s\n%s", request->method ?: "", request->url,
			     request->range ?: "", request->form ?: "");
}

static bool has_room(const struct http_client *client)
{
	struct rlimit limit = { 0 };

	getrlimit(RLIMIT_NOFILE, &limit);
	return client->pending.count <
	       MIN(limit.rlim_cur / DESCRIPTORS_PER_PENDING, MAX_PENDING_REQUESTS);
}

void pool_keep_pending(struct http_client *client, const struct http_request *request,
		       struct connection *connection)
{
	LOCK_SCOPE(&client->lock);
	char *key = connection && has_room(client) ? key_of(request) : NULL;

	if (key && array_push(&client->pending, (struct pending){ connection, key, now_ns() }) == 0)
		return;
	free(key);
	connection_free(connection);
}

struct connection *pool_take_pending(struct http_client *client, const struct http_request *request)
{
	LOCK_SCOPE(&client->lock);
	CLEANUP(freep) char *key = client->pending.count ? key_of(request) : NULL;

	while (client->pending.count && now_ns() - client->pending.items[0].kept_ns > UNCLAIMED_NS)
		connection_free(remove_pending(client, 0));
	for (size_t i = 0; key && i < client->pending.count; i++)
		if (strcmp(client->pending.items[i].key, key) == 0)
			return remove_pending(client, i);
	return NULL;
}
