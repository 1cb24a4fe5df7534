#include "layers/remote/http/http.h"

#include <string.h>

#include "layers/remote/http/url.h"
#include "support/cleanup.h"
#include "support/io.h"

#define MAX_REDIRECTS 10
/* Bytes that move stop the clocks, but a trickle below about 8 KiB/s does not. */
#define CREDIT_NS_PER_BYTE ((uint64_t)125000)
/* How fast a server is expected to go through an upload that it commits. */
#define WORK_BYTES_PER_MS (10 * KIB)

/*
 * A dead connection and a cache that is busy filling are silent alike. The one needs a new request
 * and the other needs time, so each new request runs beside two earlier ones of these ages at most.
 */
#define EARLIER 2
#define NEWEST EARLIER
static const uint64_t max_age_ms[EARLIER] = { 600000, 60000 };

/* One call of http_send(). */
struct attempt {
	struct http_client *client;
	const struct http_request *request;
	struct backoff *backoff;
	struct connection *open[EARLIER + 1]; /* by age. Each may be NULL. */
	size_t leader;			      /* the one that last moved, or has ended */
	uint64_t silent_since_ns;
};

/* Only 307 and 308 ask for a body to be sent again. */
static bool is_redirect(const struct http_request *request, const struct http_response *response)
{
	long status = response->status;

	if (!response->fields[HTTP_LOCATION] || request->form)
		return false;
	return status == 307 || status == 308 || (!request->body && status >= 301 && status <= 303);
}

/* Makes @response ready for the request that its redirect asks for. */
static int follow(struct http_response *response, struct layerfs_error *err)
{
	CLEANUP(freep) char *target = url_resolve(response->url, response->fields[HTTP_LOCATION]);

	if (!target)
		return error_set(err, -EPROTO, "redirected to something that is no HTTP address");
	if (url_is_tls(response->url) && !url_is_tls(target) &&
	    !(url_is_loopback(response->url) && url_is_loopback(target)))
		return error_set(err, -EPROTO, "refused a redirect from TLS to plain HTTP");
	http_response_free(response);
	response->url = TAKE_PTR(target);
	response->redirected = true;
	return 0;
}

static int start(struct attempt *attempt, struct connection *connection, struct layerfs_error *err)
{
	attempt->backoff->traffic->requests++;
	attempt->silent_since_ns = now_ns();
	return connection_start(connection, attempt->request, err);
}

static int start_newest(struct attempt *attempt, struct layerfs_error *err)
{
	struct connection *connection = pool_borrow(attempt->client, attempt->backoff->failed_ns);

	attempt->open[NEWEST] = connection;
	if (!connection)
		return error_no_memory(err);
	connection->began_ns = now_ns();
	connection->redirects = 0;
	connection->response.url = strdup(attempt->request->url);
	return connection->response.url ? start(attempt, connection, err) : error_no_memory(err);
}

/* connection_step(), which follows redirects. */
static int step(struct attempt *attempt, struct connection *connection, struct layerfs_error *err)
{
	int ret = connection_step(connection, attempt->request, err);

	if (ret != 0 || !is_redirect(attempt->request, &connection->response))
		return ret;
	if (connection->redirects++ == MAX_REDIRECTS)
		return error_set(err, -ELOOP, "more than %d redirects", MAX_REDIRECTS);
	return follow(&connection->response, err)
		       ?: start(attempt, connection, err)
		       ?: CONNECTION_BUSY;
}

static void close_others(struct attempt *attempt)
{
	for (size_t i = 0; i < ARRAY_SIZE(attempt->open); i++)
		if (i != attempt->leader)
			connection_free(TAKE_PTR(attempt->open[i]));
}

static void credit_moved(struct attempt *attempt, struct connection *connection)
{
	uint64_t moved = TAKE_VALUE(connection->moved, 0), now = now_ns();
	uint64_t credit = MIN(moved * CREDIT_NS_PER_BYTE, now - attempt->silent_since_ns);

	attempt->silent_since_ns += credit;
	attempt->backoff->since_ns += credit;
}

/* Returns what the leader has come to. A passing failure of an earlier request is old news. */
static int step_all(struct attempt *attempt, struct layerfs_error *err)
{
	for (size_t i = 0; i < ARRAY_SIZE(attempt->open); i++) {
		struct connection *connection = attempt->open[i];
		int ret;

		if (!connection)
			continue;
		ret = step(attempt, connection, err);
		if (connection->moved || ret != CONNECTION_BUSY)
			attempt->leader = i;
		credit_moved(attempt, connection);
		if (connection->is_delivering) {
			attempt->leader = i;
			close_others(attempt);
			return ret;
		}
		if (ret == CONNECTION_BUSY)
			continue;
		if (i == NEWEST || (ret == 0 && !status_is_busy(connection->response.status)))
			return ret;
		connection_free(TAKE_PTR(attempt->open[i]));
		attempt->leader = NEWEST;
	}
	return CONNECTION_BUSY;
}

/* True for an upload, and for a whole file of which the caller already has the start. */
static bool would_start_over(const struct attempt *attempt)
{
	const struct connection *leader = attempt->open[attempt->leader];

	return attempt->request->body || (leader->is_delivering && leader->response.status == 200 &&
					  !leader->response.fields[HTTP_CONTENT_RANGE]);
}

/* Waits a moment, unless it has been silent for too long. */
static int wait_for_answer(struct attempt *attempt, struct layerfs_error *err)
{
	const struct http_request *request = attempt->request;
	struct backoff *backoff = attempt->backoff;
	struct connection *leader = attempt->open[attempt->leader];
	bool starts_over = would_start_over(attempt);
	uint64_t grace_ms = request->work_bytes / WORK_BYTES_PER_MS +
			    (status_is_success(leader->response.status) ? request->success_ms : 0);
	uint64_t stall_ms =
		grace_ms + (starts_over ? backoff_restart_ms(backoff) : backoff_stall_ms(backoff));
	int ret = backoff_check(backoff, grace_ms, err);

	if (ret < 0)
		return ret;
	if ((now_ns() - attempt->silent_since_ns) / NS_PER_MS > stall_ms) {
		backoff->restarts += starts_over;
		return error_set(err, REMOTE_AWAY, "no answer for %g s", (double)stall_ms / 1000);
	}
	connection_wait(leader);
	return 0;
}

/* Leaves the requests that may yet be answered to the next try. */
static void keep_pending(struct attempt *attempt)
{
	size_t kept = 0;

	for (size_t i = 0; i < ARRAY_SIZE(attempt->open) && kept < EARLIER; i++) {
		const struct connection *connection = attempt->open[i];

		if (!connection || connection->is_delivering || attempt->request->body ||
		    (now_ns() - connection->began_ns) / NS_PER_MS > max_age_ms[kept])
			continue;
		pool_keep_pending(attempt->client, attempt->request, TAKE_PTR(attempt->open[i]));
		kept++;
	}
}

/* The leader has ended with @ret. */
static int finish(struct attempt *attempt, int ret, struct http_response *response,
		  struct layerfs_error *err)
{
	struct connection *leader = TAKE_PTR(attempt->open[attempt->leader]);
	uint64_t took_ns = now_ns() - leader->began_ns;
	int taken = connection_deliver(leader, attempt->request, err);
	bool is_final = ret == 0 && !status_is_busy(leader->response.status);

	*response = TAKE_VALUE(leader->response, (struct http_response){ 0 });
	if (ret == 0)
		pool_give_back(attempt->client, leader);
	else
		connection_free(leader);
	if (!is_final)
		keep_pending(attempt);
	if (is_final && took_ns / NS_PER_MS > backoff_stall_ms(attempt->backoff))
		backoff_extend(attempt->backoff, took_ns);
	backoff_retry_after(attempt->backoff, response->retry_after);
	return taken < 0 ? taken : ret;
}

static int run(struct attempt *attempt, struct http_response *response, struct layerfs_error *err)
{
	int ret;

	while ((ret = step_all(attempt, err)) == CONNECTION_BUSY) {
		ret = wait_for_answer(attempt, err);
		if (ret == REMOTE_AWAY)
			keep_pending(attempt);
		if (ret < 0)
			return ret;
	}
	return finish(attempt, ret, response, err);
}

int http_send(struct http_client *client, const struct http_request *request,
	      struct http_response *response, struct backoff *backoff, struct layerfs_error *err)
{
	struct attempt attempt = { client, request, backoff, .leader = NEWEST };
	int ret;

	http_response_free(response);
	if (!request->url)
		return error_no_memory(err);
	for (size_t i = 0; i < EARLIER && !request->body; i++)
		attempt.open[i] = pool_take_pending(client, request);
	ret = start_newest(&attempt, err) ?: run(&attempt, response, err);
	for (size_t i = 0; i < ARRAY_SIZE(attempt.open); i++)
		connection_free(attempt.open[i]);
	if (ret == REMOTE_AWAY || ret == -ETIMEDOUT)
		pool_retire_idle(client);
	return ret;
}
