/*
 * Leases keep objects from gc. A lease is a shared lock on one byte of the store's lock file, so
 * one descriptor holds any number of them, and they end when its last copy is closed.
 *
 * Take the lease first, then open the object: if it is still there, it stays. A snapshot's lease
 * covers its layers. Leases on one descriptor are not counted: one release ends them all.
 *
 * The locks are F_OFD_SETLK on these bytes of "format", and all programs on a store must agree:
 *
 *	0
 *	    shared while publishing or changing a tag; exclusive for the whole of a gc
 *	1 + (the first 8 bytes of an ID, little-endian, div 4)
 *	    a lease on that snapshot, layer or tmp folder; exclusive while gc deletes it
 *	1 + 2^62 + a device number
 *	    shared by the mount that is that device, so that a capture finds its store
 *	1 + 2^62 + 2^32 + a device number * 2^29 + any number below 2^29
 *	    shared by that mount, if it has --only; the last two terms name it in its grants
 *	2^63 - 1 - 2^56 + (XXH3-64 of a tag, div 256)
 *	    shared while that tag moves, and taken before byte 0; exclusive for a writer that
 *	    acts on what the tag or its labels are. That of ".confidential" is taken before any
 *	    other; see confidential.c
 */
#pragma once

#include "layers/store/store.h"

/* Returns a new descriptor that holds no lease yet. */
int lease_holder_open(const struct layerfs_store *store, struct layerfs_error *err);
int lease_take(int holder, const struct layerfs_id *id, struct layerfs_error *err);
void lease_release(int holder, const struct layerfs_id *id);

/* Keeps gc from running until the returned descriptor is closed. Held while names change. */
int lease_exclude_gc(const struct layerfs_store *store, struct layerfs_error *err);

/* Held while @tag changes, and @alone by one who acts on what it reads. Take it before the above.
 */
int lease_lock_tag(const struct layerfs_store *store, const char *tag, bool alone,
		   struct layerfs_error *err);

/* For gc. Waits for those who exclude it, and returns the descriptor for the two calls below. */
int lease_begin_gc(const struct layerfs_store *store, struct layerfs_error *err);
/* True also if it cannot tell. */
bool lease_is_held(int collector, const struct layerfs_id *id);
/* A descriptor for the two calls around this that waits for nobody. */
int lease_seizer_open(const struct layerfs_store *store, struct layerfs_error *err);
/* Keeps new leases waiting until lease_release(). False if there is one already. */
bool lease_try_seize(int collector, const struct layerfs_id *id);

/* Says that the store is served as @device. That outlasts the mount's name, as its users do. */
int lease_announce_mount(int holder, dev_t device, struct layerfs_error *err);

typedef ARRAY(dev_t) device_list;

/* Adds the devices that serve a store: none, if it cannot be read. Returns 0 or -ENOMEM. */
int lease_list_mounts(const char *store_path, device_list *devices);

/*
 * A grantee names one --only mount: its device times this, plus a remainder by which it differs
 * from the mounts that had that device before.
 */
#define GRANTEES_PER_DEVICE ((uint64_t)1 << 29)

int lease_announce_grantee(int holder, uint64_t grantee, struct layerfs_error *err);
/* 0 if @device is not an --only mount of @store. */
int lease_find_grantee(const struct layerfs_store *store, dev_t device, uint64_t *grantee,
		       struct layerfs_error *err);

/* For CLEANUP() on the descriptor of lease_exclude_gc(), lease_lock_tag() or lease_begin_gc(). */
void lease_end_turnp(const int *fd);
