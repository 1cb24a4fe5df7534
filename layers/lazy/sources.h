/* The remotes that one store is in touch with, and asking several of them in turn. */
#pragma once

#include "layers/remote/backends/remote.h"

#define MAX_SOURCES 8

/* A place that has a layer. */
struct source {
	struct remote *remote;
	struct digest digest;
	struct layerfs_id snapshot; /* that named the digest; zero if that is not known */
	/* Of an encrypted layer. The remote is the plain one, and the snapshot an alias too. */
	struct seal seal;
};

/* Whether they are one file, be it under another digest by now. */
bool source_is_same(const struct source *a, const struct source *b);

struct sources {
	size_t count;
	struct source items[MAX_SOURCES];
};

/* What relocate.c remembers of one layer on one remote. */
struct fresh_look {
	struct layerfs_id layer;
	struct source source;
	bool has_moved;
	uint64_t next_ns, next_of_all_ns; /* in the likely snapshots, and in all */
};

/* What retry.c remembers of the last read of a layer that failed, and of those that it followed. */
struct failed_read {
	struct layerfs_id layer;
	uint64_t since_ns, ended_ns;
};

/* Thread-safe. */
struct network {
	struct layerfs_store *store;
	struct backoff policy;
	struct traffic traffic;
	bool is_quiet;

	atomic_size_t downloads; /* under way */

	pthread_mutex_t lock; /* for all below */
	ARRAY(struct remote *) remotes;
	ARRAY(struct fresh_look) looks;
	ARRAY(struct failed_read) failed_reads;
	struct layerfs_error cause;
};

/* store->progress, if it is set, can cancel all that is done under this policy. */
void network_init(struct network *network, struct layerfs_store *store, uint64_t timeout_ms);
void network_destroy(struct network *network);
void network_log(const struct network *network, const char *format, ...) PRINTF_LIKE(2, 3);
/* These log that a remote fails, and that it no longer does. Repeats are left out. */
void network_report_failure(const struct network *network, struct remote *remote,
			    const char *message);
void network_report_answer(const struct network *network, struct remote *remote);

/* Why a fetch has failed last, and so why reads wait. */
void network_set_cause(struct network *network, const struct layerfs_id *layer, const char *cause);
struct layerfs_error network_cause(struct network *network);

/* Opens each remote once, and owns it. */
int network_remote(struct network *network, const struct remote_settings *settings,
		   struct remote **remote, struct layerfs_error *err);
/* Replaces the plain *@remote with an encrypted one around it, which it owns too. */
int network_seal(struct network *network, const struct secret *secret, struct remote **remote,
		 struct layerfs_error *err);

/*
 * Waits until another download may begin: each takes a few descriptors, and stalled ones must leave
 * enough for local reads. Sets *@turn, which CLEANUP(network_end_turn) gives back.
 */
int network_take_turn(struct network *network, const struct backoff *backoff, struct network **turn,
		      struct layerfs_error *err);
void network_end_turn(struct network **turn);

struct remote_object source_object(const struct source *source, const struct layerfs_id *layer);

/* Which source to ask first. */
struct preference {
	size_t first; /* modulo their number */
	/* After wrong bytes: ask it even if it has failed of late, and take no answer for a
	 * recovery. */
	bool is_suspicious;
};

typedef int source_question(const struct source *source, void *context, struct layerfs_error *err);

/* From ask(): this source has another encoding of the layer, so stop and start over with that. */
#define OTHER_ENCODING (-ESTALE)

/*
 * One round: asks each source until one succeeds, those that failed of late last. If none does, the
 * result is REMOTE_AWAY as long as any of them is worth waiting for.
 */
int sources_ask(struct network *network, const struct sources *sources,
		struct preference preference, source_question *ask, void *context,
		struct layerfs_error *err);
