/* The names of remotes, and the parsers of what servers and Docker's configuration say. */
#include "tests/fixtures/fixture.h"

#include "layers/lazy/multirange.h"
#include "layers/remote/backends/artifact.h"
#include "layers/remote/backends/docker_config.h"
#include "layers/remote/backends/s3.h"
#include "layers/remote/http/url.h"

#define HEX "00112233445566778899aabbccddeeff00112233445566778899aabbccddeeff"
#define TEXT(text) text, strlen(text)

static void name_is_split_into_place_tag_and_pin(void **state)
{
	static const struct {
		const char *text, *location, *tag;
		enum remote_kind kind;
		bool pinned;
	} cases[] = {
		{ "oci://h:5000/a/b__c--d:v1", "oci://h:5000/a/b__c--d", "v1", REMOTE_OCI, false },
		{ "oci://[::1]:5000/a@" ID_PREFIX HEX, "oci://[::1]:5000/a", "", REMOTE_OCI, true },
		{ "s3://bucket:7", "s3://bucket", "7", REMOTE_S3, false },
		{ "s3://bucket/a b/:v1@" HEX, "s3://bucket/a b", "v1", REMOTE_S3, true },
		{ "http://h:8080", "http://h:8080", "", REMOTE_HTTP, false },
		{ "http://h:8080:7", "http://h:8080", "7", REMOTE_HTTP, false },
		{ "http://h:8080/:7", "http://h:8080", "7", REMOTE_HTTP, false },
		{ "https://h.example:v1", "https://h.example", "v1", REMOTE_HTTP, false },
		{ "http://[::1]", "http://[::1]", "", REMOTE_HTTP, false },
		{ "http://h/a@b/store:v1", "http://h/a@b/store", "v1", REMOTE_HTTP, false },
		{ "/a:b/c@d/e:v1", "/a:b/c@d/e", "v1", REMOTE_DIRECTORY, false },
		{ "/:v1", "/", "v1", REMOTE_DIRECTORY, false },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		struct layerfs_error err;
		struct remote_name name;

		assert_ok(remote_name_parse(TEXT(cases[i].text), &name, &err), &err);
		assert_string_equal(name.location, cases[i].location);
		assert_string_equal(name.tag, cases[i].tag);
		assert_int_equal(name.kind, cases[i].kind);
		assert_int_equal(name.pinned, cases[i].pinned);
	}
}

static void bad_name_is_refused_without_repeating_a_secret(void **state)
{
	static const char *const cases[][2] = {
		{ "", "empty" },
		{ ":v1", "empty" },
		{ "ftp://me:secret@h/x", "not ftp://" },
		{ "oci://h", "REPOSITORY" },
		{ "oci://h/Upper:v1", "lower-case" },
		{ "oci://h/a//b", "lower-case" },
		{ "oci://h/a/../b", "lower-case" },
		{ "oci:///a", "no valid host" },
		{ "s3://:v1", "no valid bucket" },
		{ "s3://b/../other", "no . or .." },
		{ "s3://b/a/.", "no . or .." },
		{ "http://h/a b", "percent-encode" },
		{ "dir:-v1", "tag" },
		{ "dir:", "tag" },
		{ "dir@0011", "whole ID" },
		{ "https://me:secret@h/store:v1", "no user or password" },
		{ "https://me:secret@h.example", "no user or password" },
		{ "https://h/store?secret=1", "no ? or #" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		struct layerfs_error err;
		struct remote_name name;

		assert_refused(remote_name_parse(TEXT(cases[i][0]), &name, &err), -EINVAL, &err,
			       cases[i][1]);
		assert_null(strstr(err.message, "secret"));
	}
}

static void origins_differ_in_scheme_host_or_port(void **state)
{
	assert_true(url_same_origin("https://a.example/v2/", "HTTPS://A.example:443/x?y"));
	assert_false(url_same_origin("https://a.example/", "http://a.example:443/"));
	assert_false(url_same_origin("https://a.example/", "https://a.example:8443/"));
	assert_false(url_same_origin("https://a.example/", "https://a.example.org/"));
	assert_false(url_same_origin("https://a.example/", "https://a.example@b.example/"));
	assert_true(url_is_loopback("http://127.3.2.1:5000/") && url_is_loopback("http://[::1]/"));
	assert_false(url_is_loopback("http://127.0.0.1.example/"));
}

static void content_range_must_be_whole_and_in_order(void **state)
{
	static const char *const bad[] = { "",
					   "bytes */10",
					   "bytes 5-4/10",
					   "bytes 5-10/10",
					   "bytes 0-1/10 x",
					   "bytes -1-5/10",
					   "bytes 0-18446744073709551615/*" };
	struct section range;
	uint64_t total;

	assert_true(content_range_parse(TEXT(" Bytes 05-9/10"), &range, &total));
	assert_true(range.offset == 5 && range.size == 5 && total == 10);
	assert_true(content_range_parse(TEXT("bytes 0-0/*"), &range, &total) &&
		    total == UNKNOWN_SIZE);
	for (size_t i = 0; i < ARRAY_SIZE(bad); i++)
		assert_false(content_range_parse(TEXT(bad[i]), &range, &total));
}

static void bearer_is_preferred_and_keeps_its_own_parameters(void **state)
{
	struct challenge challenge;

	challenge_parse(
		TEXT("bearer realm=\"https://a/t?x=1\", service = s,scope=\"r:a:pull,push\","
		     "error=\"a \\\"b\\\"\", Basic realm=\"other\""),
		&challenge);
	assert_int_equal(challenge.scheme, CHALLENGE_BEARER);
	assert_string_equal(challenge.realm, "https://a/t?x=1");
	assert_string_equal(challenge.service, "s");
	assert_string_equal(challenge.scope, "r:a:pull,push");
	challenge_parse(TEXT("Negotiate abc==, Basic realm=\"Bearer\""), &challenge);
	assert_int_equal(challenge.scheme, CHALLENGE_BASIC);
}

static void every_scope_of_a_challenge_is_asked_for(void **state)
{
	struct challenge challenge;

	challenge_parse(TEXT("Bearer realm=r,scope=\"a:b:push\",scope=\"a:c:pull\""), &challenge);
	assert_string_equal(challenge.scope, "a:b:push a:c:pull");
}

static void only_a_link_to_the_next_page_is_followed(void **state)
{
	static const char *const cases[][2] = {
		{ "</a?n=1&last=b>; rel=\"next\"", "/a?n=1&last=b" },
		{ "<x>;rel=prev, <a,b>;title=\"<y>; rel=next\";REL=Next;a=b", "a,b" },
		{ "<x>; rel=\"up next\"", "x" },
		{ "<x>; rel=nextdoor", "none" },
		{ "<x>; title=next", "none" },
		{ "<x; rel=next", "none" },
		{ "<" HEX ">; rel=next", "none" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		char target[32];

		assert_string_equal(next_link_parse(TEXT(cases[i][0]), target, sizeof(target))
					    ? target
					    : "none",
				    cases[i][1]);
	}
}

static void digest_may_have_any_algorithm_but_no_other_grammar(void **state)
{
	static const char *const good[] = { "sha256:" HEX, "sha512:" HEX HEX, "a+b.c:Qm=_-" };
	static const char *const bad[] = {
		"sha256:00", "sha256:" HEX HEX,	   "A:b", "a+:b", ":b", "a:", "a:b/c",
		"a",	     "sha512:" HEX HEX "0"
	};
	struct digest digest;

	for (size_t i = 0; i < ARRAY_SIZE(good); i++) {
		assert_true(digest_parse(good[i], &digest));
		assert_string_equal(digest.text, good[i]);
		assert_int_equal(digest_is_checkable(&digest), i == 0);
	}
	for (size_t i = 0; i < ARRAY_SIZE(bad); i++)
		assert_false(digest_parse(bad[i], &digest));
}

static void bucket_is_in_the_host_only_if_it_is_a_label(void **state)
{
	static char *const cases[][2] = {
		{ "s3://a-1/p q", "https://a-1.s3.r.amazonaws.com/p%20q" },
		{ "s3://a.b", "https://s3.r.amazonaws.com/a.b" },
		{ "s3://Old_Name/p", "https://s3.r.amazonaws.com/Old_Name/p" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		CLEANUP(freep)
		char *url = s3_base_url(&(struct remote){ .location = cases[i][0], .region = "r" });

		assert_string_equal(url, cases[i][1]);
	}
}

static void broken_configuration_is_named_by_its_line_and_not_quoted(void **state)
{
	CLEANUP(login_free) struct login login = { 0 };
	struct layerfs_error err;

	assert_int_equal(login_parse_config(TEXT("{\n\"a\": secret}"), "h", "r", &login, &err),
			 -EINVAL);
	assert_string_equal(err.message, "line 2 is not valid JSON");
}

static void only_the_code_of_an_error_is_shown(void **state)
{
	assert_string_equal(
		error_code_parse(TEXT("{\"errors\":[{\"code\":\"DENIED\",\"message\":\"x\"}]}"))
			.text,
		"DENIED");
	assert_string_equal(error_code_parse(TEXT("<Error><Code>SlowDown</Code>")).text,
			    "SlowDown");
	assert_string_equal(error_code_parse(TEXT("<Code>/a?signature=1</Code>")).text, "");
}

static void credentials_are_those_of_the_very_host(void **state)
{
	static const char config[] =
		"{\"auths\": {\"https://a.example.org\": {\"auth\": \"org\"},"
		"\"a.example:5000\": {\"username\": \"u\", \"password\": \"p\"},"
		"\"https://index.docker.io/v1/\": {\"auth\": \"hub\"},"
		"\"b.example\": {\"auth\": \"x\\r\\nHost: y\"}}}";
	static const char *const cases[][2] = {
		{ "a.example.org", "org" },
		{ "a.example:5000", "dTpw" },
		{ "docker.io", "hub" },
		{ "a.example", "none" },
	};
	CLEANUP(login_free) struct login login = { 0 };
	struct layerfs_error err;

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		assert_ok(login_parse_config(TEXT(config), cases[i][0], "r", &login, &err), &err);
		assert_string_equal(login.basic ?: "none", cases[i][1]);
		login_free(&login);
	}
	assert_refused(login_parse_config(TEXT(config), "b.example", "r", &login, &err), -EINVAL,
		       &err, "line break");
}

#define MANIFEST_BLOB(digest, title)                                                               \
	"{\"mediaType\":\"application/vnd.layerfs.manifest.v1\",\"digest\":\"" digest "\","        \
	"\"size\":9,\"annotations\":{\"org.opencontainers.image.title\":\"" title "\"}}"
#define GOOD_BLOB MANIFEST_BLOB("sha256:" HEX, "snapshots/" HEX)

/* Registries hold these bytes, so they must not change. */
static void artifact_has_its_documented_spelling(void **state)
{
	static const char expected[] =
		"{\"schemaVersion\":2,\"mediaType\":\"application/vnd.oci.image.manifest.v1+json\","
		"\"artifactType\":\"application/vnd.layerfs.snapshot.v1\","
		"\"config\":{\"mediaType\":\"application/"
		"vnd.oci.empty.v1+json\",\"digest\":\"sha256:"
		"44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a\",\"size\":2},"
		"\"layers\":[" GOOD_BLOB "]}";
	CLEANUP(inventory_free) struct inventory inventory = { 0 };
	CLEANUP(freep) char *encoded = NULL;
	struct layerfs_error err;

	assert_ok(artifact_parse(TEXT("{\"layers\":[{\"mediaType\":\"later\"}," GOOD_BLOB "]}"),
				 OCI_MANIFEST_TYPE "; a=b", &inventory, &err),
		  &err);
	encoded = artifact_encode(&inventory);
	assert_string_equal(encoded, expected);
}

static void bad_artifact_is_refused_with_its_cause(void **state)
{
	static const struct {
		const char *text;
		int code;
		const char *words;
	} cases[] = {
		{ "[]", -EBADMSG, "JSON object" },
		{ "{\"mediaType\":\"a/b\",\"layers\":[" GOOD_BLOB "]}", -EMEDIUMTYPE,
		  "Content-Type" },
		{ "{\"layers\":[]}", -EMEDIUMTYPE, "not a layerfs snapshot" },
		{ "{\"layers\":[" GOOD_BLOB "," GOOD_BLOB "]}", -EMEDIUMTYPE, "not a layerfs" },
		{ "{\"artifactType\":\"application/vnd.layerfs.snapshot.v2\"}", -EPROTONOSUPPORT,
		  "newer" },
		{ "{\"layers\":[" MANIFEST_BLOB("sha256:../x", "snapshots/" HEX) "]}", -EBADMSG,
		  "malformed" },
		{ "{\"layers\":[" MANIFEST_BLOB("sha256:" HEX, "tags/" HEX) "]}", -EBADMSG,
		  "malformed" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		CLEANUP(inventory_free) struct inventory inventory = { 0 };
		struct layerfs_error err;

		assert_refused(artifact_parse(TEXT(cases[i].text), OCI_MANIFEST_TYPE "; a=b",
					      &inventory, &err),
			       cases[i].code, &err, cases[i].words);
	}
}

static void ranges_join_over_narrow_gaps_within_their_budget(void **state)
{
	struct section items[] = {
		{ MIB, 40 * KIB }, { 0, 40 * KIB }, { 8 * KIB, KIB }, { 48 * KIB, 20 * KIB }
	};
	section_list ranges = { items, ARRAY_SIZE(items), ARRAY_SIZE(items) };

	ranges_join(&ranges, 1, 5);
	assert_int_equal(ranges.count, 3);
	ranges_join(&ranges, 3, 1000);
	assert_int_equal(ranges.count, 3);
	ranges_join(&ranges, 1, 10);
	assert_int_equal(ranges.count, 2);
	assert_true(items[0].offset == 0 && items[0].size == 68 * KIB && items[1].offset == MIB);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(name_is_split_into_place_tag_and_pin),
		cmocka_unit_test(bad_name_is_refused_without_repeating_a_secret),
		cmocka_unit_test(origins_differ_in_scheme_host_or_port),
		cmocka_unit_test(content_range_must_be_whole_and_in_order),
		cmocka_unit_test(bearer_is_preferred_and_keeps_its_own_parameters),
		cmocka_unit_test(every_scope_of_a_challenge_is_asked_for),
		cmocka_unit_test(only_a_link_to_the_next_page_is_followed),
		cmocka_unit_test(digest_may_have_any_algorithm_but_no_other_grammar),
		cmocka_unit_test(bucket_is_in_the_host_only_if_it_is_a_label),
		cmocka_unit_test(broken_configuration_is_named_by_its_line_and_not_quoted),
		cmocka_unit_test(only_the_code_of_an_error_is_shown),
		cmocka_unit_test(credentials_are_those_of_the_very_host),
		cmocka_unit_test(artifact_has_its_documented_spelling),
		cmocka_unit_test(bad_artifact_is_refused_with_its_cause),
		cmocka_unit_test(ranges_join_over_narrow_gaps_within_their_budget),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
