#include "layers/remote/http/exchange.h"

#include <fcntl.h>
#include <string.h>

#include "layers/remote/http/libcurl.h"
#include "layers/remote/http/url.h"
#include "support/cleanup.h"
#include "support/io.h"
#include "support/text.h"

#define MAX_HEADER_BYTES (256 * KIB)
#define MAX_IGNORED_BODY_BYTES (16 * KIB)
#define POLL_MS 50
/* So much of a body is progress, from which the next try can go on. */
#define HELD_BYTES (4 * KIB)

struct exchange {
	struct connection connection;
	CURLM *multi; /* holds the socket, and lets a wait be cut short */
	CURL *easy;

	/* Only during a call. */
	const struct http_request *request;
	struct layerfs_error *err;

	struct curl_slist *headers;
	size_t header_bytes;
	struct progress *progress; /* of the body */
	uint64_t sent;		   /* of the body */
	int verdict;		   /* why a callback ended the transfer */
	char detail[CURL_ERROR_SIZE];
};

static struct exchange *exchange_of(struct connection *connection)
{
	return CONTAINER_OF(connection, struct exchange, connection);
}

static struct exchange *enter(struct connection *connection, const struct http_request *request,
			      struct layerfs_error *err)
{
	struct exchange *exchange = exchange_of(connection);

	exchange->request = request;
	exchange->err = err;
	return exchange;
}

static void set_sent(struct exchange *exchange, uint64_t sent)
{
	progress_advance(exchange->progress, sent - exchange->sent,
			 NULL); /* wraps, to count down */
	exchange->sent = sent;
}

static void end_transfer(struct exchange *exchange, bool accepted)
{
	libcurl.multi_remove_handle(exchange->multi, exchange->easy);
	libcurl.slist_free_all(TAKE_PTR(exchange->headers));
	if (!accepted)
		set_sent(exchange, 0);
	exchange->progress = NULL;
}

struct connection *connection_new(void)
{
	struct exchange *exchange = malloc(sizeof(*exchange));

	if (!exchange)
		return NULL;
	*exchange = (struct exchange){ .connection.opened_ns = now_ns(),
				       .multi = libcurl.multi_init(),
				       .easy = libcurl.easy_init() };
	if (exchange->multi && exchange->easy)
		return &exchange->connection;
	connection_free(&exchange->connection);
	return NULL;
}

void connection_free(struct connection *connection)
{
	struct exchange *exchange;

	if (!connection)
		return;
	exchange = enter(connection, NULL, NULL);
	exchange->verdict = -ECANCELED; /* libcurl may call back with what it has buffered */
	end_transfer(exchange, false);
	libcurl.easy_cleanup(exchange->easy);
	libcurl.multi_cleanup(exchange->multi);
	http_response_free(&connection->response);
	free(exchange);
}

void http_response_free(struct http_response *response)
{
	for (size_t i = 0; i < HTTP_FIELD_COUNT; i++)
		free(response->fields[i]);
	free(response->url);
	free(response->body.items);
	*response = (struct http_response){ 0 };
}

/* Joins the values of a repeated field with commas, as HTTP defines. */
static int copy_field(CURL *easy, const char *name, char **value, struct layerfs_error *err)
{
	struct curl_header *header;
	CURLHcode code;

	for (size_t i = 0;
	     (code = libcurl.easy_header(easy, name, i, CURLH_HEADER, -1, &header)) == CURLHE_OK;
	     i++) {
		CLEANUP(freep) char *before = *value;

		if (before && strcmp(before, header->value) != 0)
			*value = string_format("%s, %s", before, header->value);
		else
			*value = strdup(header->value);
		if (!*value)
			return error_no_memory(err);
	}
	if (code == CURLHE_NOT_BUILT_IN)
		return error_set(err, -ELIBACC, "libcurl was built without its header API");
	return code == CURLHE_OUT_OF_MEMORY ? error_no_memory(err) : 0;
}

static int read_head(struct exchange *exchange)
{
	static const char *const names[HTTP_FIELD_COUNT] = {
		[HTTP_CHALLENGE] = "WWW-Authenticate",
		[HTTP_CONTENT_RANGE] = "Content-Range",
		[HTTP_CONTENT_TYPE] = "Content-Type",
		[HTTP_ETAG] = "ETag",
		[HTTP_LOCATION] = "Location",
		[HTTP_RANGE] = "Range",
		[HTTP_RETRY_AFTER] = "Retry-After",
		[HTTP_LINK] = "Link",
		[HTTP_WARNING] = "Warning",
	};
	struct http_response *response = &exchange->connection.response;
	curl_off_t length = -1;
	int ret = 0;

	if (response->status)
		return 0;
	libcurl.easy_getinfo(exchange->easy, CURLINFO_RESPONSE_CODE, &response->status);
	libcurl.easy_getinfo(exchange->easy, CURLINFO_CONTENT_LENGTH_DOWNLOAD_T, &length);
	response->length = length < 0 ? UNKNOWN_SIZE : (uint64_t)length;
	for (size_t i = 0; ret == 0 && i < HTTP_FIELD_COUNT; i++)
		ret = copy_field(exchange->easy, names[i], &response->fields[i], exchange->err);
	return ret;
}

int connection_deliver(struct connection *connection, const struct http_request *request,
		       struct layerfs_error *err)
{
	struct http_response *response = &connection->response;

	if (!request->receive || !status_is_success(response->status) || !response->body.count)
		return 0;
	return request->receive(request->context, response, (const uint8_t *)response->body.items,
				TAKE_VALUE(response->body.count, 0), err);
}

static int append(byte_list *body, const char *bytes, size_t len, struct layerfs_error *err)
{
	if (array_reserve(body, len + 1) < 0)
		return error_no_memory(err);
	memcpy(body->items + body->count, bytes, len);
	body->count += len;
	return 0;
}

static int pass_on(struct exchange *exchange, const char *bytes, size_t len)
{
	const struct http_request *request = exchange->request;
	struct connection *connection = &exchange->connection;
	struct http_response *response = &connection->response;

	if (!connection->is_delivering && response->body.count + len < HELD_BYTES)
		return append(&response->body, bytes, len, exchange->err);
	connection->is_delivering = true;
	return connection_deliver(connection, request, exchange->err)
		       ?: request->receive(request->context, response, (const uint8_t *)bytes, len,
					   exchange->err);
}

static int take_body(struct exchange *exchange, const char *bytes, size_t len)
{
	const struct http_request *request = exchange->request;
	struct http_response *response = &exchange->connection.response;
	bool success = status_is_success(response->status), wanted = success && request->limit;
	size_t limit = wanted ? request->limit : MAX_IGNORED_BODY_BYTES;

	if (success && request->receive)
		return pass_on(exchange, bytes, len);
	if (response->body.count + len > limit && !wanted)
		return HTTP_ENOUGH;
	if (response->body.count + len > limit)
		return error_set(exchange->err, -EFBIG, "the answer is longer than the limit of %s",
				 size_text(limit).text);
	return append(&response->body, bytes, len, exchange->err);
}

static size_t on_body(char *bytes, size_t one, size_t len, void *context)
{
	struct exchange *exchange = context;

	(void)one;
	exchange->connection.moved += len;
	if (!exchange->verdict)
		exchange->verdict = read_head(exchange);
	if (!exchange->verdict && len)
		exchange->verdict = take_body(exchange, bytes, len);
	return exchange->verdict ? CURL_WRITEFUNC_ERROR : len;
}

static size_t on_header(char *bytes, size_t one, size_t len, void *context)
{
	struct exchange *exchange = context;

	(void)bytes, (void)one;
	exchange->header_bytes += len;
	if (exchange->header_bytes <= MAX_HEADER_BYTES)
		return len;
	exchange->verdict = error_set(exchange->err, -EPROTO, "the answer's headers do not end");
	return CURL_WRITEFUNC_ERROR;
}

int http_body_read(const struct http_body *body, void *buf, size_t len, uint64_t at,
		   struct layerfs_error *err)
{
	int ret = 0;

	if (body->bytes)
		memcpy(buf, (const char *)body->bytes + body->offset + at, len);
	else
		ret = pread_exact(body->fd, buf, len, body->offset + at);
	return ret < 0 ? error_cause(err, ret, "cannot read what to send") : 0;
}

static size_t on_upload(char *buf, size_t one, size_t room, void *context)
{
	struct exchange *exchange = context;
	const struct http_body *body = exchange->request->body;
	size_t len = (size_t)MIN(room, body->size - exchange->sent);

	(void)one;
	if (!exchange->verdict && len)
		exchange->verdict = http_body_read(body, buf, len, exchange->sent, exchange->err);
	if (exchange->verdict)
		return CURL_READFUNC_ABORT;
	exchange->connection.moved += len;
	set_sent(exchange, exchange->sent + len);
	return len;
}

/* libcurl starts over by itself when a connection that it reused turns out to be closed. */
static int on_seek(void *context, curl_off_t offset, int whence)
{
	if (whence != SEEK_SET)
		return CURL_SEEKFUNC_CANTSEEK;
	set_sent(context, (uint64_t)offset);
	return CURL_SEEKFUNC_OK;
}

static int on_socket(void *context, curl_socket_t fd, curlsocktype purpose)
{
	(void)context, (void)purpose;
	return fcntl(fd, F_SETFD, FD_CLOEXEC) < 0 ? CURL_SOCKOPT_ERROR : CURL_SOCKOPT_OK;
}

/* In the functions below, `failed` is set if libcurl refuses an option. */
#define SET(option, value)                                                                         \
	(failed |= libcurl.easy_setopt(exchange->easy, option, value) != CURLE_OK)

static bool set_transport(struct exchange *exchange, const char *ca_file)
{
	bool failed = false;

	SET(CURLOPT_URL, exchange->connection.response.url);
	SET(CURLOPT_PROTOCOLS_STR, "http,https");
	SET(CURLOPT_DISALLOW_USERNAME_IN_URL, 1L);
	SET(CURLOPT_USERAGENT, "layerfs");
	SET(CURLOPT_NOSIGNAL, 1L);
	SET(CURLOPT_QUICK_EXIT, 1L); /* or hanging up waits for a name server */
	SET(CURLOPT_TCP_KEEPALIVE, 1L);
	SET(CURLOPT_SOCKOPTFUNCTION, on_socket);
	SET(CURLOPT_ERRORBUFFER, exchange->detail);
	SET(CURLOPT_BUFFERSIZE, 256L * 1024);
	SET(CURLOPT_HEADERFUNCTION, on_header);
	SET(CURLOPT_HEADERDATA, exchange);
	SET(CURLOPT_WRITEFUNCTION, on_body);
	SET(CURLOPT_WRITEDATA, exchange);
	if (ca_file)
		SET(CURLOPT_CAINFO, ca_file);
	if (environment("SSL_CERT_DIR"))
		SET(CURLOPT_CAPATH, environment("SSL_CERT_DIR"));
	return !failed;
}

static bool set_method(struct exchange *exchange)
{
	const struct http_request *request = exchange->request;
	bool failed = false;

	SET(CURLOPT_RANGE, request->range);
	if (request->method && strcmp(request->method, "HEAD") == 0)
		SET(CURLOPT_NOBODY, 1L);
	else
		SET(CURLOPT_CUSTOMREQUEST, request->method);
	if (request->form)
		SET(CURLOPT_COPYPOSTFIELDS, request->form);
	if (request->body) {
		SET(CURLOPT_UPLOAD, 1L);
		SET(CURLOPT_INFILESIZE_LARGE, (curl_off_t)request->body->size);
		SET(CURLOPT_UPLOAD_BUFFERSIZE, 512L * 1024);
		SET(CURLOPT_EXPECT_100_TIMEOUT_MS, 250L);
		SET(CURLOPT_READFUNCTION, on_upload);
		SET(CURLOPT_READDATA, exchange);
		SET(CURLOPT_SEEKFUNCTION, on_seek);
		SET(CURLOPT_SEEKDATA, exchange);
	}
	return !failed;
}

static bool add_header(struct exchange *exchange, const char *header)
{
	struct curl_slist *longer = libcurl.slist_append(exchange->headers, header);

	if (longer)
		exchange->headers = longer;
	return longer;
}

static bool set_headers(struct exchange *exchange)
{
	const struct http_request *request = exchange->request;
	const struct http_credentials *credentials = &request->credentials;
	bool failed = false;

	for (size_t i = 0; i < ARRAY_SIZE(request->headers) && request->headers[i]; i++)
		failed |= !add_header(exchange, request->headers[i]);
	if (credentials->origin &&
	    url_same_origin(credentials->origin, exchange->connection.response.url)) {
		if (credentials->header)
			failed |= !add_header(exchange, credentials->header);
		if (credentials->sigv4) {
			SET(CURLOPT_AWS_SIGV4, credentials->sigv4);
			SET(CURLOPT_USERNAME, credentials->access_key);
			SET(CURLOPT_PASSWORD, credentials->secret_key);
		}
	}
	SET(CURLOPT_HEADEROPT, (long)CURLHEADER_SEPARATE);
	SET(CURLOPT_HTTPHEADER, exchange->headers);
	return !failed;
}

/* libcurl's own text can quote a URL or a proxy's password, except for a certificate. */
static int explain(const struct exchange *exchange, CURLcode code)
{
	const char *text = libcurl.easy_strerror(code);
	struct layerfs_error *err = exchange->err;
	long cause = 0;

	libcurl.easy_getinfo(exchange->easy, CURLINFO_HTTP_CONNECTCODE, &cause);
	if (cause >= 300)
		return error_set(err, cause == 403 || cause == 407 ? -EACCES : REMOTE_AWAY,
				 "the proxy answered %ld", cause);
	switch (code) {
	case CURLE_PEER_FAILED_VERIFICATION:
	case CURLE_SSL_CACERT_BADFILE:
		return error_set(err, -EKEYREJECTED,
				 "TLS: %s; SSL_CERT_FILE names the certificates to trust",
				 exchange->detail[0] ? exchange->detail : text);
	case CURLE_SSL_CONNECT_ERROR:
		if (strstr(exchange->detail, "wrong version number"))
			return error_set(err, -EPROTOTYPE,
					 "the server speaks no TLS; use --plain-http or http://");
		break;
	case CURLE_OUT_OF_MEMORY:
		return error_no_memory(err);
	case CURLE_URL_MALFORMAT:
	case CURLE_LOGIN_DENIED:
		return error_set(err, -EPROTO, "cannot use the address: %s", text);
	case CURLE_COULDNT_CONNECT:
		libcurl.easy_getinfo(exchange->easy, CURLINFO_OS_ERRNO, &cause);
		if (cause)
			return error_set(err, REMOTE_AWAY, "cannot connect: %s",
					 strerror((int)cause));
		break;
	default:
		break;
	}
	return error_set(err, REMOTE_AWAY, "%s", text);
}

int connection_start(struct connection *connection, const char *ca_file,
		     const struct http_request *request, struct layerfs_error *err)
{
	struct exchange *exchange = enter(connection, request, err);

	libcurl.easy_reset(exchange->easy);
	connection->is_delivering = false;
	exchange->header_bytes = exchange->sent = 0;
	exchange->progress = request->body ? request->body->progress : NULL;
	exchange->verdict = 0;
	if (set_transport(exchange, ca_file) && set_method(exchange) && set_headers(exchange) &&
	    libcurl.multi_add_handle(exchange->multi, exchange->easy) == CURLM_OK)
		return 0;
	return error_set(err, -ENOMEM, "libcurl could not set up a request");
}

static int outcome(struct exchange *exchange)
{
	int left;
	const CURLMsg *message = libcurl.multi_info_read(exchange->multi, &left);

	if (exchange->verdict)
		return MIN(exchange->verdict, 0);
	if (!message)
		return error_set(exchange->err, REMOTE_AWAY, "libcurl could not run the transfer");
	if (message->data.result != CURLE_OK)
		return explain(exchange, message->data.result);
	return read_head(exchange);
}

int connection_step(struct connection *connection, const struct http_request *request,
		    struct layerfs_error *err)
{
	struct exchange *exchange = enter(connection, request, err);
	int running = 0, ret;

	if (libcurl.multi_perform(exchange->multi, &running) == CURLM_OK && running)
		return CONNECTION_BUSY;
	ret = outcome(exchange);
	end_transfer(exchange, ret == 0 && status_is_success(connection->response.status));
	return ret;
}

void connection_wait(struct connection *connection)
{
	if (libcurl.multi_poll(exchange_of(connection)->multi, NULL, 0, POLL_MS, NULL) != CURLM_OK)
		pause_ns(POLL_MS * NS_PER_MS);
}
