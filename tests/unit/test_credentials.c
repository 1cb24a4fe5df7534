/* The parsers of what Docker's and Amazon's tools leave, and the scopes of a token. */
#include "tests/fixtures/fixture.h"

#include "layers/remote/backends/aws_keys.h"
#include "layers/remote/backends/aws_profile.h"
#include "layers/remote/backends/docker_config.h"
#include "layers/remote/backends/oci.h"
#include "support/text.h"

#define TEXT(text) text, strlen(text)
#define KEYS "\"Version\": 1, \"AccessKeyId\": \"k\", \"SecretAccessKey\": \"s\""

static void assert_login(const char *config, const char *basic, const char *helper)
{
	CLEANUP(login_free) struct login login = { 0 };
	struct layerfs_error err;

	assert_ok(login_parse_config(TEXT(config), "h", "team/web", &login, &err), &err);
	if (strcmp(login.basic ?: "", basic) != 0 || strcmp(login.helper ?: "", helper) != 0)
		fail_msg("%s gave '%s' and '%s'", config, login.basic ?: "", login.helper ?: "");
}

static void assert_winner(const char *first, const char *second, const char *winner)
{
	CLEANUP(freep)
	char *config =
		string_format("{\"auths\": {\"%s\": {\"auth\": \"1\"}, \"%s\": {\"auth\": \"2\"}}}",
			      first, second);

	assert_login(config, winner, "");
}

static void the_most_specific_key_wins_in_either_order(void **state)
{
	static const char *const worst_first[] = {
		"other", "https://h/elsewhere", "H:443/v2/", "h", "http://h/v2/team/", "h/team/web",
	};

	for (size_t worse = 0; worse < ARRAY_SIZE(worst_first); worse++) {
		for (size_t better = worse + 1; better < ARRAY_SIZE(worst_first); better++) {
			assert_winner(worst_first[worse], worst_first[better], "2");
			assert_winner(worst_first[better], worst_first[worse], "1");
		}
	}
}

static void a_key_of_another_namespace_or_port_is_never_used(void **state)
{
	assert_winner("h/tea", "h/team/web/x", "");
	assert_winner("h/v2/other", "h:5000/team", "");
	assert_winner("hh/team", "h/v22", "");
}

static void a_helper_yields_only_to_a_narrower_entry(void **state)
{
	assert_login("{\"credsStore\": \"x\", \"auths\": {\"h\": {\"auth\": \"a\"}}}", "a", "x");
	assert_login("{\"credsStore\": \"x\", \"auths\": {\"h/team\": {\"auth\": \"a\"}}}", "a",
		     "");
	assert_login("{\"CredsStore\": \"x\", \"auths\": {\"h/team\": {}}}", "", "x");
	assert_login("{\"credHelpers\": {\"h\": \"x\", \"h/team\": \"y\"}}", "", "y");
	assert_login(" \r\n", "", "");
}

static void a_push_asks_for_its_own_scope_too(void **state)
{
	static const char *const cases[][3] = {
		{ "", "repository:r:pull", "repository:r:pull,push" },
		{ "repository:r:pull", NULL, "repository:r:pull,push" },
		{ "repository:r:push x:y:pull", NULL, "repository:r:push,pull x:y:pull" },
		{ "repository:r:*", NULL, "repository:r:*" },
		{ "repository:rr:pull", NULL, "repository:r:pull,push repository:rr:pull" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		CLEANUP(freep) char *pulling = oci_scopes(cases[i][0], "r", false);
		CLEANUP(freep) char *pushing = oci_scopes(cases[i][0], "r", true);

		assert_string_equal(pulling, cases[i][1] ?: cases[i][0]);
		assert_string_equal(pushing, cases[i][2]);
	}
}

static void a_profile_is_read_however_it_was_typed(void **state)
{
	static const char *const files[] = {
		"[p]\nregion=r",
		"[profile  p ] # mine\r\n\r\n; region = x\r\n  Region : r  # home\r\n",
		"[profile \"p\"]\rregion = \"r\"\r[pp]\rregion = x\rbroken",
		"[p]\ns3 =\n  region = x\n  broken\nregion = r\ns3 =\n\tregion = y\n[services "
		"p]\nregion = z",
	};
	CLEANUP(aws_profile_free) struct aws_profile profile = { 0 };
	char broken[] = "[p]\r\n\r\nsecret";
	struct layerfs_error err;

	for (size_t i = 0; i < ARRAY_SIZE(files); i++) {
		CLEANUP(freep) char *text = strdup(files[i]);

		assert_ok(aws_profile_parse(text, "p", &profile, &err), &err);
		assert_string_equal(profile.settings[AWS_REGION] ?: "", "r");
		aws_profile_free(&profile);
	}
	assert_int_equal(aws_profile_parse(broken, "p", &profile, &err), -EINVAL);
	assert_string_equal(err.message, "line 3 is not NAME = VALUE");
}

static void a_command_is_split_and_not_expanded(void **state)
{
	static const char *const expected[] = { "/a b/c", "$HOME;", "x\\y\"", "", "d e" };
	char command[] = " \"/a b\"/c\t$HOME; \"x\\y\\\"\" '' d\\ e ", open[] = "a 'b",
	     many[] = "a b";
	char *words[6];

	assert_true(command_split(command, words, ARRAY_SIZE(words)));
	for (size_t i = 0; i < ARRAY_SIZE(expected); i++)
		assert_string_equal(words[i], expected[i]);
	assert_null(words[5]);
	assert_false(command_split(open, words, ARRAY_SIZE(words)));
	assert_false(command_split(many, words, 2));
}

static void an_expiration_is_read_in_any_zone(void **state)
{
	static const struct {
		const char *time;
		uint64_t lifetime_ms;
	} cases[] = {
		{ "1970-01-01T00:02:00Z", 60000 },
		{ "1970-01-01T01:02:00.123+01:00", 60000 },
		{ "1970-01-01T00:00:30+0000", 0 },
		{ "soon", 0 },
	};
	struct layerfs_error err;

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		CLEANUP(credentials_releasep) struct credentials *keys = credentials_new();
		CLEANUP(freep)
		char *text = string_format("{" KEYS ", \"Expiration\": \"%s\"}", cases[i].time);

		assert_ok(aws_keys_parse(TEXT(text), 60, keys, &err), &err);
		assert_int_equal(keys->lifetime_ms, cases[i].lifetime_ms);
	}
}

static void keys_that_would_break_a_header_are_refused(void **state)
{
	CLEANUP(credentials_releasep) struct credentials *keys = credentials_new();
	struct layerfs_error err;

	assert_refused(aws_keys_parse(TEXT("{" KEYS ", \"SessionToken\": \"a\\r\\nb: c\"}"), 0,
				      keys, &err),
		       -EINVAL, &err, "line break");
	assert_refused(aws_keys_parse(TEXT("{\"Version\": 2}"), 0, keys, &err), -EINVAL, &err,
		       "Version");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(the_most_specific_key_wins_in_either_order),
		cmocka_unit_test(a_key_of_another_namespace_or_port_is_never_used),
		cmocka_unit_test(a_helper_yields_only_to_a_narrower_entry),
		cmocka_unit_test(a_push_asks_for_its_own_scope_too),
		cmocka_unit_test(a_profile_is_read_however_it_was_typed),
		cmocka_unit_test(a_command_is_split_and_not_expanded),
		cmocka_unit_test(an_expiration_is_read_in_any_zone),
		cmocka_unit_test(keys_that_would_break_a_header_are_refused),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
