/* Uploads to S3: a large layer goes in parts, and a later push sends only the missing ones. */
#include <jansson.h>

#include "layers/remote/backends/s3.h"
#include "layers/remote/http/url.h"
#include "support/parallel.h"

#define PART_BYTES (16 * MIB)
#define MAX_PARTS 10000
#define PARALLEL_PARTS 4
#define MAX_ANSWER_BYTES MIB
/* S3 sends blanks while it joins the parts, which can take minutes. */
#define COMPLETION_MS ((uint64_t)15 * 60 * 1000)
#define RESULT "CompleteMultipartUploadResult"
#define ABORT_TIMEOUT_MS 2000
#define SIDECAR_SUFFIX "upload"

struct multipart {
	struct remote *remote;
	const struct upload *upload;
	const struct backoff *policy;
	uint64_t part_bytes;
	size_t part_count;

	pthread_mutex_t lock;
	/* The sidecar: {"remote": ..., "id": the upload's, escaped, "parts": {"1": its ETag, ...}}
	 */
	json_t *state;
	const char *id;
	json_t *parts;
};

/* CompleteMultipartUpload can fail after its status of 200 has been sent. */
static int check_answer(const struct http_request *request, const struct http_response *response,
			struct layerfs_error *err)
{
	struct error_code code = http_error_code(response);
	int ret = http_check(response, err);

	if (strcmp(code.text, "NoSuchUpload") == 0 || strcmp(code.text, "InvalidPart") == 0)
		return error_set(err, -ESTALE, "the server has lost the upload: %s", code.text);
	if (ret == 0 && code.text[0])
		return error_set(err, REMOTE_AWAY, "the server answered %s", code.text);
	if (ret == 0 && request->success_ms &&
	    !memmem(response->body.items ?: "", response->body.count, RESULT, strlen(RESULT)))
		return error_set(err, REMOTE_AWAY, "the answer ends before its result");
	return ret;
}

static int send_once(struct remote *remote, const struct remote_object *object, const char *query,
		     const struct http_request *request, struct http_response *response,
		     struct backoff *backoff, struct layerfs_error *err)
{
	int ret = s3_send(remote, object, query, request, response, backoff, err)
			  ?: check_answer(request, response, err);

	if (ret < 0 || strcmp(request->method, "PUT") != 0 || response->fields[HTTP_ETAG])
		return ret;
	/* A proxy or a maintenance page says 200 too. */
	if (*query || remote_compare_start(remote, object, request->body, backoff) < 0)
		return error_set(err, REMOTE_AWAY, "the server answered %ld, but gave no ETag",
				 response->status);
	return 0;
}

static int send_with_retries(struct remote *remote, const struct remote_object *object,
			     const char *query, struct http_request request,
			     struct http_response *response, const struct backoff *policy,
			     struct layerfs_error *err)
{
	if (!query)
		return error_no_memory(err);
	request.limit = MAX_ANSWER_BYTES;
	return RETRY(try, policy, err,
		     send_once(remote, object, query, &request, response, try, err));
}

static bool is_etag(const char *text)
{
	return text && is_header_token(text) && !strpbrk(text, "<>&");
}

bool s3_upload_unpack(json_t *state, const char *location, const char **id, json_t **parts)
{
	const char *own;

	if (json_unpack(state, "{s:s, s:s, s:o}", "remote", &own, "id", id, "parts", parts) < 0 ||
	    strcmp(own, location) != 0 || !is_header_token(*id) || strpbrk(*id, " &#"))
		return false;
	for (void *at = json_object_iter(*parts); at; at = json_object_iter_next(*parts, at))
		if (!is_etag(json_string_value(json_object_iter_value(at))))
			return false;
	return json_is_object(*parts);
}

/* Takes @state if it describes an upload to this remote. */
static bool adopt(struct multipart *multipart, json_t *state)
{
	json_decref(multipart->state);
	multipart->state = state;
	return s3_upload_unpack(state, multipart->remote->location, &multipart->id,
				&multipart->parts);
}

static void save(const struct multipart *multipart)
{
	CLEANUP(freep) char *text = json_dumps(multipart->state, JSON_COMPACT);

	if (text)
		sidecar_write(multipart->upload->sidecar, SIDECAR_SUFFIX, text);
}

static int create(struct multipart *multipart, struct layerfs_error *err)
{
	CLEANUP(http_response_free) struct http_response response = { 0 };
	const struct http_request request = { "POST", .body = &(struct http_body){ .bytes = "" } };
	CLEANUP(freep) char *escaped = NULL;
	char id[2048];
	int ret = send_with_retries(multipart->remote, multipart->upload->object,
				    "?uploads=", request, &response, multipart->policy, err);

	if (ret < 0)
		return ret;
	if (!xml_element(response.body.items, response.body.count, "UploadId", id, sizeof(id)))
		return error_set(err, -EPROTO, "the server gave the upload no ID");
	escaped = url_escape(id, "");
	if (!adopt(multipart, json_pack("{s:s, s:s, s:{}}", "remote", multipart->remote->location,
					"id", escaped, "parts")))
		return error_set(err, -EPROTO, "the upload's ID cannot be used");
	save(multipart);
	return 0;
}

/* Looks up the ETag of a part, after setting it unless @etag is NULL. */
static const char *part_etag(struct multipart *multipart, size_t index, const char *etag)
{
	LOCK_SCOPE(&multipart->lock);
	char number[24];

	snprintf(number, sizeof(number), "%zu", index + 1);
	if (is_etag(etag) && json_object_set_new(multipart->parts, number, json_string(etag)) == 0)
		save(multipart);
	return json_string_value(json_object_get(multipart->parts, number));
}

static int send_part(void *context, size_t index, struct layerfs_error *err)
{
	struct multipart *multipart = context;
	CLEANUP(http_response_free) struct http_response response = { 0 };
	CLEANUP(freep)
	char *query = string_format("?partNumber=%zu&uploadId=%s", index + 1, multipart->id);
	struct http_body part = multipart->upload->body;
	int ret;

	part.offset = index * multipart->part_bytes;
	part.size = MIN(multipart->part_bytes, part.size - part.offset);
	if (part_etag(multipart, index, NULL))
		return progress_advance(part.progress, part.size, err);
	ret = send_with_retries(
		multipart->remote, multipart->upload->object, query,
		(struct http_request){ "PUT", .body = &part, .work_bytes = part.size }, &response,
		multipart->policy, err);
	if (ret == 0 && !part_etag(multipart, index, response.fields[HTTP_ETAG]))
		return error_set(err, -EPROTO, "the server gave part %zu no ETag", index + 1);
	return ret;
}

static char *list_parts(struct multipart *multipart)
{
	char *text = NULL;
	size_t len;
	FILE *out = open_memstream(&text, &len);

	if (!out)
		return NULL;
	fputs("<CompleteMultipartUpload xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\">", out);
	for (size_t i = 0; i < multipart->part_count; i++)
		fprintf(out, "<Part><ETag>%s</ETag><PartNumber>%zu</PartNumber></Part>",
			part_etag(multipart, i, NULL), i + 1);
	fputs("</CompleteMultipartUpload>", out);
	if (fclose(out) == 0)
		return text;
	free(text);
	return NULL;
}

static int complete(struct multipart *multipart, struct layerfs_error *err)
{
	CLEANUP(http_response_free) struct http_response response = { 0 };
	CLEANUP(freep) char *query = string_format("?uploadId=%s", multipart->id);
	CLEANUP(freep) char *parts = list_parts(multipart);
	const struct http_body body = { parts, .size = parts ? strlen(parts) : 0 };
	const struct http_request request = { "POST",
					      .headers = { "Content-Type: application/xml" },
					      .body = &body, .success_ms = COMPLETION_MS,
					      .work_bytes = multipart->upload->body.size };

	if (!parts)
		return error_no_memory(err);
	return send_with_retries(multipart->remote, multipart->upload->object, query, request,
				 &response, multipart->policy, err);
}

/* Its parts are billed until it is completed or aborted. */
static void abort_upload(const struct multipart *multipart)
{
	CLEANUP(http_response_free) struct http_response response = { 0 };
	CLEANUP(freep) char *query = string_format("?uploadId=%s", multipart->id);
	struct backoff policy = *multipart->policy;

	policy.timeout_ms = ABORT_TIMEOUT_MS;
	send_with_retries(multipart->remote, multipart->upload->object, query,
			  (struct http_request){ .method = "DELETE" }, &response, &policy, NULL);
}

static int send_parts(struct multipart *multipart, struct layerfs_error *err)
{
	int ret = parallel_for(multipart->part_count, PARALLEL_PARTS, send_part, multipart, err);

	if (ret == 0)
		ret = complete(multipart, err);
	if (ret == -ESTALE)
		abort_upload(multipart);
	return ret;
}

static int put_in_parts(struct remote *remote, const struct upload *upload,
			const struct backoff *policy, struct layerfs_error *err)
{
	uint64_t part_bytes = MAX(PART_BYTES, div_round_up(upload->body.size, MAX_PARTS));
	struct multipart multipart = {
		remote,
		upload,
		policy,
		part_bytes,
		div_round_up(upload->body.size, part_bytes),
		.lock = PTHREAD_MUTEX_INITIALIZER,
	};
	CLEANUP(freep) char *saved = sidecar_read(upload->sidecar, SIDECAR_SUFFIX);
	int ret = -ESTALE;

	if (saved && adopt(&multipart, json_loads(saved, 0, NULL)))
		ret = send_parts(&multipart, err);
	for (int fresh = 0; fresh < 2 && (ret == -ESTALE || ret == -ENOENT); fresh++) {
		ret = create(&multipart, err);
		if (ret == 0)
			ret = send_parts(&multipart, err);
	}
	if (ret == 0)
		sidecar_remove(upload->sidecar, SIDECAR_SUFFIX);
	json_decref(multipart.state);
	return ret;
}

int s3_put(struct remote *remote, const struct upload *upload, const struct backoff *policy,
	   struct layerfs_error *err)
{
	CLEANUP(http_response_free) struct http_response response = { 0 };
	const struct http_request request = { "PUT", .body = &upload->body,
					      .work_bytes = upload->body.size };

	upload->object->size = upload->body.size;
	if (upload->sidecar && upload->body.size > PART_BYTES)
		return put_in_parts(remote, upload, policy, err);
	return send_with_retries(remote, upload->object, "", request, &response, policy, err);
}
