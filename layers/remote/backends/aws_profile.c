#include "layers/remote/backends/aws_profile.h"

#include <string.h>

#include "layers/remote/backends/user_file.h"
#include "support/cleanup.h"
#include "support/text.h"

#define BLANKS " \t"

static const char *const names[AWS_SETTING_COUNT] = {
	[AWS_ACCESS_KEY] = "aws_access_key_id",
	[AWS_SECRET_KEY] = "aws_secret_access_key",
	[AWS_SESSION_TOKEN] = "aws_session_token",
	[AWS_PROCESS] = "credential_process",
	[AWS_REGION] = "region",
	[AWS_ENDPOINT] = "endpoint_url",
	[AWS_ROLE] = "role_arn",
	[AWS_SSO_ACCOUNT] = "sso_account_id",
	[AWS_LOGIN_SESSION] = "login_session",
};

void aws_profile_free(struct aws_profile *profile)
{
	for (size_t i = 0; i < AWS_SETTING_COUNT; i++)
		free(profile->settings[i]);
	*profile = (struct aws_profile){ 0 };
}

static char *trim(char *text)
{
	size_t len = strlen(text);

	while (len && strchr(BLANKS, text[len - 1]))
		text[--len] = '\0';
	return text + strspn(text, BLANKS);
}

static char *unquote(char *text)
{
	size_t len = strlen(text);

	if (len < 2 || !strchr("\"'", *text) || text[len - 1] != *text)
		return text;
	text[len - 1] = '\0';
	return text + 1;
}

static char *without_comment(char *value)
{
	for (char *next = value; *next; next++)
		if (strchr(BLANKS, *next) && (next[1] == '#' || next[1] == ';'))
			next[1] = '\0';
	return trim(value);
}

/* "NAME]" or "profile NAME]": each file has its own form, and people mix them up. */
static bool is_section_of(char *text, const char *name)
{
	size_t len = strlen("profile");

	text = trim(strsep(&text, "]"));
	if (strncasecmp(text, "profile", len) == 0 && strspn(text + len, BLANKS))
		text = trim(text + len);
	return strcmp(unquote(text), name) == 0;
}

static int set(struct aws_profile *profile, const char *key, char *value, struct layerfs_error *err)
{
	for (size_t i = 0; i < AWS_SETTING_COUNT; i++) {
		if (strcasecmp(key, names[i]) != 0)
			continue;
		/* A command has quotes and comments of its own. */
		value = i == AWS_PROCESS ? trim(value) : unquote(without_comment(value));
		free(profile->settings[i]);
		profile->settings[i] = *value ? strdup(value) : NULL;
		return !*value || profile->settings[i] ? 0 : error_no_memory(err);
	}
	return 0;
}

/* Lines end with LF, CR LF or CR. */
static char *next_line(char **rest)
{
	char *end = *rest + strcspn(*rest, "\r\n");

	if (string_starts(end, "\r\n"))
		*end = ' ';
	return strsep(rest, "\r\n");
}

int aws_profile_parse(char *text, const char *name, struct aws_profile *profile,
		      struct layerfs_error *err)
{
	size_t group_indent = SIZE_MAX; /* of a key without a value, with others nested below */
	bool is_ours = false;
	int ret = 0;

	for (unsigned number = 1; text && ret == 0; number++) {
		char *line = next_line(&text), *value = trim(line), *key;
		size_t indent = (size_t)(value - line);

		if (*value == '[') {
			is_ours = is_section_of(value + 1, name);
			profile->exists |= is_ours;
			group_indent = SIZE_MAX;
			continue;
		}
		if (!is_ours || strchr("#;", *value) || indent > group_indent)
			continue;
		key = trim(strsep(&value, "=:"));
		if (!value)
			return error_set(err, -EINVAL, "line %u is not NAME = VALUE", number);
		group_indent = value[strspn(value, BLANKS)] ? SIZE_MAX : indent;
		ret = set(profile, key, value, err);
	}
	return ret;
}

const char *aws_profile_chosen(void)
{
	return environment("AWS_PROFILE") ?: environment("AWS_DEFAULT_PROFILE");
}

static int read_file(const char *variable, const char *in_home, struct aws_profile *profile,
		     struct layerfs_error *err)
{
	CLEANUP(freep) char *path = user_file_path(variable, "", in_home);
	CLEANUP(freep) char *text = NULL;
	int ret = user_file_read(path, &text, err);

	if (ret < 0)
		return ret;
	ret = aws_profile_parse(text, aws_profile_chosen() ?: "default", profile, err);
	return ret < 0 ? error_context(err, ret, "%s", path) : 0;
}

int aws_profile_read(struct aws_profile *profile, struct layerfs_error *err)
{
	CLEANUP(aws_profile_free) struct aws_profile first = { 0 };
	int ret = read_file("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials", &first, err)
			  ?: read_file("AWS_CONFIG_FILE", ".aws/config", profile, err);
	bool has_keys = first.settings[AWS_ACCESS_KEY];

	if (ret < 0)
		return ret;
	for (size_t i = 0; i < AWS_SETTING_COUNT; i++) {
		/* Keys and their token come from one file. */
		if (first.settings[i] || (i <= AWS_SESSION_TOKEN && has_keys)) {
			char *other = profile->settings[i];

			profile->settings[i] = first.settings[i];
			first.settings[i] = other;
		}
	}
	profile->exists |= first.exists;
	if (!profile->exists && aws_profile_chosen())
		return error_set(err, -EINVAL,
				 "AWS_PROFILE names it, but neither the credentials file nor the "
				 "config file has it");
	return 0;
}
