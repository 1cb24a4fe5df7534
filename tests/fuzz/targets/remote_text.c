/* Any bytes as each text that a remote, a user or a configuration file gives the client. */
#include "layers/lazy/origin.h"
#include "layers/remote/backends/artifact.h"
#include "layers/remote/backends/aws_keys.h"
#include "layers/remote/backends/aws_profile.h"
#include "layers/remote/backends/docker_config.h"
#include "layers/remote/backends/oci.h"
#include "layers/remote/backends/s3_listing.h"
#include "tests/fuzz/fuzz.h"

#define HEX "00112233445566778899aabbccddeeff00112233445566778899aabbccddeeff"

static void make_seeds(void)
{
	fuzz_seed_text("oci://[::1]:5000/vms/web:v1@" ID_PREFIX HEX);
	fuzz_seed_text("s3://bucket/a/b:v1");
	fuzz_seed_text("http://127.0.0.1:8080:v1");
	fuzz_seed_text("bytes 0-127/4096");
	fuzz_seed_text("0-4095");
	fuzz_seed_text("[profile p]\r\nregion = 'r' # c\ns3 =\n  a = b\ncredential_process = \"a "
		       "b\" c\\ d");
	fuzz_seed_text("{\"Version\":1,\"AccessKeyId\":\"k\",\"SecretAccessKey\":\"s\","
		       "\"SessionToken\":\"t\",\"Expiration\":\"2030-01-01T00:00:00.5+01:00\"}");
	fuzz_seed_text(
		"{\"auths\":{\"h/v2/a/\":{\"auth\":\"x\"}},\"token\":\"t\",\"expires_in\":9}");
	fuzz_seed_text("Basic realm=x, Bearer realm=\"https://a/t\",service=\"a\\\"b\",scope=s");
	fuzz_seed_text("<a>; rel=prev, </v2/a/tags/list?last=b>; title=\"x\"; rel=\"up next\"");
	fuzz_seed_text("299 - \"one\", 299 - \"t\\\"wo\"");
	fuzz_seed_text("multihash+base58:Qm=_-");
	fuzz_seed_text("<Code>a&amp;&lt;</Code>");
	fuzz_seed_text(
		"<IsTruncated>true</IsTruncated><NextContinuationToken>t</NextContinuationToken>"
		"<Contents><Key>p/tags/a</Key><Size>1</Size><LastModified>2030-01-01T00:00:00Z"
		"</LastModified></Contents></ListBucketResult>");
	fuzz_seed_text("<Error><Code>NoSuchKey</Code></Error>");
	fuzz_seed_text("{\"errors\":[{\"code\":\"DENIED\"}],\"token\":\"abc\"}");
	fuzz_seed_text("{\"Username\":\"<token>\",\"Secret\":\"s\",\"credHelpers\":{\"h\":\"x\"},"
		       "\"auths\":{\"https://h/v1/\":{\"username\":\"u\",\"password\":\"p\"}}}");
	fuzz_seed_text("{\"layers\":[{\"mediaType\":\"application/vnd.layerfs.manifest.v1\","
		       "\"digest\":\"sha256:" HEX "\",\"size\":9,\"annotations\":"
		       "{\"org.opencontainers.image.title\":\"snapshots/" HEX "\"}}]}");
	fuzz_seed_text("{\"sources\":[{\"remote\":\"oci://h/r\",\"digest\":\"sha256:" HEX "\"},"
		       "{\"remote\":\"s3://b\",\"endpoint\":\"http://h\",\"region\":\"r\"}]}");
}

static bool as_name(const char *text, size_t len)
{
	struct layerfs_error err;
	struct remote_name name;
	enum remote_kind kind;

	if (fuzz_refused(remote_name_parse(text, len, &name, &err), &err))
		return false;
	require(location_check(name.location, &kind, NULL) == 0 && kind == name.kind);
	require(!strchr(name.tag, '/'));
	require(kind == REMOTE_DIRECTORY || !strchr(location_split(name.location).host, '@'));
	return true;
}

static bool as_header(const char *text, size_t len)
{
	struct challenge challenge;
	struct section range;
	uint64_t number;
	bool is_range = content_range_parse(text, len, &range, &number);

	require(!is_range || (range.size > 0 && range.offset + range.size <= number));
	challenge_parse(text, len, &challenge);
	require(strlen(challenge.realm) < sizeof(challenge.realm));
	return is_range + upload_range_parse(text, len, &number) +
	       (challenge.scheme != CHALLENGE_NONE) + (error_code_parse(text, len).text[0] != '\0');
}

static bool as_link_warning_or_digest(const char *text, size_t len)
{
	CLEANUP(freep) char *string = strndup(text, len);
	char link[64], warning[64];
	struct digest digest;
	bool is_link = next_link_parse(text, len, link, sizeof(link));
	bool is_warning = warning_parse(text, len, len % 2, warning, sizeof(warning));
	bool is_digest = string && digest_parse(string, &digest);

	require(!is_link || strlen(link) < sizeof(link));
	require(!is_warning || !strpbrk(warning, "\r\n\033"));
	require(!is_digest || !strpbrk(digest.text, "/?#%& \r\n"));
	return is_link || is_warning || is_digest;
}

/* Whatever goes into a header must not be able to begin another. */
static bool as_credentials(const char *text, size_t len)
{
	CLEANUP(login_free) struct login login = { 0 };
	CLEANUP(credentials_releasep) struct credentials *token = credentials_new();
	struct layerfs_error err;

	if (!fuzz_refused(oci_token_parse(text, len, token, &err), &err))
		require(!strpbrk(token->header, "\r\n"));
	if (fuzz_refused(login_parse_config(text, len, "h", "a/b", &login, &err), &err) ||
	    fuzz_refused(login_parse_helper(text, len, &login, &err), &err))
		return false;
	require(!login.basic || is_header_token(login.basic));
	return true;
}

static bool as_aws_settings(const char *text, size_t len)
{
	CLEANUP(credentials_releasep) struct credentials *keys = credentials_new();
	CLEANUP(aws_profile_free) struct aws_profile profile = { 0 };
	CLEANUP(freep) char *file = strndup(text, len);
	struct layerfs_error err;
	char *words[4];

	if (!fuzz_refused(aws_keys_parse(text, len, 0, keys, &err), &err))
		require(is_header_token(keys->access_key) && !strpbrk(keys->header ?: "", "\r\n"));
	if (fuzz_refused(aws_profile_parse(file, "p", &profile, &err), &err))
		return false;
	return profile.settings[AWS_PROCESS] &&
	       command_split(profile.settings[AWS_PROCESS], words, ARRAY_SIZE(words));
}

static bool as_artifact(const char *text, size_t len)
{
	CLEANUP(inventory_free) struct inventory inventory = { 0 };
	CLEANUP(inventory_free) struct inventory again = { 0 };
	CLEANUP(freep) char *encoded = NULL;
	struct layerfs_error err;

	if (fuzz_refused(artifact_parse(text, len, OCI_MANIFEST_TYPE, &inventory, &err), &err))
		return false;
	encoded = artifact_encode(&inventory);
	require(encoded &&
		artifact_parse(encoded, strlen(encoded), OCI_MANIFEST_TYPE, &again, NULL) == 0);
	require(id_equal(&again.snapshot, &inventory.snapshot));
	require(again.objects.count == inventory.objects.count);
	return true;
}

static bool as_listing(const char *text, size_t len)
{
	CLEANUP(array_freep) entry_list entries = { 0 };
	struct continuation next;
	struct layerfs_error err;
	bool is_index = !fuzz_refused(index_list_names(text, len, &entries, &err), &err);

	entries.count = 0;
	if (fuzz_refused(s3_listing_parse(text, len, "p/", AREA_TAGS, &entries, &next, &err), &err))
		return is_index;
	for (size_t i = 0; i < entries.count; i++)
		require(!strchr(entries.items[i].name, '/'));
	return true;
}

/* Opening a remote sends nothing. */
static bool as_origin(const char *text, size_t len)
{
	CLEANUP(network_destroy) struct network network;
	struct layerfs_store store = { 0 };
	struct layerfs_error err;
	struct sources sources;

	network_init(&network, &store, 0);
	if (fuzz_refused(origin_parse(&network, text, len, &sources, &err), &err))
		return false;
	require(sources.count > 0 && sources.count <= MAX_SOURCES && network.traffic.requests == 0);
	return true;
}

static bool run(const uint8_t *data, size_t len)
{
	bool (*const parsers[])(const char *, size_t) = {
		as_name,	as_header,	 as_link_warning_or_digest,
		as_credentials, as_aws_settings, as_artifact,
		as_listing,	as_origin
	};
	bool taken = false;

	for (size_t i = 0; i < ARRAY_SIZE(parsers); i++)
		taken |= parsers[i]((const char *)data, len);
	return taken;
}

FUZZ_TARGET(remote_text)
