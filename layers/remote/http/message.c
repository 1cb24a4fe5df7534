#include "layers/remote/http/message.h"

#include <inttypes.h>
#include <string.h>

#include "support/cleanup.h"
#include "support/io.h"
#include "support/text.h"

DEFINE_CLEANUP(EVP_MD_CTX *, EVP_MD_CTX_free)

int http_body_read(const struct http_body *body, void *buf, size_t len, uint64_t at,
		   struct layerfs_error *err)
{
	int ret = 0;

	if (body->make)
		return body->make(body->source, buf, len, body->offset + at, err);
	if (body->bytes)
		memcpy(buf, (const char *)body->bytes + body->offset + at, len);
	else
		ret = pread_exact(body->fd, buf, len, body->offset + at);
	return ret < 0 ? error_cause(err, ret, "cannot read what to send") : 0;
}

int http_body_hash(const struct http_body *body, const EVP_MD *type, uint8_t *hash,
		   struct layerfs_error *err)
{
	CLEANUP(EVP_MD_CTX_freep) EVP_MD_CTX *state = EVP_MD_CTX_new();
	bool works = state && EVP_DigestInit_ex(state, type, NULL);
	uint8_t buf[64 * KIB];

	for (uint64_t done = 0; works && done < body->size; done += sizeof(buf)) {
		size_t len = (size_t)MIN(sizeof(buf), body->size - done);
		int ret = http_body_read(body, buf, len, done, err)
				  ?: progress_advance(body->progress, 0, err);

		if (ret < 0)
			return ret;
		works = EVP_DigestUpdate(state, buf, len);
	}
	if (!works || !EVP_DigestFinal_ex(state, hash, NULL))
		return error_set(err, -ELIBACC, "OpenSSL offers no %s", EVP_MD_get0_name(type));
	return 0;
}

void http_response_free(struct http_response *response)
{
	for (size_t i = 0; i < HTTP_FIELD_COUNT; i++)
		free(response->fields[i]);
	free(response->url);
	free(response->body.items);
	*response = (struct http_response){ 0 };
}

static int code_of_status(const struct http_response *response)
{
	long status = response->status;

	/* A body cannot follow these redirects, and maintenance pages use them. */
	if (status_is_busy(status) || status == 302 || status == 303)
		return REMOTE_AWAY;
	if (status == 404 || status == 410)
		return -ENOENT;
	if (status == 401 || status == 403)
		return -EACCES;
	return -EPROTO;
}

int http_check(const struct http_response *response, struct layerfs_error *err)
{
	struct error_code code;
	char wish[64] = "";

	if (status_is_success(response->status))
		return 0;
	code = http_error_code(response);
	if (response->retry_after)
		snprintf(wish, sizeof(wish), ", and asks to wait %" PRIu64 " s",
			 response->retry_after);
	return error_set(err, code_of_status(response), "the server answered %ld%s%s%s%s",
			 response->status, code.text[0] ? " " : "", code.text,
			 response->redirected ? " after a redirect" : "", wish);
}

bool http_link_expired(const struct http_response *response)
{
	long status = response->status;

	return response->redirected &&
	       (status == 400 || status == 401 || status == 403 || status == 410);
}

bool http_is_web_page(const struct http_response *response)
{
	return string_starts(response->fields[HTTP_CONTENT_TYPE] ?: "", "text/html");
}
