#include "layers/remote/backends/name.h"

#include "layers/remote/backends/inventory.h"
#include "layers/remote/http/http_text.h"
#include "layers/remote/http/url.h"
#include "layers/store/tag.h"

#define DIGITS "0123456789"
#define LOWER_ALNUM "abcdefghijklmnopqrstuvwxyz" DIGITS
#define ALNUM "ABCDEFGHIJKLMNOPQRSTUVWXYZ" LOWER_ALNUM
#define MAX_OCI_TAG_BYTES 128

static bool consists_of(const char *text, const char *set)
{
	return *text && text[strspn(text, set)] == '\0';
}

struct location_parts location_split(const char *location)
{
	const char *host = strstr(location, "://") + strlen("://"), *slash = strchrnul(host, '/');
	struct location_parts parts = { .path = slash + (*slash == '/') };

	memcpy(parts.host, host, (size_t)(slash - host));
	return parts;
}

const char *location_directory(const char *location)
{
	return location +
	       (string_starts(location, OCI_LAYOUT_PREFIX "/") ? strlen(OCI_LAYOUT_PREFIX) : 0);
}

static int read_kind(struct remote_name *name, struct layerfs_error *err)
{
	const char *text = name->location;
	size_t scheme_len = strspn(text, ALNUM "+.-");

	if (string_starts(text, "oci://"))
		name->kind = REMOTE_OCI;
	else if (string_starts(text, "s3://"))
		name->kind = REMOTE_S3;
	else if (string_starts(text, "http://") || string_starts(text, "https://"))
		name->kind = REMOTE_HTTP;
	else if (string_starts(text + scheme_len, "://"))
		return error_set(
			err, -EINVAL,
			"a remote is oci://, s3://, http(s):// or a directory, not %.*s://",
			(int)scheme_len, text);
	return 0;
}

/* Sets *@digest instead of the pin if a registry's digest follows the @. */
static int cut_pin(struct remote_name *name, struct digest *digest, struct layerfs_error *err)
{
	char *at = strrchr(name->location, '@'), *hex, *tag;
	char rest[sizeof(name->location)];
	struct layerfs_id hash;
	bool is_digest;

	if (!at || strchr(at, '/'))
		return 0;
	is_digest = strncasecmp(at + 1, DIGEST_PREFIX, strlen(DIGEST_PREFIX)) == 0;
	hex = at + 1;
	if (is_digest || string_starts(hex, ID_PREFIX))
		hex = strchr(hex, ':') + 1;
	/* @ID:TAG is taken for :TAG@ID. */
	tag = strchrnul(hex, ':');
	snprintf(rest, sizeof(rest), "%s", tag);
	*tag = '\0';
	for (char *digit = hex; *digit; digit++)
		if (*digit >= 'A' && *digit <= 'F')
			*digit += 'a' - 'A';
	if (!id_from_hex(&hash, hex))
		return error_set(err, -EINVAL,
				 "after @ a remote takes a whole ID or digest: " ID_PREFIX
				 " or " DIGEST_PREFIX " and 64 digits");
	if (is_digest)
		*digest = digest_of_hash(hash.bytes);
	else
		name->pin = hash;
	name->pinned = !is_digest;
	memcpy(at, rest, strlen(rest) + 1);
	return 0;
}

/* In http://host:8080 the last colon begins a port; in http://host:8080:v1 a tag. */
static bool begins_port(const struct remote_name *name, const char *colon)
{
	struct location_parts parts;
	const char *after_address;

	if (name->kind != REMOTE_HTTP && name->kind != REMOTE_OCI)
		return false;
	parts = location_split(name->location);
	after_address = strchr(parts.host, ']') ?: parts.host;
	return !*parts.path && consists_of(colon + 1, DIGITS) &&
	       strchr(after_address, ':') == strrchr(after_address, ':');
}

int remote_name_set_tag(struct remote_name *name, const char *tag, struct layerfs_error *err)
{
	if (layerfs_tag_check(tag, err) < 0)
		return -EINVAL;
	if (name->kind == REMOTE_OCI && strlen(tag) > MAX_OCI_TAG_BYTES)
		return error_set(err, -EINVAL, "a registry's tag has at most %d characters",
				 MAX_OCI_TAG_BYTES);
	snprintf(name->tag, sizeof(name->tag), "%s", tag);
	return 0;
}

static int cut_tag(struct remote_name *name, struct layerfs_error *err)
{
	char *colon = strrchr(name->location, ':');

	if (!colon || strpbrk(colon, "/]") || begins_port(name, colon))
		return 0;
	*colon = '\0';
	return remote_name_set_tag(name, colon + 1, err);
}

/* Runs of lower-case letters and digits, joined by one of "/", ".", "_", "__" or by dashes. */
static bool is_repository(const char *text)
{
	for (size_t run; (run = strspn(text, LOWER_ALNUM)) > 0;) {
		text += run;
		if (!*text)
			return true;
		if (string_starts(text, "__"))
			text += 2;
		else
			text += strchr("/._", *text) ? 1 : strspn(text, "-");
	}
	return false;
}

/* What else follows a colon there is the start of a password with a slash in it. */
static bool has_valid_port(const char *host)
{
	const char *colon = strchr(strchr(host, ']') ?: host, ':');

	return !colon || consists_of(colon + 1, DIGITS);
}

/* To S3 these are parts of a key like any other, but a URL loses them on its way. */
static bool has_dot_segment(const char *path)
{
	for (const char *at = path; (at = strstr(at, "/.")); at++)
		if (strchr("/", at[2 + (at[2] == '.')]))
			return true;
	return false;
}

static int check_url(const struct remote_name *name, struct layerfs_error *err)
{
	struct location_parts parts = location_split(name->location);

	if (!consists_of(parts.host, name->kind == REMOTE_S3 ? ALNUM "._-" : ALNUM "._-:[]") ||
	    !has_valid_port(parts.host))
		return error_set(err, -EINVAL, "the remote has no valid %s after its ://",
				 name->kind == REMOTE_S3 ? "bucket" : "host");
	if (name->kind == REMOTE_OCI && !is_repository(parts.path))
		return error_set(err, -EINVAL,
				 "%s: expected oci://HOST/REPOSITORY, with the repository in "
				 "lower-case letters, digits and /._- between them",
				 name->location);
	if (name->kind == REMOTE_S3 && has_dot_segment(name->location))
		return error_set(err, -EINVAL, "%s: a bucket's path takes no . or ..",
				 name->location);
	if (name->kind == REMOTE_HTTP && !is_header_token(name->location))
		return error_set(err, -EINVAL, "%s: percent-encode blanks and other special bytes",
				 name->location);
	return 0;
}

/* Before anything else, so that no other message can quote these. */
static int refuse_secrets(const struct remote_name *name, struct layerfs_error *err)
{
	const struct location_parts parts = location_split(name->location);
	const char *at = strchr(parts.host, '@');

	if (at && (*parts.path || strchr(at, '.')))
		return error_set(err, -EINVAL,
				 "a remote's address takes no user or password; see Docker's "
				 "config.json and the AWS_* variables");
	if (strpbrk(name->location, "?#"))
		return error_set(err, -EINVAL, "a remote's address takes no ? or #");
	return 0;
}

int remote_name_parse(const char *text, size_t len, struct remote_name *name,
		      struct layerfs_error *err)
{
	struct digest digest = { 0 };
	size_t shortest;

	*name = (struct remote_name){ 0 };
	if (len > MAX_LOCATION_BYTES || memchr(text, '\0', len))
		return error_set(err, -EINVAL, "a remote's name is text of at most %zu bytes",
				 MAX_LOCATION_BYTES);
	memcpy(name->location, text, len);
	if (read_kind(name, err) < 0 ||
	    (name->kind != REMOTE_DIRECTORY && refuse_secrets(name, err) < 0) ||
	    cut_pin(name, &digest, err) < 0 || cut_tag(name, err) < 0)
		return -EINVAL;
	/* As for container images, a tag beside it is only a comment. */
	if (digest.text[0])
		snprintf(name->tag, sizeof(name->tag), "%s", digest.text);

	len = strlen(name->location);
	shortest = name->kind == REMOTE_DIRECTORY ? 1 : strcspn(name->location, "/") + 2;
	while (len > shortest && name->location[len - 1] == '/')
		name->location[--len] = '\0';
	if (len == 0)
		return error_set(err, -EINVAL, "the remote's name is empty");
	return name->kind == REMOTE_DIRECTORY ? 0 : check_url(name, err);
}

int location_check(const char *location, enum remote_kind *kind, struct layerfs_error *err)
{
	struct remote_name name = { 0 };

	if (snprintf(name.location, sizeof(name.location), "%s", location) >
	    (int)MAX_LOCATION_BYTES)
		return error_set(err, -EINVAL, "the remote's name is too long");
	if (read_kind(&name, err) < 0 ||
	    (name.kind != REMOTE_DIRECTORY && check_url(&name, err) < 0))
		return -EINVAL;
	*kind = name.kind;
	return 0;
}
