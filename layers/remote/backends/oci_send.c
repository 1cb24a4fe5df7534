/* Getting through to a registry: TLS or not, and a new login when it refuses the last. */
#include "layers/remote/backends/oci.h"
#include "layers/remote/http/url.h"

/* A token can expire on its way, so a fresh one may be refused too. */
#define MAX_LOGINS 3
/* After a 400 or 403, which may well have another cause. */
#define MAX_DOUBTFUL_LOGINS 2
#define SAYS "the registry says: "

const char *oci_root(const struct oci *oci)
{
	return oci->remote.plain_http ? oci->plain_root : oci->tls_root;
}

/*
 * A registry on loopback may be plain. That is tried first, without credentials, since setting up
 * TLS costs far more; a TLS server hangs up or says 400, and a proxy reports its hanging up as 502.
 */
static int learn_scheme(struct oci *oci, struct backoff *backoff, struct layerfs_error *err)
{
	CLEANUP(http_response_free) struct http_response response = { 0 };
	struct http_request probe = { .url = oci->plain_root };
	struct layerfs_error plain_err = { 0 };
	int plain = http_send(oci->remote.http, &probe, &response, backoff, &plain_err), ret;

	if (plain == 0 && response.status != 400 && response.status != 502) {
		oci->remote.plain_http = true;
		oci->scheme_known = true;
		return 0;
	}
	if (plain == 0 && response.status == 502)
		plain = http_check(&response, &plain_err);
	probe.url = oci->tls_root;
	ret = http_send(oci->remote.http, &probe, &response, backoff, err);
	if (ret == -EPROTOTYPE && plain < 0)
		return error_set(err, plain, "%s", plain_err.message);
	if (ret == 0)
		oci->scheme_known = true;
	return ret;
}

int oci_ping(struct remote *remote, struct backoff *backoff, struct layerfs_error *err)
{
	CLEANUP(http_response_free) struct http_response response = { 0 };
	const struct http_request request = { .url = oci_root(oci_of(remote)) };
	int ret = http_send(remote->http, &request, &response, backoff, err);

	if (ret == 0 && response.status != 401)
		ret = http_check(&response, err);
	return ret < 0 ? error_context(err, ret, "there is no registry") : 0;
}

static bool is_new_warning(struct oci *oci, const char *warning)
{
	LOCK_SCOPE(&oci->lock);
	const struct digest digest = digest_of(warning, strlen(warning));

	for (struct digest *seen = oci->warnings; seen < oci->warnings + OCI_WARNINGS; seen++) {
		if (strcmp(seen->text, digest.text) == 0)
			return false;
		if (!seen->text[0]) {
			*seen = digest;
			return true;
		}
	}
	return false;
}

/* But none that repeats the credentials, or that could hold a signed URL. */
static void pass_on_warnings(struct oci *oci, const struct http_response *response,
			     const char *authorization)
{
	const char *text = response->fields[HTTP_WARNING];
	char said[1024] = SAYS, *warning = said + strlen(SAYS);

	if (!text || !oci->remote.warn || response->redirected ||
	    (authorization && strstr(text, strrchr(authorization, ' ') + 1)))
		return;
	for (size_t i = 0; i < OCI_WARNINGS && warning_parse(text, strlen(text), i, warning,
							     sizeof(said) - strlen(SAYS));
	     i++)
		if (*warning && !strchr(warning, '=') && is_new_warning(oci, warning))
			oci->remote.warn(oci->remote.listener, &oci->remote, said);
}

/* A 400 that is plainly about something else than the login. */
static bool is_about_content(const struct http_response *response)
{
	static const char *const topics[] = { "BLOB_", "DIGEST_", "MANIFEST_",
					      "NAME_", "SIZE_",	  "TAG_" };
	const struct error_code code = http_error_code(response);

	for (size_t i = 0; i < ARRAY_SIZE(topics); i++)
		if (string_starts(code.text, topics[i]))
			return true;
	return false;
}

/* Of a login that has expired, ECR says 403 and ECR Public 400. */
static bool refuses_login(const struct oci *oci, const struct http_response *response,
			  const struct credentials *credentials)
{
	long status = response->status;

	/* Where a redirect leads, nobody may ask for the registry's credentials. */
	return (status == 401 || status == 403 ||
		(status == 400 && credentials->header && !is_about_content(response))) &&
	       url_same_origin(response->url, oci_root(oci));
}

/* No login has helped. The caller makes sense of all answers but these. */
static int final_refusal(const struct http_response *response,
			 const struct credentials *credentials, struct layerfs_error *err)
{
	if (response->status == 401)
		return blame_problem(error_set(err, -EACCES, "the registry refuses access"),
				     credentials->problem, err);
	if (response->status == 403 && credentials->problem)
		return blame_problem(http_check(response, err), credentials->problem, err);
	return 0;
}

static int send_logged_in(struct oci *oci, struct http_request request,
			  struct http_response *response, struct backoff *backoff,
			  struct layerfs_error *err)
{
	CLEANUP(credentials_releasep) struct credentials *credentials = NULL;
	int ret = credentials_get(oci->credentials, backoff, &credentials, err);

	for (int logins = 0; ret == 0; logins++) {
		request.credentials =
			(struct http_credentials){ oci_root(oci), .header = credentials->header };
		ret = http_send(oci->remote.http, &request, response, backoff, err);
		pass_on_warnings(oci, response, credentials->header);
		if (ret < 0)
			break;
		if (!refuses_login(oci, response, credentials)) {
			credentials_accepted(oci->credentials);
			break;
		}
		oci_save_challenge(oci, response);
		if (logins >= (response->status == 401 ? MAX_LOGINS : MAX_DOUBTFUL_LOGINS))
			return final_refusal(response, credentials, err);
		ret = credentials_replace(oci->credentials, backoff, &credentials, err);
		if (ret == CREDENTIALS_UNCHANGED)
			return final_refusal(response, credentials, err);
	}
	return ret;
}

int oci_send(struct oci *oci, const struct http_request *request, struct http_response *response,
	     struct backoff *backoff, struct layerfs_error *err)
{
	struct http_request addressed = *request;
	CLEANUP(freep) char *url = NULL;
	int ret = oci->scheme_known ? 0 : learn_scheme(oci, backoff, err);

	if (ret < 0)
		return ret;
	if (request->url && !strstr(request->url, "://")) {
		url = string_format("%s%s/%s", oci_root(oci), oci->name.path, request->url);
		addressed.url = url;
	}
	ret = send_logged_in(oci, addressed, response, backoff, err);
	if (ret == -EACCES && err)
		error_format(err, ret, 0, "%s; see 'docker login %s'", err->message,
			     oci->name.host);
	return ret;
}
