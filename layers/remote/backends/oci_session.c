/* Getting through to a registry: TLS or not, and Basic or bearer authentication. */
#include <jansson.h>

#include "layers/remote/backends/docker_config.h"
#include "layers/remote/backends/oci.h"
#include "layers/remote/http/url.h"

#define MAX_TOKEN_ANSWER_BYTES MIB
/* A token can expire on its way, so a fresh one may be refused too. */
#define MAX_LOGINS 3
#define SAYS "the registry says: "

const char *oci_root(const struct oci *oci)
{
	return oci->remote.plain_http ? oci->plain_root : oci->tls_root;
}

/*
 * A registry on loopback may be plain. That is tried first, without credentials, since setting up
 * TLS costs far more; a TLS server hangs up or says 400, and a proxy reports its hanging up as 502.
 */
static int learn_scheme(struct oci *oci, struct patience *patience, struct layerfs_error *err)
{
	CLEANUP(http_response_free) struct http_response response = { 0 };
	struct http_request probe = { .url = oci->plain_root };
	struct layerfs_error plain_err = { 0 };
	int plain = http_send(oci->remote.http, &probe, &response, patience, &plain_err), ret;

	if (plain == 0 && response.status != 400 && response.status != 502) {
		oci->remote.plain_http = true;
		oci->scheme_known = true;
		return 0;
	}
	if (plain == 0 && response.status == 502)
		plain = http_check(&response, &plain_err);
	probe.url = oci->tls_root;
	ret = http_send(oci->remote.http, &probe, &response, patience, err);
	if (ret == -EPROTOTYPE && plain < 0)
		return error_set(err, plain, "%s", plain_err.message);
	if (ret == 0)
		oci->scheme_known = true;
	return ret;
}

int oci_ping(struct remote *remote, struct patience *patience, struct layerfs_error *err)
{
	CLEANUP(http_response_free) struct http_response response = { 0 };
	const struct http_request request = { .url = oci_root(oci_of(remote)) };
	int ret = http_send(remote->http, &request, &response, patience, err);

	if (ret == 0 && response.status != 401)
		ret = http_check(&response, err);
	return ret < 0 ? error_context(err, ret, "there is no registry") : 0;
}

int oci_token_parse(const char *text, size_t len, char **authorization, struct layerfs_error *err)
{
	json_auto_t *answer = json_loadb(text ?: "", len, 0, NULL);
	const char *token = json_string_value(json_object_get(answer, "token"));

	if (!token || !*token)
		token = json_string_value(json_object_get(answer, "access_token"));
	if (!token || !is_header_token(token))
		return error_set(err, -EPROTO, "its answer holds no token");
	*authorization = string_format("Authorization: Bearer %s", token);
	return *authorization ? 0 : error_no_memory(err);
}

/* Appends "&name=value" to *@form, which becomes NULL without memory. */
static void add_field(char **form, const char *name, const char *value)
{
	CLEANUP(freep) char *escaped = url_escape(value, ":/,");
	CLEANUP(freep) char *before = *form;

	*form = before && escaped
			? string_format("%s%s%s=%s", before, *before ? "&" : "", name, escaped)
			: NULL;
}

static char *token_form(const struct oci *oci, const struct challenge *challenge,
			const struct login *login)
{
	char scopes[MAX_LOCATION_BYTES + 32], *form = strdup(""), *rest = scopes;

	if (challenge->scope[0])
		snprintf(scopes, sizeof(scopes), "%s", challenge->scope);
	else
		snprintf(scopes, sizeof(scopes), "repository:%s:pull%s", oci->parts.path,
			 oci->pushing ? ",push" : "");
	if (challenge->service[0])
		add_field(&form, "service", challenge->service);
	/* OAuth 2 takes all scopes in one field; a GET takes one in each. */
	while (rest)
		add_field(&form, "scope", strsep(&rest, login->identity_token ? "" : " "));
	add_field(&form, "client_id", "layerfs");
	if (login->identity_token) {
		add_field(&form, "grant_type", "refresh_token");
		add_field(&form, "refresh_token", login->identity_token);
	}
	return form;
}

static bool realm_is_safe(const struct oci *oci, const char *realm)
{
	if (url_is_tls(realm))
		return true;
	if (url_is_loopback(oci->tls_root))
		return url_is_loopback(realm);
	return oci->remote.plain_http;
}

static int fetch_token(struct oci *oci, const struct challenge *challenge,
		       const struct login *login, char **authorization, struct patience *patience,
		       struct layerfs_error *err)
{
	CLEANUP(http_response_free) struct http_response response = { 0 };
	CLEANUP(freep) char *realm = url_resolve(oci_root(oci), challenge->realm);
	CLEANUP(freep) char *form = token_form(oci, challenge, login);
	CLEANUP(freep) char *basic = string_format("Authorization: Basic %s", login->basic ?: "");
	CLEANUP(freep) char *url = NULL;
	struct http_request request = { .limit = MAX_TOKEN_ANSWER_BYTES };
	int ret;

	if (!form || !basic)
		return error_no_memory(err);
	if (!challenge->realm[0] || !realm || !realm_is_safe(oci, realm))
		return error_set(err, -EPROTO, "the registry names none that has TLS");
	if (login->identity_token) {
		request.url = realm;
		request.form = form;
	} else {
		url = string_format("%s%c%s", realm, strchr(realm, '?') ? '&' : '?', form);
		request.url = url;
		request.credentials =
			(struct http_credentials){ realm, .header = login->basic ? basic : NULL };
	}
	ret = http_send(oci->remote.http, &request, &response, patience, err);
	if (ret == 0)
		ret = http_check(&response, err);
	if (ret < 0)
		return ret;
	return oci_token_parse(response.body.items, response.body.count, authorization, err);
}

/* Reads the credentials anew each time, so that a mount sees them change. */
static int log_in(struct oci *oci, const char *asked, char **authorization,
		  struct patience *patience, struct layerfs_error *err)
{
	CLEANUP(login_free) struct login login = { 0 };
	struct challenge challenge;
	int ret = login_find(oci->parts.host, &login, patience, err);

	if (ret < 0)
		return ret;
	challenge_parse(asked, strlen(asked), &challenge);
	if (challenge.scheme == CHALLENGE_BEARER && login.registry_token) {
		*authorization = string_format("Authorization: Bearer %s", login.registry_token);
	} else if (challenge.scheme == CHALLENGE_BEARER) {
		ret = fetch_token(oci, &challenge, &login, authorization, patience, err);
		/* Not all token servers have OAuth 2, and all have the GET. */
		if (ret == -ENOENT && login.identity_token) {
			free(TAKE_PTR(login.identity_token));
			ret = fetch_token(oci, &challenge, &login, authorization, patience, err);
		}
		return ret < 0 ? error_context(err, ret == -ENOENT ? -EPROTO : ret, "token server")
			       : 0;
	} else if (challenge.scheme == CHALLENGE_BASIC && login.basic) {
		*authorization = string_format("Authorization: Basic %s", login.basic);
	} else {
		return error_set(err, -EACCES, "the registry wants credentials");
	}
	return *authorization ? 0 : error_no_memory(err);
}

/* Makes @fresh the header that requests start with, unless it is NULL. Returns a copy of that. */
static char *shared_authorization(struct oci *oci, char *fresh)
{
	LOCK_SCOPE(&oci->lock);

	if (fresh) {
		free(oci->authorization);
		oci->authorization = fresh;
	}
	return oci->authorization ? strdup(oci->authorization) : NULL;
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

static int send_logged_in(struct oci *oci, struct http_request request,
			  struct http_response *response, struct patience *patience,
			  struct layerfs_error *err)
{
	CLEANUP(freep) char *authorization = shared_authorization(oci, NULL);

	for (int logins = 0;; logins++) {
		char *fresh = NULL;
		int ret;

		request.credentials =
			(struct http_credentials){ oci_root(oci), .header = authorization };
		ret = http_send(oci->remote.http, &request, response, patience, err);
		pass_on_warnings(oci, response, authorization);
		/* Where a redirect leads, nobody may ask for the registry's credentials. */
		if (ret < 0 || response->status != 401 ||
		    !url_same_origin(response->url, oci_root(oci)))
			return ret;
		if (logins == MAX_LOGINS)
			return error_set(err, -EACCES, "the registry refuses access");
		ret = log_in(oci, response->fields[HTTP_CHALLENGE] ?: "", &fresh, patience, err);
		if (ret < 0)
			return ret;
		free(authorization);
		authorization = shared_authorization(oci, fresh);
	}
}

int oci_send(struct oci *oci, const struct http_request *request, struct http_response *response,
	     struct patience *patience, struct layerfs_error *err)
{
	struct http_request addressed = *request;
	CLEANUP(freep) char *url = NULL;
	int ret = oci->scheme_known ? 0 : learn_scheme(oci, patience, err);

	if (ret < 0)
		return ret;
	if (request->url && !strstr(request->url, "://")) {
		url = string_format("%s%s/%s", oci_root(oci), oci->parts.path, request->url);
		addressed.url = url;
	}
	ret = send_logged_in(oci, addressed, response, patience, err);
	if (ret == -EACCES && err) {
		const struct layerfs_error cause = *err;

		error_format(err, ret, 0, "%s; see 'docker login %s'", cause.message,
			     oci->parts.host);
	}
	return ret;
}
