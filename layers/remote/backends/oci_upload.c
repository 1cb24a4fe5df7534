/* Uploads a blob to a registry: POST, one PATCH, PUT. After a break it goes on where it can. */
#include <inttypes.h>
#include <sys/file.h>

#include "layers/remote/backends/oci.h"
#include "layers/remote/http/url.h"

#define OCTET_STREAM "Content-Type: application/octet-stream"
#define SIDECAR_SUFFIX "session"
#define MAX_SESSIONS 8
#define ABANDON_TIMEOUT_MS 2000

struct session {
	struct oci *oci;
	const struct upload *upload;
	struct backoff *backoff;
	char *url;	   /* as the registry last gave it; NULL if no session is open */
	uint64_t received; /* by the registry */
	unsigned opened;
	bool is_resumable; /* so that a later push can go on with it */
	bool is_saved;	   /* the sidecar is of this blob, and not of another part of the layer */
	bool is_inherited; /* from an earlier push */
	bool is_resumed;   /* @received is the registry's word */
	bool in_one_put;   /* since the registry has refused a PATCH */
	struct http_response response;
};

static const struct http_body no_body = { .bytes = "" };

char *oci_session_unpack(const char *saved, const char *location, const struct digest *digest,
			 const char *root)
{
	CLEANUP(freep) char *start = string_format("%s %s ", location, digest->text);
	const char *url = start && string_starts(saved, start) ? saved + strlen(start) : "";

	return is_header_token(url) && strstr(url, "://") && url_same_origin(url, root)
		       ? strdup(url)
		       : NULL;
}

/* An address elsewhere takes no credentials, so it is one itself, and is never stored. */
static void save(struct session *session)
{
	const struct upload *upload = session->upload;
	CLEANUP(freep) char *saved = NULL;

	if (!session->is_resumable)
		return;
	if (session->url && url_same_origin(session->url, oci_root(session->oci)))
		saved = string_format("%s %s %s", session->oci->remote.location,
				      upload->object->digest.text, session->url);
	if (saved)
		sidecar_write_private(upload->sidecar, SIDECAR_SUFFIX, saved);
	else if (session->is_saved)
		sidecar_remove(upload->sidecar, SIDECAR_SUFFIX);
	session->is_saved = saved;
}

/* The lock on the layer's file keeps one push from taking over the session of a living other. */
static void inherit(struct session *session)
{
	const struct upload *upload = session->upload;
	CLEANUP(freep) char *saved = NULL;

	session->is_resumable = upload->sidecar && flock(upload->body.fd, LOCK_EX | LOCK_NB) == 0;
	if (session->is_resumable)
		saved = sidecar_read(upload->sidecar, SIDECAR_SUFFIX);
	if (saved)
		session->url = oci_session_unpack(saved, session->oci->remote.location,
						  &upload->object->digest, oci_root(session->oci));
	session->is_saved = session->is_inherited = session->url;
}

/* Every answer in a session says where the next request goes. */
static int step(struct session *session, const struct http_request *request,
		struct layerfs_error *err)
{
	struct http_response *response = &session->response;
	int ret = oci_send(session->oci, request, response, session->backoff, err)
			  ?: http_check(response, err);
	char *next;

	if (ret < 0 || response->status == 201 || !response->fields[HTTP_LOCATION])
		return ret;
	next = url_resolve(response->url, response->fields[HTTP_LOCATION]);
	if (!next)
		return error_set(err, -EPROTO, "the registry gave the upload no HTTP address");
	/* Behind a proxy that ends TLS a registry may call itself http://. */
	if (url_is_tls(response->url) && !url_is_tls(next)) {
		free(next);
		return error_set(
			err, -EPROTO,
			"the registry wants the upload without TLS; if it is behind a proxy, "
			"have that set X-Forwarded-Proto");
	}
	free(session->url);
	session->url = next;
	save(session);
	return 0;
}

static void set_received(struct session *session, uint64_t received)
{
	struct progress *progress = session->upload->body.progress;

	progress_advance(progress, received - session->received, NULL); /* wraps, to count down */
	session->received = received;
}

static void forget(struct session *session)
{
	free(TAKE_PTR(session->url));
	session->is_inherited = session->is_resumed = false;
	set_received(session, 0);
	save(session);
}

/* Frees the registry of what it has received, if it listens. */
static void abandon(struct session *session)
{
	const struct http_request request = { "DELETE", session->url, .body = &no_body };
	struct backoff backoff = backoff_start(session->backoff);

	backoff.timeout_ms = ABANDON_TIMEOUT_MS;
	backoff.stops[STOP_COMMAND] = NULL;
	oci_send(session->oci, &request, &session->response, &backoff, NULL);
	forget(session);
}

/* Returns 1 if the registry has the blob. */
static int has_blob(struct session *session, struct layerfs_error *err)
{
	CLEANUP(freep) char *path = string_format("blobs/%s", session->upload->object->digest.text);
	struct http_response *response = &session->response;
	int ret = oci_send(session->oci, &(struct http_request){ "HEAD", .url = path }, response,
			   session->backoff, err)
			  ?: http_check(response, err);

	if (ret < 0)
		return ret == -ENOENT ? 0 : ret;
	if (response->length == UNKNOWN_SIZE)
		return !http_is_web_page(response);
	return response->length == session->upload->body.size;
}

/* Asks how far a broken upload got. Many registries have dropped it by then. */
static int resume(struct session *session, struct layerfs_error *err)
{
	int ret = step(session, &(struct http_request){ .url = session->url }, err);
	const char *range = session->response.fields[HTTP_RANGE];
	uint64_t received = 0;

	if (ret == REMOTE_AWAY || backoff_gave_up(ret))
		return ret;
	if (ret < 0 || !range || !upload_range_parse(range, strlen(range), &received) ||
	    received > session->upload->body.size || (received && session->in_one_put)) {
		forget(session);
		return 0;
	}
	session->is_resumed = true;
	set_received(session, received);
	return 0;
}

static int open_session(struct session *session, struct layerfs_error *err)
{
	int ret = step(session,
		       &(struct http_request){ "POST", "blobs/uploads/", .body = &no_body }, err);

	if (ret == 0 && !session->url)
		return error_set(err, REMOTE_AWAY, "the registry gave the upload no address");
	session->opened += ret == 0;
	return ret;
}

static int send_rest(struct session *session, struct layerfs_error *err)
{
	struct http_body rest = session->upload->body;
	char range[64];
	struct http_request request = { "PATCH",
					session->url,
					{ OCTET_STREAM, range },
					.body = &rest,
					.work_bytes = rest.size };
	int ret;

	snprintf(range, sizeof(range), "Content-Range: %" PRIu64 "-%" PRIu64, session->received,
		 rest.size - 1);
	rest.offset += session->received;
	rest.size -= session->received;
	ret = step(session, &request, err);
	if (ret == 0)
		session->received += rest.size;
	return ret;
}

static int close_session(struct session *session, struct layerfs_error *err)
{
	CLEANUP(freep)
	char *url =
		string_format("%s%cdigest=%s", session->url, strchr(session->url, '?') ? '&' : '?',
			      session->upload->object->digest.text);
	const struct http_body *body = session->in_one_put ? &session->upload->body : &no_body;
	const struct http_request request = {
		"PUT", url, { OCTET_STREAM }, .body = body, .work_bytes = session->upload->body.size
	};
	int ret = step(session, &request, err);

	if (ret == 0 && session->response.status != 201)
		return error_set(err, REMOTE_AWAY,
				 "the registry answered %ld to the end of the upload",
				 session->response.status);
	return ret;
}

/* Some registries take no PATCH, or only a short one. */
static bool refuses_patch(const struct session *session)
{
	long status = session->response.status;

	return !session->is_resumed && (status == 405 || status == 413 || status == 416);
}

static int send_and_close(struct session *session, struct layerfs_error *err)
{
	int ret = 0;

	if (session->received < session->upload->body.size && !session->in_one_put) {
		ret = send_rest(session, err);
		if (ret == -EPROTO && refuses_patch(session)) {
			session->in_one_put = true;
			abandon(session);
			return REMOTE_AWAY;
		}
	}
	return ret < 0 ? ret : close_session(session, err);
}

static bool refuses_size(const struct http_response *response)
{
	return response->status == 413 ||
	       strcmp(http_error_code(response).text, "SIZE_INVALID") == 0;
}

static int try_upload(struct session *session, struct layerfs_error *err)
{
	int ret = session->url ? resume(session, err) : 0;

	if (ret == 0 && !session->url && !session->upload->force)
		ret = has_blob(session, err);
	if (ret == 1) {
		set_received(session, session->upload->body.size);
		return session->opened ? 0 : ALREADY_THERE;
	}
	if (ret == 0 && !session->url)
		ret = open_session(session, err);
	if (ret < 0)
		return ret;
	ret = send_and_close(session, err);
	if ((ret == -EPROTO || ret == -EACCES) && refuses_size(&session->response))
		return BLOB_TOO_LARGE;
	/* The registry has lost the session, or what it has of it is not what we thought. */
	if (session->opened < MAX_SESSIONS &&
	    (ret == -ENOENT ||
	     (ret == -EPROTO && (session->is_inherited || session->response.status == 416)))) {
		abandon(session);
		return REMOTE_AWAY;
	}
	return ret;
}

/* A registry that does not mount the blob opens an upload instead. */
bool oci_mount_blob(struct remote *remote, const char *from, const struct digest *digest,
		    const struct backoff *policy)
{
	struct backoff backoff = backoff_start(policy);
	const struct upload nothing = { 0 };
	struct session session = { oci_of(remote), &nothing, .backoff = &backoff };
	CLEANUP(freep) char *start = string_format("oci://%s/", session.oci->name.host);
	CLEANUP(freep) char *repository = NULL;
	CLEANUP(freep) char *blob = url_escape(digest->text, ":");
	CLEANUP(freep) char *path = NULL;
	bool is_mounted;

	if (start && string_starts(from, start) && strcmp(from, remote->location) != 0)
		repository = url_escape(from + strlen(start), "/");
	if (repository && blob)
		path = string_format("blobs/uploads/?mount=%s&from=%s", blob, repository);
	is_mounted = path &&
		     step(&session, &(struct http_request){ "POST", path, .body = &no_body },
			  NULL) == 0 &&
		     session.response.status == 201;
	if (session.url)
		abandon(&session);
	http_response_free(&session.response);
	return is_mounted;
}

int oci_put_blob(struct remote *remote, const struct upload *upload, const struct backoff *policy,
		 struct layerfs_error *err)
{
	struct backoff backoff;
	struct session session = { oci_of(remote), upload, .backoff = &backoff };
	int ret = body_digest(&upload->body, &upload->object->digest, err);

	if (ret < 0)
		return ret;
	upload->object->size = upload->body.size;
	inherit(&session);
	backoff = backoff_start(policy);
	do
		ret = try_upload(&session, err);
	while (backoff_retry(&backoff, &ret, err));
	if (ret >= 0)
		free(TAKE_PTR(session.url));
	if (session.url && ret != -ETIMEDOUT && !(ret == -ECANCELED && session.is_resumable))
		abandon(&session);
	save(&session);
	http_response_free(&session.response);
	free(session.url);
	return ret;
}
