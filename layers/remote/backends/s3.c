/* The back end for an S3 bucket, whose keys are the paths of a store. */
#include "layers/remote/backends/s3.h"

#include "layers/remote/backends/aws_keys.h"
#include "layers/remote/backends/aws_profile.h"
#include "layers/remote/backends/store_layout.h"
#include "layers/remote/http/url.h"

#define DEFAULT_REGION "us-east-1"
#define MAX_LABEL_BYTES 63
#define MD5_BYTES 16
#define MD5_FIELD "Content-MD5: "
#define MAX_RENEWALS 2

struct s3 {
	struct remote remote;
	char *base; /* the URL of the prefix, without a final slash */
	char *sigv4;
	struct credential_cache *credentials;
	bool prefers_profile;  /* to the keys in the environment */
	atomic_bool wants_md5; /* as a bucket with Object Lock does */
};

/* A profile's keys are for its own endpoint. If it cannot be read, asking for them says why. */
static int find_endpoint(struct remote *remote, struct layerfs_error *err)
{
	CLEANUP(aws_profile_free) struct aws_profile profile = { 0 };
	const char *endpoint =
		environment("AWS_ENDPOINT_URL_S3") ?: environment("AWS_ENDPOINT_URL");
	const char *region = environment("AWS_REGION") ?: environment("AWS_DEFAULT_REGION");

	if ((aws_profile_chosen() || !aws_environment_has_keys()) &&
	    aws_profile_read(&profile, NULL) == 0) {
		endpoint = endpoint ?: profile.settings[AWS_ENDPOINT];
		region = region ?: profile.settings[AWS_REGION];
	}
	remote->region = strdup(region ?: DEFAULT_REGION);
	if (!remote->endpoint && endpoint)
		remote->endpoint = strdup(endpoint);
	return !remote->region || (endpoint && !remote->endpoint) ? error_no_memory(err) : 0;
}

static int choose_endpoint(struct remote *remote, struct layerfs_error *err)
{
	/* A recorded remote has its region, and then its lack of an endpoint counts too. */
	int ret = remote->region ? 0 : find_endpoint(remote, err);
	const char *endpoint = remote->endpoint;

	if (ret < 0)
		return ret;
	if (!is_header_token(remote->region) || strpbrk(remote->region, "/:@?#\\"))
		return error_set(err, -EINVAL, "AWS_REGION is not the name of a region");
	if (endpoint && (!is_header_token(endpoint) || strpbrk(endpoint, "@?#") ||
			 !(url_is_tls(endpoint) || string_starts(endpoint, "http://"))))
		return error_set(err, -EINVAL, "AWS_ENDPOINT_URL must be http(s)://HOST[:PORT]");
	return 0;
}

/* Amazon's certificates do not cover a name with a dot, and old names need not be labels at all. */
static bool can_be_host(const char *bucket)
{
	size_t len = strspn(bucket, "abcdefghijklmnopqrstuvwxyz0123456789-");

	return !bucket[len] && len <= MAX_LABEL_BYTES && *bucket != '-' && bucket[len - 1] != '-';
}

char *s3_base_url(const struct remote *remote)
{
	const struct location_parts parts = location_split(remote->location);
	CLEANUP(freep) char *prefix = url_escape(parts.path, "/");
	const char *slash = *parts.path ? "/" : "", *endpoint = remote->endpoint;
	const char *domain =
		string_starts(remote->region, "cn-") ? "amazonaws.com.cn" : "amazonaws.com";

	if (!prefix)
		return NULL;
	if (endpoint)
		return string_format("%s%s%s%s%s", endpoint,
				     endpoint[strlen(endpoint) - 1] == '/' ? "" : "/", parts.host,
				     slash, prefix);
	if (!can_be_host(parts.host))
		return string_format("https://s3.%s.%s/%s%s%s", remote->region, domain, parts.host,
				     slash, prefix);
	return string_format("https://%s.s3.%s.%s%s%s", parts.host, remote->region, domain, slash,
			     prefix);
}

/* Nobody can change a mount's environment. So once its keys are refused, the profile has a turn. */
static int obtain_keys(struct renewal *renewal, struct credentials *credentials,
		       struct layerfs_error *err)
{
	struct s3 *s3 = CONTAINER_OF(renewal->remote, struct s3, remote);
	bool in_environment = aws_environment_has_keys();

	if (renewal->was_refused && renewal->backoff.is_hard)
		s3->prefers_profile = !s3->prefers_profile;
	if (!in_environment || s3->prefers_profile) {
		int ret = aws_keys_of_profile(renewal, credentials, err);

		if (ret < 0 || !in_environment || credentials->access_key)
			return ret;
		s3->prefers_profile = false;
	}
	return aws_keys_of_environment(credentials, err);
}

static int s3_open(struct remote *remote, struct layerfs_error *err)
{
	struct s3 *s3 = CONTAINER_OF(remote, struct s3, remote);
	int ret = choose_endpoint(remote, err);

	if (ret < 0)
		return ret;
	remote->one_range_only = true;
	s3->base = s3_base_url(remote);
	s3->sigv4 = string_format("aws:amz:%s:s3", remote->region);
	s3->credentials = credential_cache_new(remote, obtain_keys);
	if (!s3->base || !s3->sigv4 || !s3->credentials)
		return error_no_memory(err);
	return http_client_new(environment("AWS_CA_BUNDLE"), &remote->http, err);
}

static void s3_close(struct remote *remote)
{
	struct s3 *s3 = CONTAINER_OF(remote, struct s3, remote);

	credential_cache_free(s3->credentials);
	free(s3->base);
	free(s3->sigv4);
}

static bool is_among(const struct error_code *code, const char *const *codes)
{
	while (*codes && strcmp(code->text, *codes) != 0)
		codes++;
	return *codes;
}

static bool blames_keys(const struct http_response *response)
{
	static const char *const codes[] = { "ExpiredToken",	     "InvalidAccessKeyId",
					     "InvalidSecurity",	     "InvalidToken",
					     "InvalidTokenId",	     "SignatureDoesNotMatch",
					     "TokenRefreshRequired", NULL };
	struct error_code code = http_error_code(response);

	return is_among(&code, codes);
}

/* Those refusals that need more than their status to be understood. */
static int check_refusal(const struct s3 *s3, const struct credentials *keys,
			 const struct http_response *response, struct layerfs_error *err)
{
	static const char *const passing[] = { "IncompleteBody", "OperationAborted",
					       "RequestTimeout", NULL };
	struct error_code code = http_error_code(response);

	if (response->status == 301 || strcmp(code.text, "AuthorizationHeaderMalformed") == 0)
		return error_set(err, -EPROTO, "the bucket is not in the region %s; set AWS_REGION",
				 s3->remote.region);
	if (is_among(&code, passing))
		return error_set(err, REMOTE_AWAY, "the server answered %s", code.text);
	/* Not -EACCES, which may only mean that a key is missing. */
	if (strcmp(code.text, "RequestTimeTooSkewed") == 0)
		return error_set(err, -EKEYREJECTED,
				 "the server answered %s; set this host's clock", code.text);
	if (strcmp(code.text, "InvalidObjectState") == 0)
		return error_set(err, -EKEYREJECTED,
				 "the server answered %s; restore it from its archive", code.text);
	if (blames_keys(response))
		return blame_problem(
			error_set(
				err, -EKEYREJECTED,
				"the server answered %s; check the AWS_* variables or the profile",
				code.text),
			keys->problem, err);
	if ((response->status == 401 || response->status == 403) && keys->problem)
		return blame_problem(http_check(response, err), keys->problem, err);
	return 0;
}

static int send_signed(struct s3 *s3, const struct credentials *keys, struct http_request request,
		       bool with_md5, struct http_response *response, struct backoff *backoff,
		       struct layerfs_error *err)
{
	struct digest payload = digest_of("", 0);
	size_t headers = request.headers[0] != NULL;
	char payload_header[sizeof(payload.text) + 32];
	char md5_header[sizeof(MD5_FIELD) + 2 * (size_t)MD5_BYTES] = MD5_FIELD;
	uint8_t md5[MD5_BYTES];
	int ret = request.body && keys->access_key ? body_digest(request.body, &payload, err) : 0;

	if (ret == 0 && with_md5)
		ret = http_body_hash(request.body, EVP_md5(), md5, err);
	if (ret < 0)
		return ret;
	snprintf(payload_header, sizeof(payload_header), "x-amz-content-sha256: %s",
		 payload.text + strlen(DIGEST_PREFIX));
	if (keys->access_key) {
		request.headers[headers++] = payload_header;
		request.credentials =
			(struct http_credentials){ s3->base, keys->header, s3->sigv4,
						   keys->access_key, keys->secret_key };
	}
	if (with_md5) {
		EVP_EncodeBlock((uint8_t *)md5_header + strlen(MD5_FIELD), md5, MD5_BYTES);
		request.headers[headers] = md5_header;
	}
	return http_send(s3->remote.http, &request, response, backoff, err);
}

static char *request_url(const struct s3 *s3, const struct remote_object *object, const char *query)
{
	CLEANUP(freep) char *prefix = NULL;
	size_t len = strlen(s3->base);

	if (object)
		return string_format("%s/%s%s", s3->base, object->path, query);
	prefix = url_escape(location_split(s3->remote.location).path, "/");
	if (!prefix)
		return NULL;
	len -= *prefix ? strlen(prefix) + 1 : 0;
	return string_format("%.*s/%s", (int)len, s3->base, query);
}

/* A signature covers the body, so MD5 is spent only without one, or where it is demanded. */
static int send_with(struct s3 *s3, const struct credentials *keys,
		     const struct http_request *request, struct http_response *response,
		     struct backoff *backoff, struct layerfs_error *err)
{
	bool is_put = request->body && strcmp(request->method, "PUT") == 0;
	bool with_md5 = is_put && (s3->wants_md5 || !keys->access_key);
	int ret = send_signed(s3, keys, *request, with_md5, response, backoff, err);

	if (ret == 0 && is_put && !with_md5 && response->status == 400 && response->body.count &&
	    memmem(response->body.items, response->body.count, "Content-MD5",
		   strlen("Content-MD5"))) {
		s3->wants_md5 = true;
		ret = send_signed(s3, keys, *request, true, response, backoff, err);
	}
	return ret;
}

/* A bare 403 is also the word for an object that is missing, as some of a command's may be. */
static bool refuses_keys(struct s3 *s3, const struct http_response *response,
			 const struct backoff *backoff)
{
	if (response->status < 400 || response->redirected)
		return false;
	if (blames_keys(response))
		return true;
	return (response->status == 401 || response->status == 403) &&
	       (backoff->is_hard || !credentials_are_recent(s3->credentials));
}

int s3_send(struct remote *remote, const struct remote_object *object, const char *query,
	    const struct http_request *request, struct http_response *response,
	    struct backoff *backoff, struct layerfs_error *err)
{
	struct s3 *s3 = CONTAINER_OF(remote, struct s3, remote);
	CLEANUP(freep) char *url = request_url(s3, object, query);
	CLEANUP(credentials_releasep) struct credentials *keys = NULL;
	struct http_request addressed = *request;
	int ret = credentials_get(s3->credentials, backoff, &keys, err);

	addressed.url = url;
	for (int renewals = 0; ret == 0; renewals++) {
		ret = send_with(s3, keys, &addressed, response, backoff, err);
		if (ret < 0 || renewals == MAX_RENEWALS || !refuses_keys(s3, response, backoff))
			break;
		ret = credentials_replace(s3->credentials, backoff, &keys, err);
	}
	if (ret < 0)
		return ret;
	if (response->status >= 300)
		return check_refusal(s3, keys, response, err);
	credentials_accepted(s3->credentials);
	return 0;
}

static int s3_request(struct remote *remote, const struct remote_object *object,
		      struct http_request *request, struct http_response *response,
		      struct backoff *backoff, struct layerfs_error *err)
{
	return s3_send(remote, object, "", request, response, backoff, err);
}

static int s3_list_signatures(struct remote *remote, const struct layerfs_id *id,
			      key_name_list *keys, struct backoff *backoff,
			      struct layerfs_error *err)
{
	CLEANUP(array_freep) entry_list entries = { 0 };
	char start[ID_HEX_DIGITS + 2];
	int ret;

	snprintf(start, sizeof(start), "%s.", id_hex(id).text);
	ret = s3_list(remote, AREA_SIGNATURES, start, &entries, backoff, err);
	for (size_t i = 0; ret == 0 && i < entries.count; i++) {
		const char *name = string_after(entries.items[i].name, start);
		struct key_name key;

		if (key_name_parse(name, strlen(name), &key) && array_push(keys, key) < 0)
			ret = error_no_memory(err);
	}
	return ret;
}

const struct remote_ops s3_ops = {
	.size = sizeof(struct s3),
	.open = s3_open,
	.close = s3_close,
	.resolve = store_layout_resolve,
	.ping = store_layout_ping,
	.get = web_get,
	.read = web_read,
	.request = s3_request,
	.list = s3_list,
	.remove = s3_remove,
	.begin_push = store_layout_begin_push,
	.put = s3_put,
	.commit = store_layout_commit,
	.put_signature = store_layout_put_signature,
	.get_signature = store_layout_get_signature,
	.list_signatures = s3_list_signatures,
};
