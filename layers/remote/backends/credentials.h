/*
 * The credentials that all requests to one remote share. One thread renews them, however many
 * requests need that, and none of those is bound to it: each can give up or be stopped.
 */
#pragma once

#include "layers/remote/backends/remote.h"

/* Constant once obtained. Each text may be NULL; with none, requests are anonymous. */
struct credentials {
	char *header;
	char *access_key, *secret_key;
	char *problem;	      /* why they may not be the ones that the user means */
	uint64_t lifetime_ms; /* 0 if unknown */
	atomic_uint references;
};

/* Anonymous ones. NULL without memory. */
struct credentials *credentials_new(void);
void credentials_release(struct credentials *credentials);
DEFINE_CLEANUP(struct credentials *, credentials_release)

struct credential_cache;

/* One call of obtain(), on the cache's thread. */
struct renewal {
	struct credential_cache *cache;
	struct remote *remote;
	struct backoff backoff; /* without a timeout */
	bool was_refused;	/* or else the old ones are only due, or there are none */
};

/* Names what it waits for now, for the messages of those who wait for it. */
void renewal_awaits(struct renewal *renewal, const char *name);
/* Tells the user, unless that was just done. */
void renewal_warn(struct renewal *renewal, const char *message);

/* Fills in the anonymous @credentials from their source, in one try. @err is not NULL. */
typedef int obtain_credentials(struct renewal *renewal, struct credentials *credentials,
			       struct layerfs_error *err);

/* NULL without memory. Thread-safe. */
struct credential_cache *credential_cache_new(struct remote *remote, obtain_credentials *obtain);
void credential_cache_free(struct credential_cache *cache);

/* From credentials_replace(): their source gives the same again. */
#define CREDENTIALS_UNCHANGED 1

/* Renews them ahead of their end, and after any failure, but goes on with the old if it must. */
int credentials_get(struct credential_cache *cache, struct backoff *backoff,
		    struct credentials **credentials, struct layerfs_error *err);
/* Replaces the refused *@credentials by newer ones. REMOTE_AWAY while those are slow to come. */
int credentials_replace(struct credential_cache *cache, struct backoff *backoff,
			struct credentials **credentials, struct layerfs_error *err);
/* A request was not refused. Without this, renewals come ever more slowly. */
void credentials_accepted(struct credential_cache *cache);
/* True for a few seconds after a renewal. */
bool credentials_are_recent(struct credential_cache *cache);

/* Yields @code, after adding @problem to the message unless it is NULL. */
int blame_problem(int code, const char *problem, struct layerfs_error *err);
