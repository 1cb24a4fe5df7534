/* A registry's credentials, from where `docker login` leaves them. */
#pragma once

#include "layers/remote/backends/credentials.h"

/* Each may be NULL. */
struct login {
	char *basic;	      /* "user:password" in base64 */
	char *identity_token; /* to be traded for a bearer token */
	char *registry_token; /* a bearer token itself */
	char *helper;	      /* docker-credential-HELPER has them instead */
	char *problem;	      /* how that has failed */
};

/*
 * Reads $DOCKER_CONFIG/config.json or ~/.docker/config.json, and asks the helper that it names.
 * To have no credentials is no failure, since a repository may be public. Free the zeroed @login
 * in either case.
 */
int login_find(struct renewal *renewal, const char *host, const char *repository,
	       struct login *login, struct layerfs_error *err);
void login_free(struct login *login);

/* The parsers of config.json and of a helper's answer. No message quotes either. */
int login_parse_config(const char *text, size_t len, const char *host, const char *repository,
		       struct login *login, struct layerfs_error *err);
int login_parse_helper(const char *text, size_t len, struct login *login,
		       struct layerfs_error *err);
