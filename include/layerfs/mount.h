/* Starting, watching and ending mounts. Link with `pkg-config --libs layerfs-admin`. */
#ifndef LAYERFS_MOUNT_H
#define LAYERFS_MOUNT_H

#include <layerfs/memory.h>

enum layerfs_mount_flags {
	LAYERFS_MOUNT_RECORD = 1 << 0,	   /* as `layerfs mount --record` */
	LAYERFS_MOUNT_FOREGROUND = 1 << 1, /* for layerfs_mount_serve(): return once unmounted */
};

/* Its lists end with NULL, and may be NULL. */
struct layerfs_mount_options {
	const char *const *options; /* each as `layerfs mount -o` takes it */
	const char *const *only;    /* hide all but these snapshots */
	const char *trust;	    /* serve only what a public key in this file has signed */
	/* The layerfs that serves, and that SIGHUP runs anew. NULL: the one beside this library. */
	const char *program;
	uint64_t flags; /* enum layerfs_mount_flags */
	uint64_t reserved[8];
};

/* -EINVAL, with the rule that @options break. */
LAYERFS_API int layerfs_mount_check(const struct layerfs_mount_options *options,
				    struct layerfs_error *error);

/**
 * layerfs_mount() - Serve @store at @mountpoint, also over a mount whose daemon is gone
 * @options: may be NULL
 *
 * Runs the layerfs program, so any thread may call it. The daemon outlives the caller. It gets the
 * caller's environment and cgroup, but none of its descriptors or signal settings.
 *
 * Return: 0 once the mount answers, -EBUSY if one does already, or another negative errno.
 */
LAYERFS_API int layerfs_mount(struct layerfs_store *store, const char *mountpoint,
			      const struct layerfs_mount_options *options,
			      struct layerfs_error *error);

/*
 * The two halves of the layerfs program's daemon, for a process with no other thread or work. The
 * first mounts, and forks the daemon or becomes it. The second takes over from the program before.
 */
LAYERFS_API int layerfs_mount_serve(struct layerfs_store *store, const char *mountpoint,
				    const struct layerfs_mount_options *options,
				    struct layerfs_error *error);
LAYERFS_API int layerfs_mount_resume(int state_fd, bool check_only, struct layerfs_error *error);

enum layerfs_unmount_flags {
	LAYERFS_UNMOUNT_LAZY = 1 << 0, /* unmount now, and serve running VMs until they end */
};

/* Waits until the daemon has ended. -EBUSY, naming the processes that use the mount. */
LAYERFS_API int layerfs_unmount(const char *mountpoint, uint64_t flags,
				struct layerfs_error *error);

enum layerfs_counter_kind {
	LAYERFS_COUNTER_OTHER,
	LAYERFS_COUNTER_TOTAL,	 /* it only grows */
	LAYERFS_COUNTER_GAUGE,	 /* it goes up and down */
	LAYERFS_COUNTER_LATENCY, /* the reads that were answered within @bound_us, which ascends */
};

struct layerfs_counter {
	char key[52]; /* as in MNT/status */
	int32_t kind; /* enum layerfs_counter_kind */
	uint64_t value, bound_us;
};

/* A process's private mappings of one snapshot. */
struct layerfs_mapper {
	struct layerfs_id snapshot; /* zeros if it cannot be told */
	int32_t pid;
	char program[16];
	bool composed;
	struct layerfs_usage usage;
	uint64_t reserved[4];
};

struct layerfs_mapped_snapshot {
	const struct layerfs_id *id; /* NULL if it cannot be told */
	const char *const *tags;
	size_t tag_count;
	const struct layerfs_mapper *mappers; /* those that the caller may inspect */
	size_t mapper_count;
	struct layerfs_usage usage;
	uint64_t reserved[4];
};

struct layerfs_mount_info {
	const char *path;
	struct layerfs_error
		failure; /* no code if it answers; else at most its mappers are known */
	const char *store;
	const char *outage; /* why reads wait, or NULL */
	const struct layerfs_counter *counters;
	size_t counter_count;
	const struct layerfs_mapped_snapshot *snapshots; /* the costliest first */
	size_t snapshot_count;
	struct layerfs_usage usage;
	uint64_t reserved[8];
};

/* It owns all that it points to. */
struct layerfs_status {
	const struct layerfs_mount_info *mounts;
	size_t mount_count;
	uint64_t reserved[8];
};

/**
 * layerfs_status_read() - Ask mounts for their counters, and find who maps what at what cost in RAM
 * @mountpoint: NULL for all that the caller can reach
 * @timeout_ms: for each mount's answer: 0 for 10 s, or LAYERFS_NO_TIMEOUT
 * @status: release it with layerfs_status_free(), which accepts NULL
 *
 * A call on a stalled mount cannot be given up, so a short-lived child process makes the first.
 *
 * Return: 0 even if a mount is dead, -ENOENT if @mountpoint is none, or another negative errno.
 */
LAYERFS_API int layerfs_status_read(const char *mountpoint, uint64_t timeout_ms,
				    struct layerfs_status **status, struct layerfs_error *error);
LAYERFS_API void layerfs_status_free(struct layerfs_status *status);

enum layerfs_warm_flags {
	LAYERFS_WARM_COMPOSED = 1 << 0, /* the files of its layers, which composed mappings use */
	LAYERFS_WARM_ALL = 1 << 1,	/* every page, and not only the working set */
};

struct layerfs_warm_options {
	struct layerfs_progress *progress;
	uint64_t flags; /* enum layerfs_warm_flags */
	uint64_t reserved[8];
};

/**
 * layerfs_warm() - Fill the page cache of @snapshot, in every mount that shows it
 * @options: may be NULL
 * @bytes: that are now cached
 *
 * Return: 0, -ENOENT if no mount shows it, or another negative errno.
 */
LAYERFS_API int layerfs_warm(struct layerfs_snapshot *snapshot,
			     const struct layerfs_warm_options *options, uint64_t *bytes,
			     struct layerfs_error *error);
/* The same for a snapshot's directory or file under one mount. */
LAYERFS_API int layerfs_warm_path(const char *path, const struct layerfs_warm_options *options,
				  uint64_t *bytes, struct layerfs_error *error);

#endif
