#include "layers/remote/backends/aws_keys.h"

#include <jansson.h>

#include "layers/remote/backends/aws_profile.h"
#include "layers/remote/backends/credential_helper.h"
#include "support/text.h"

#define MAX_COMMAND_WORDS 128

static int set_keys(struct credentials *credentials, const char *key, const char *secret,
		    const char *token, struct layerfs_error *err)
{
	if (!is_header_token(key) || (token && !is_header_token(token)))
		return error_set(err, -EINVAL,
				 "the access key or the session token holds a blank, a line break "
				 "or a byte that is not ASCII");
	credentials->access_key = strdup(key);
	credentials->secret_key = strdup(secret);
	credentials->header = token ? string_format("x-amz-security-token: %s", token) : NULL;
	if (!credentials->access_key || !credentials->secret_key || (token && !credentials->header))
		return error_no_memory(err);
	return 0;
}

bool aws_environment_has_keys(void)
{
	return environment("AWS_ACCESS_KEY_ID") || environment("AWS_SECRET_ACCESS_KEY");
}

int aws_keys_of_environment(struct credentials *credentials, struct layerfs_error *err)
{
	const char *key = environment("AWS_ACCESS_KEY_ID");
	const char *secret = environment("AWS_SECRET_ACCESS_KEY");
	int ret;

	if (!key || !secret)
		return error_set(err, -EINVAL,
				 "set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY");
	ret = set_keys(credentials, key, secret, environment("AWS_SESSION_TOKEN"), err);
	return ret < 0 ? error_context(err, ret, "the AWS_* variables") : 0;
}

/* Until an RFC 3339 time. 0 if that is past or cannot be read: a refusal will tell. */
static uint64_t ms_until(const char *text, time_t now)
{
	struct tm parts = { 0 }, zone = { 0 };
	const char *rest = strptime(text, "%Y-%m-%dT%H:%M:%S", &parts);
	time_t when;

	if (!rest || !strptime(rest + strspn(rest, ".0123456789"), "%z", &zone))
		return 0;
	when = timegm(&parts) - zone.tm_gmtoff;
	return when > now ? (uint64_t)(when - now) * 1000 : 0;
}

static const char *text_of(const json_t *object, const char *key)
{
	const char *text = json_string_value(json_object_get(object, key));

	return text && *text ? text : NULL;
}

int aws_keys_parse(const char *text, size_t len, time_t now, struct credentials *credentials,
		   struct layerfs_error *err)
{
	json_auto_t *answer = json_loadb(text, len, 0, NULL);
	const char *key = text_of(answer, "AccessKeyId");
	const char *secret = text_of(answer, "SecretAccessKey");

	if (!answer)
		return error_set(err, -EINVAL, "its answer is not JSON");
	if (json_integer_value(json_object_get(answer, "Version")) != 1 || !key || !secret)
		return error_set(err, -EINVAL,
				 "its answer lacks \"Version\": 1, AccessKeyId or SecretAccessKey");
	credentials->lifetime_ms = ms_until(text_of(answer, "Expiration") ?: "", now);
	return set_keys(credentials, key, secret, text_of(answer, "SessionToken"), err);
}

bool command_split(char *command, char **words, size_t size)
{
	char *out = command, quote = '\0';
	bool in_word = false;
	size_t count = 0;

	for (const char *in = command; *in; in++) {
		if (!quote && strchr(" \t", *in)) {
			if (TAKE_VALUE(in_word, false))
				*out++ = '\0';
			continue;
		}
		if (!TAKE_VALUE(in_word, true)) {
			if (count == size - 1)
				return false;
			words[count++] = out;
		}
		if (*in == '\\' && in[1] && (!quote || (quote == '"' && strchr("\"\\", in[1]))))
			*out++ = *++in;
		else if (*in == quote)
			quote = '\0';
		else if (!quote && strchr("\"'", *in))
			quote = *in;
		else
			*out++ = *in;
	}
	*out = '\0';
	words[count] = NULL;
	return count > 0 && !quote;
}

static int ask_process(struct renewal *renewal, char *command, struct credentials *credentials,
		       struct layerfs_error *err)
{
	CLEANUP(freep) char *answer = NULL;
	char *argv[MAX_COMMAND_WORDS];
	int ret;

	if (!command_split(command, argv, ARRAY_SIZE(argv)))
		return error_set(err, -EINVAL, "it has an open quote, or too many words");
	ret = credential_helper_run(renewal, argv, "", &answer, err);
	if (ret < 0)
		return ret;
	ret = aws_keys_parse(answer, strlen(answer), time(NULL), credentials, err);
	return ret < 0 ? error_context(err, ret, "%s", argv[0]) : 0;
}

/* A role's keys are not those beside it, with which the AWS tools ask for them. */
static int check_usable(const struct aws_profile *profile, struct layerfs_error *err)
{
	char *const *settings = profile->settings;

	if (settings[AWS_ROLE] || ((settings[AWS_SSO_ACCOUNT] || settings[AWS_LOGIN_SESSION]) &&
				   !settings[AWS_ACCESS_KEY] && !settings[AWS_PROCESS]))
		return error_set(
			err, -EINVAL,
			"only the AWS tools can use its role or sign-in; choose another profile "
			"that has 'credential_process = aws configure export-credentials "
			"--profile %s'",
			aws_profile_chosen() ?: "default");
	return 0;
}

static int take_keys(struct renewal *renewal, const struct aws_profile *profile,
		     struct credentials *credentials, struct layerfs_error *err)
{
	char *const *settings = profile->settings;
	int ret;

	if (settings[AWS_ACCESS_KEY] && settings[AWS_SECRET_KEY])
		return set_keys(credentials, settings[AWS_ACCESS_KEY], settings[AWS_SECRET_KEY],
				settings[AWS_SESSION_TOKEN], err);
	if (settings[AWS_ACCESS_KEY] || settings[AWS_SECRET_KEY])
		return error_set(err, -EINVAL,
				 "set both aws_access_key_id and aws_secret_access_key");
	if (!settings[AWS_PROCESS])
		return 0;
	ret = ask_process(renewal, settings[AWS_PROCESS], credentials, err);
	return ret < 0 ? error_context(err, ret, "credential_process") : 0;
}

int aws_keys_of_profile(struct renewal *renewal, struct credentials *credentials,
			struct layerfs_error *err)
{
	CLEANUP(aws_profile_free) struct aws_profile profile = { 0 };
	int ret = aws_profile_read(&profile, err) ?: check_usable(&profile, err);
	/* Settings that nobody chose must not stand in the way of a public bucket. */
	bool may_be_anonymous = ret == -EINVAL && !aws_profile_chosen();

	if (ret == 0)
		ret = take_keys(renewal, &profile, credentials, err);
	if (ret == 0 && (credentials->access_key || !aws_profile_chosen()))
		return 0;
	if (ret == 0) {
		error_format(err, -EACCES, 0, "it has neither keys nor a credential_process");
		may_be_anonymous = true;
	}
	error_prepend(err, "AWS profile '%s'", aws_profile_chosen() ?: "default");
	if (!may_be_anonymous)
		return ret;
	credentials->problem = strdup(err->message);
	return credentials->problem ? 0 : error_no_memory(err);
}
