/* The secret of an encrypted remote, its file, and all that is derived from it. Thread-safe. */
#pragma once

#include <stdbool.h>

#include <layerfs/common.h>

/* A user's, or one derived from that. */
struct secret {
	uint8_t bytes[32];
};

#define SECRET_DIGITS (2 * sizeof(struct secret))

/* 64 hex digits, as any editor or shell may have saved them. No I/O. */
bool secret_parse(const char *text, size_t len, struct secret *secret);
/* @path may be a pipe. -ENOKEY if it cannot be read or holds no secret. */
int secret_load(const char *path, struct secret *secret, struct layerfs_error *err);
/* For CLEANUP(). */
void secret_wipe(struct secret *secret);

/* Compares two derived values in constant time. */
bool secret_equal(const void *a, const void *b);
/* HKDF-SHA-256, with the info "layerfs 1 PURPOSE". @out has 32 bytes. */
int secret_derive(const struct secret *secret, const char *purpose, const void *salt, size_t len,
		  uint8_t *out, struct layerfs_error *err);

/* What it takes to find and open the files of one layer or snapshot, and no others. */
struct seal {
	bool is_set;
	struct layerfs_id alias; /* stands for the ID on the remote */
	struct secret key;
};

int seal_of_id(const struct secret *secret, const struct layerfs_id *id, struct seal *seal,
	       struct layerfs_error *err);
int seal_of_alias(const struct secret *secret, const struct layerfs_id *alias, struct seal *seal,
		  struct layerfs_error *err);
