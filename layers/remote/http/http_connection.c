#include "layers/remote/http/http_connection.h"

#include <fcntl.h>
#include <string.h>

#include "layers/remote/http/url.h"
#include "support/cleanup.h"
#include "support/io.h"
#include "support/text.h"

#define MAX_HEADER_BYTES (256 * KIB)
#define MAX_IGNORED_BODY_BYTES (16 * KIB)
#define POLL_MS 50
/* So much of a body is progress, from which the next try can go on. */
#define HELD_BYTES (4 * KIB)

static void set_sent(struct connection *connection, uint64_t sent)
{
	/* The difference wraps around to count down. */
	progress_advance(connection->progress, sent - connection->sent, NULL);
	connection->sent = sent;
}

static void end_transfer(struct connection *connection, bool accepted)
{
	curl_multi_remove_handle(connection->multi, connection->easy);
	curl_slist_free_all(TAKE_PTR(connection->headers));
	if (!accepted)
		set_sent(connection, 0);
	connection->progress = NULL;
}

struct connection *connection_new(const char *ca_file)
{
	struct connection *connection = malloc(sizeof(*connection));

	if (!connection)
		return NULL;
	*connection = (struct connection){ now_ns(), ca_file, curl_multi_init(),
					   .easy = curl_easy_init() };
	if (connection->multi && connection->easy)
		return connection;
	connection_free(connection);
	return NULL;
}

void connection_free(struct connection *connection)
{
	if (!connection)
		return;
	/* libcurl may call back with what it has buffered. */
	connection->verdict = -ECANCELED;
	connection->err = NULL;
	end_transfer(connection, false);
	curl_easy_cleanup(connection->easy);
	curl_multi_cleanup(connection->multi);
	http_response_free(&connection->response);
	free(connection);
}

/* Joins the values of a repeated field with commas, as HTTP defines. */
static int copy_field(CURL *easy, const char *name, char **value, struct layerfs_error *err)
{
	struct curl_header *header;
	CURLHcode code;

	for (size_t i = 0;
	     (code = curl_easy_header(easy, name, i, CURLH_HEADER, -1, &header)) == CURLHE_OK;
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

static int read_head(struct connection *connection)
{
	static const char *const names[HTTP_FIELD_COUNT] = {
		[HTTP_CHALLENGE] = "WWW-Authenticate",
		[HTTP_CONTENT_RANGE] = "Content-Range",
		[HTTP_CONTENT_TYPE] = "Content-Type",
		[HTTP_ETAG] = "ETag",
		[HTTP_LOCATION] = "Location",
		[HTTP_RANGE] = "Range",
		[HTTP_LINK] = "Link",
		[HTTP_WARNING] = "Warning",
	};
	struct http_response *response = &connection->response;
	curl_off_t length = -1, retry_after = 0;
	int ret = 0;

	if (response->status)
		return 0;
	curl_easy_getinfo(connection->easy, CURLINFO_RESPONSE_CODE, &response->status);
	curl_easy_getinfo(connection->easy, CURLINFO_CONTENT_LENGTH_DOWNLOAD_T, &length);
	curl_easy_getinfo(connection->easy, CURLINFO_RETRY_AFTER, &retry_after);
	response->retry_after = (uint64_t)MAX(retry_after, 0);
	response->length = length < 0 ? UNKNOWN_SIZE : (uint64_t)length;
	for (size_t i = 0; ret == 0 && i < HTTP_FIELD_COUNT; i++)
		ret = copy_field(connection->easy, names[i], &response->fields[i], connection->err);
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

static int pass_on(struct connection *connection, const char *bytes, size_t len)
{
	const struct http_request *request = connection->request;
	struct http_response *response = &connection->response;

	if (!connection->is_delivering && response->body.count + len < HELD_BYTES)
		return append(&response->body, bytes, len, connection->err);
	connection->is_delivering = true;
	return connection_deliver(connection, request, connection->err)
		       ?: request->receive(request->context, response, (const uint8_t *)bytes, len,
					   connection->err);
}

static int take_body(struct connection *connection, const char *bytes, size_t len)
{
	const struct http_request *request = connection->request;
	struct http_response *response = &connection->response;
	bool success = status_is_success(response->status), wanted = success && request->limit;
	size_t limit = wanted ? request->limit : MAX_IGNORED_BODY_BYTES;

	if (success && request->receive)
		return pass_on(connection, bytes, len);
	if (response->body.count + len > limit && !wanted)
		return HTTP_ENOUGH;
	if (response->body.count + len > limit)
		return error_set(connection->err, -EFBIG,
				 "the answer is longer than the limit of %s",
				 size_text(limit).text);
	return append(&response->body, bytes, len, connection->err);
}

static size_t on_body(char *bytes, size_t one, size_t len, void *context)
{
	struct connection *connection = context;

	(void)one;
	connection->moved += len;
	if (!connection->verdict)
		connection->verdict = read_head(connection);
	if (!connection->verdict && len)
		connection->verdict = take_body(connection, bytes, len);
	return connection->verdict ? CURL_WRITEFUNC_ERROR : len;
}

static size_t on_header(char *bytes, size_t one, size_t len, void *context)
{
	struct connection *connection = context;

	(void)bytes, (void)one;
	connection->header_bytes += len;
	if (connection->header_bytes <= MAX_HEADER_BYTES)
		return len;
	connection->verdict =
		error_set(connection->err, -EPROTO, "the answer's headers do not end");
	return CURL_WRITEFUNC_ERROR;
}

static size_t on_upload(char *buf, size_t one, size_t room, void *context)
{
	struct connection *connection = context;
	const struct http_body *body = connection->request->body;
	size_t len = (size_t)MIN(room, body->size - connection->sent);

	(void)one;
	if (!connection->verdict && len)
		connection->verdict =
			http_body_read(body, buf, len, connection->sent, connection->err);
	if (connection->verdict)
		return CURL_READFUNC_ABORT;
	connection->moved += len;
	set_sent(connection, connection->sent + len);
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
#define SET(option, value) (failed |= curl_easy_setopt(connection->easy, option, value) != CURLE_OK)

static bool set_transport(struct connection *connection)
{
	bool failed = false;

	SET(CURLOPT_URL, connection->response.url);
	SET(CURLOPT_PROTOCOLS_STR, "http,https");
	SET(CURLOPT_DISALLOW_USERNAME_IN_URL, 1L);
	SET(CURLOPT_USERAGENT, "layerfs");
	SET(CURLOPT_NOSIGNAL, 1L);
	SET(CURLOPT_QUICK_EXIT, 1L); /* or hanging up waits for a name server */
	SET(CURLOPT_TCP_KEEPALIVE, 1L);
	SET(CURLOPT_SOCKOPTFUNCTION, on_socket);
	SET(CURLOPT_ERRORBUFFER, connection->detail);
	SET(CURLOPT_BUFFERSIZE, 256L * 1024);
	SET(CURLOPT_HEADERFUNCTION, on_header);
	SET(CURLOPT_HEADERDATA, connection);
	SET(CURLOPT_WRITEFUNCTION, on_body);
	SET(CURLOPT_WRITEDATA, connection);
	if (connection->ca_file)
		SET(CURLOPT_CAINFO, connection->ca_file);
	if (environment("SSL_CERT_DIR"))
		SET(CURLOPT_CAPATH, environment("SSL_CERT_DIR"));
	return !failed;
}

static bool set_method(struct connection *connection)
{
	const struct http_request *request = connection->request;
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
		SET(CURLOPT_READDATA, connection);
		SET(CURLOPT_SEEKFUNCTION, on_seek);
		SET(CURLOPT_SEEKDATA, connection);
	}
	return !failed;
}

static bool add_header(struct connection *connection, const char *header)
{
	struct curl_slist *longer = curl_slist_append(connection->headers, header);

	if (longer)
		connection->headers = longer;
	return longer;
}

static bool set_headers(struct connection *connection)
{
	const struct http_request *request = connection->request;
	const struct http_credentials *credentials = &request->credentials;
	bool failed = false;

	for (size_t i = 0; i < ARRAY_SIZE(request->headers) && request->headers[i]; i++)
		failed |= !add_header(connection, request->headers[i]);
	if (credentials->origin && url_same_origin(credentials->origin, connection->response.url)) {
		if (credentials->header)
			failed |= !add_header(connection, credentials->header);
		if (credentials->sigv4) {
			SET(CURLOPT_AWS_SIGV4, credentials->sigv4);
			SET(CURLOPT_USERNAME, credentials->access_key);
			SET(CURLOPT_PASSWORD, credentials->secret_key);
		}
	}
	SET(CURLOPT_HEADEROPT, (long)CURLHEADER_SEPARATE);
	SET(CURLOPT_HTTPHEADER, connection->headers);
	return !failed;
}

/* libcurl's own text can quote a URL or a proxy's password, except for a certificate. */
static int explain(const struct connection *connection, CURLcode code)
{
	const char *text = curl_easy_strerror(code);
	struct layerfs_error *err = connection->err;
	long cause = 0;

	curl_easy_getinfo(connection->easy, CURLINFO_HTTP_CONNECTCODE, &cause);
	if (cause >= 300)
		return error_set(err, cause == 403 || cause == 407 ? -EACCES : REMOTE_AWAY,
				 "the proxy answered %ld", cause);
	switch (code) {
	case CURLE_PEER_FAILED_VERIFICATION:
	case CURLE_SSL_CACERT_BADFILE:
		return error_set(err, -EKEYREJECTED,
				 "TLS: %s; SSL_CERT_FILE names the certificates to trust",
				 connection->detail[0] ? connection->detail : text);
	case CURLE_SSL_CONNECT_ERROR:
		if (strstr(connection->detail, "wrong version number"))
			return error_set(err, -EPROTOTYPE,
					 "the server speaks no TLS; use --plain-http or http://");
		break;
	case CURLE_OUT_OF_MEMORY:
		return error_no_memory(err);
	case CURLE_URL_MALFORMAT:
	case CURLE_LOGIN_DENIED:
		return error_set(err, -EPROTO, "cannot use the address: %s", text);
	case CURLE_COULDNT_CONNECT:
		curl_easy_getinfo(connection->easy, CURLINFO_OS_ERRNO, &cause);
		if (cause)
			return error_set(err, REMOTE_AWAY, "cannot connect: %s",
					 strerror((int)cause));
		break;
	default:
		break;
	}
	return error_set(err, REMOTE_AWAY, "%s", text);
}

int connection_start(struct connection *connection, const struct http_request *request,
		     struct layerfs_error *err)
{
	connection->request = request;
	connection->err = err;
	curl_easy_reset(connection->easy);
	connection->is_delivering = false;
	connection->header_bytes = connection->sent = 0;
	connection->progress = request->body ? request->body->progress : NULL;
	connection->verdict = 0;
	if (set_transport(connection) && set_method(connection) && set_headers(connection) &&
	    curl_multi_add_handle(connection->multi, connection->easy) == CURLM_OK)
		return 0;
	return error_set(err, -ENOMEM, "libcurl could not set up a request");
}

static int outcome(struct connection *connection)
{
	int left;
	const CURLMsg *message = curl_multi_info_read(connection->multi, &left);

	if (connection->verdict)
		return MIN(connection->verdict, 0);
	if (!message)
		return error_set(connection->err, REMOTE_AWAY,
				 "libcurl could not run the transfer");
	if (message->data.result != CURLE_OK)
		return explain(connection, message->data.result);
	return read_head(connection);
}

int connection_step(struct connection *connection, const struct http_request *request,
		    struct layerfs_error *err)
{
	int running = 0, ret;

	connection->request = request;
	connection->err = err;
	if (curl_multi_perform(connection->multi, &running) == CURLM_OK && running)
		return CONNECTION_BUSY;
	ret = outcome(connection);
	end_transfer(connection, ret == 0 && status_is_success(connection->response.status));
	return ret;
}

void connection_wait(struct connection *connection)
{
	if (curl_multi_poll(connection->multi, NULL, 0, POLL_MS, NULL) != CURLM_OK)
		pause_ns(POLL_MS * NS_PER_MS);
}
