/* A profile in the files of the AWS tools: ~/.aws/credentials and ~/.aws/config. */
#pragma once

#include <stdbool.h>

#include "support/error.h"

enum aws_setting {
	AWS_ACCESS_KEY,
	AWS_SECRET_KEY,
	AWS_SESSION_TOKEN,
	AWS_PROCESS,
	AWS_REGION,
	AWS_ENDPOINT,
	/* Sources of keys that only the AWS tools can use. */
	AWS_ROLE,
	AWS_SSO_ACCOUNT,
	AWS_LOGIN_SESSION,
	AWS_SETTING_COUNT,
};

struct aws_profile {
	bool exists;
	char *settings[AWS_SETTING_COUNT]; /* NULL if absent or empty */
};

/* $AWS_PROFILE; NULL for the default one, which need not exist. */
const char *aws_profile_chosen(void);

/* Free the zeroed @profile in either case. */
int aws_profile_read(struct aws_profile *profile, struct layerfs_error *err);
void aws_profile_free(struct aws_profile *profile);

/* Sets what one file has for the profile @name, and cuts @text up. No message quotes it. */
int aws_profile_parse(char *text, const char *name, struct aws_profile *profile,
		      struct layerfs_error *err);
