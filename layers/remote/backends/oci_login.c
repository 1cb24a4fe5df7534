/* Answering a registry's challenge: with Basic authentication, or with a bearer token. */
#include <jansson.h>

#include "layers/remote/backends/docker_config.h"
#include "layers/remote/backends/oci.h"
#include "layers/remote/http/url.h"

#define MAX_TOKEN_ANSWER_BYTES MIB
#define MAX_TOKEN_SECONDS 1e9

int oci_token_parse(const char *text, size_t len, struct credentials *credentials,
		    struct layerfs_error *err)
{
	json_auto_t *answer = json_loadb(text ?: "", len, 0, NULL);
	const char *token = json_string_value(json_object_get(answer, "token"));
	const json_t *expires_in = json_object_get(answer, "expires_in");
	double seconds = json_is_string(expires_in) ? strtod(json_string_value(expires_in), NULL)
						    : json_number_value(expires_in);

	if (!token || !*token)
		token = json_string_value(json_object_get(answer, "access_token"));
	if (!token || !is_header_token(token))
		return error_set(err, -EPROTO, "its answer holds no token");
	if (seconds > 0 && seconds < MAX_TOKEN_SECONDS)
		credentials->lifetime_ms = (uint64_t)(seconds * 1000);
	credentials->header = string_format("Authorization: Bearer %s", token);
	return credentials->header ? 0 : error_no_memory(err);
}

/* Appends "&name=value" to *@form, which becomes NULL without memory. */
static void add_field(char **form, const char *name, const char *value)
{
	CLEANUP(freep) char *escaped = url_escape(value, ":/,");
	char *before = *form;

	*form = before && escaped
			? string_format("%s%s%s=%s", before, *before ? "&" : "", name, escaped)
			: NULL;
	free(before);
}

static bool has_action(const char *actions, size_t len, const char *action)
{
	for (const char *next = actions; next < actions + len; next += strcspn(next, ", ") + 1)
		if (string_starts(next, action) && strchr(", ", next[strlen(action)]))
			return true;
	return false;
}

char *oci_scopes(const char *asked, const char *repository, bool pushing)
{
	CLEANUP(freep) char *own = string_format("repository:%s:", repository);
	const char *actions;
	size_t len;

	if (!own || (*asked && !pushing))
		return own ? strdup(asked) : NULL;
	actions = strstr(asked, own);
	if (!actions)
		return string_format("%spull%s%s%s", own, pushing ? ",push" : "", *asked ? " " : "",
				     asked);
	actions += strlen(own);
	len = strcspn(actions, " ");
	if (has_action(actions, len, "*"))
		return strdup(asked);
	return string_format("%.*s%s%s%s", (int)(actions + len - asked), asked,
			     has_action(actions, len, "pull") ? "" : ",pull",
			     has_action(actions, len, "push") ? "" : ",push", actions + len);
}

static char *token_form(const struct oci *oci, const struct challenge *challenge,
			const struct login *login)
{
	CLEANUP(freep) char *scopes = oci_scopes(challenge->scope, oci->name.path, oci->pushing);
	char *form = scopes ? strdup("") : NULL, *rest = scopes;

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
		       const struct login *login, struct credentials *credentials,
		       struct backoff *backoff, struct layerfs_error *err)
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
	ret = http_send(oci->remote.http, &request, &response, backoff, err)
		      ?: http_check(&response, err);
	return ret ?: oci_token_parse(response.body.items, response.body.count, credentials, err);
}

static int answer(struct renewal *renewal, const struct challenge *challenge, struct login *login,
		  struct credentials *credentials, struct layerfs_error *err)
{
	struct oci *oci = oci_of(renewal->remote);
	int ret;

	if (challenge->scheme == CHALLENGE_BEARER && login->registry_token) {
		credentials->header =
			string_format("Authorization: Bearer %s", login->registry_token);
	} else if (challenge->scheme == CHALLENGE_BEARER) {
		renewal_awaits(renewal, "the token server");
		ret = fetch_token(oci, challenge, login, credentials, &renewal->backoff, err);
		/* Not all token servers have OAuth 2, and all have the GET. */
		if (ret == -ENOENT && login->identity_token) {
			free(TAKE_PTR(login->identity_token));
			ret = fetch_token(oci, challenge, login, credentials, &renewal->backoff,
					  err);
		}
		if (ret < 0)
			return error_context(err, ret == -ENOENT ? -EPROTO : ret, "token server");
	} else if (login->basic) {
		credentials->header = string_format("Authorization: Basic %s", login->basic);
	} else {
		return error_set(err, -EACCES, "the registry wants credentials");
	}
	return credentials->header ? 0 : error_no_memory(err);
}

static struct challenge challenge_in(const struct http_response *response)
{
	const char *text = response->fields[HTTP_CHALLENGE] ?: "";
	struct challenge challenge;

	challenge_parse(text, strlen(text), &challenge);
	return challenge;
}

void oci_save_challenge(struct oci *oci, const struct http_response *response)
{
	const struct challenge challenge = challenge_in(response);
	LOCK_SCOPE(&oci->lock);

	oci->lacks_challenge = challenge.scheme == CHALLENGE_NONE;
	if (!oci->lacks_challenge)
		oci->challenge = challenge;
}

/* The registry's root always has one, but not with the scope that a request needs. */
static struct challenge current_challenge(struct renewal *renewal)
{
	CLEANUP(http_response_free) struct http_response response = { 0 };
	struct oci *oci = oci_of(renewal->remote);
	const struct http_request request = { .url = oci_root(oci) };
	struct challenge fresh = { 0 };

	if (atomic_exchange(&oci->lacks_challenge, false)) {
		renewal_awaits(renewal, "the registry");
		if (http_send(oci->remote.http, &request, &response, &renewal->backoff, NULL) ==
			    0 &&
		    url_same_origin(response.url, request.url))
			fresh = challenge_in(&response);
	}
	LOCK_SCOPE(&oci->lock);

	if (fresh.scheme != CHALLENGE_NONE) {
		memcpy(fresh.scope, oci->challenge.scope, sizeof(fresh.scope));
		oci->challenge = fresh;
	}
	return oci->challenge;
}

int oci_log_in(struct renewal *renewal, struct credentials *credentials, struct layerfs_error *err)
{
	const struct challenge challenge = current_challenge(renewal);
	const struct location_parts *parts = &oci_of(renewal->remote)->name;
	CLEANUP(login_free) struct login login = { 0 };
	int ret;

	if (challenge.scheme == CHALLENGE_NONE)
		return 0;
	ret = login_find(renewal, parts->host, parts->path, &login, err)
		      ?: answer(renewal, &challenge, &login, credentials, err);
	credentials->problem = TAKE_PTR(login.problem);
	return ret < 0 ? blame_problem(ret, credentials->problem, err) : 0;
}
