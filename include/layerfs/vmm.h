/* Snapshots of a VMM that knows nothing of layerfs, from outside. Link with layerfs-admin. */
#ifndef LAYERFS_VMM_H
#define LAYERFS_VMM_H

#include <layerfs/store.h>

/* The file of a snapshot that holds a VMM's devices. */
#define LAYERFS_STATE_FILE "state"

/* A connection to one VMM, for one thread at a time. QEMU serves no other client on it meanwhile.
 */
struct layerfs_vmm;

enum layerfs_vmm_kind {
	LAYERFS_VMM_PROCESS, /* any that maps a snapshot's file privately */
	LAYERFS_VMM_QEMU,
	LAYERFS_VMM_FIRECRACKER,
};

/* @length bytes of the file, from @offset on, are at @address. All three are in whole pages. */
struct layerfs_vmm_region {
	uint64_t address, offset, length;
};

struct layerfs_vmm_options {
	int32_t kind;	    /* enum layerfs_vmm_kind */
	int32_t pid;	    /* of a process */
	const char *socket; /* QEMU's -qmp, or Firecracker's API */
	/* For a process whose mappings leave a doubt. */
	const struct layerfs_vmm_region *regions;
	size_t region_count;
	uint64_t flags; /* none yet */
	uint64_t reserved[8];
};

LAYERFS_API int layerfs_vmm_open(const struct layerfs_vmm_options *options,
				 struct layerfs_vmm **vmm, struct layerfs_error *error);
LAYERFS_API void layerfs_vmm_close(struct layerfs_vmm *vmm);

/* Where a guest was restored from. Its strings are valid until the next call on the VMM. */
struct layerfs_vmm_origin {
	const char *file;  /* as the VMM names it; NULL for a guest that was booted */
	const char *store; /* NULL if no known mount serves the file */
	const char *mount; /* NULL if that mount is closed to the caller */
	int64_t pid;	   /* of the VMM */
	uint64_t reserved[4];
};

/* @likely_store, which may be NULL, is asked too: it knows its mounts that have lost their name. */
LAYERFS_API int layerfs_vmm_origin(struct layerfs_vmm *vmm, const char *likely_store,
				   struct layerfs_vmm_origin *origin, struct layerfs_error *error);

enum layerfs_vmm_capture_flags {
	LAYERFS_VMM_CAPTURE_RESIZE = 1 << 0, /* as LAYERFS_IMPORT_RESIZE, for @files */
	LAYERFS_VMM_CAPTURE_NO_DISKS = 1 << 1,
};

struct layerfs_vmm_capture_options {
	/* NULL for this VMM's last capture in the store, or else the snapshot that it maps. */
	const char *parent;
	const struct layerfs_import_file *files;
	size_t file_count;
	struct layerfs_compression compression;
	const struct layerfs_tag_options *tagging;
	uint64_t flags; /* enum layerfs_vmm_capture_flags */
	uint64_t reserved[8];
};

struct layerfs_vmm_capture_report {
	struct layerfs_id id;
	uint64_t paused_ns; /* 0 for a guest that was paused already */
	uint64_t reserved[8];
};

/**
 * layerfs_vmm_capture() - Store a guest's memory and, but for a plain process, devices and disks
 * @store: it must have the snapshot that the guest was restored from
 * @tag, @options, @report: may be NULL
 *
 * Each writable disk becomes "disks/ID". One that is no clone's is copied during the pause.
 * It takes the right to trace the VMM. The guest is left running or paused, as it was found, also
 * if the call fails or the caller is killed: a child process stands by during the pause.
 *
 * Return: 0, -EBUSY if something else may be writing to the memory, -ENOTSUP if the guest has what
 * cannot be saved, -ENOTUNIQ if regions must be given, or another negative errno.
 */
LAYERFS_API int layerfs_vmm_capture(struct layerfs_vmm *vmm, struct layerfs_store *store,
				    const char *tag,
				    const struct layerfs_vmm_capture_options *options,
				    struct layerfs_vmm_capture_report *report,
				    struct layerfs_error *error);

/**
 * layerfs_vmm_share() - Compose a VMM's flat mappings, and free private pages that have not changed
 *
 * It takes the right to trace the VMM, and CAP_SYS_ADMIN if that has a seccomp filter. A child
 * process does the work, in stops of a few milliseconds. If the call fails or the caller is killed,
 * the VMM goes on with the same bytes. x86-64 only.
 *
 * Return: 0, -EPERM or -EACCES for lack of a right, -ENOENT if it maps no snapshot's file, -EBUSY
 * if a device may be writing to a plain process, or another negative errno.
 */
LAYERFS_API int layerfs_vmm_share(struct layerfs_vmm *vmm, struct layerfs_error *error);

/**
 * layerfs_vmm_park() - Capture a guest, map the result in place of its memory, and free its pages
 * @store: a mount must serve it
 *
 * It takes the rights of layerfs_vmm_share(), and checks them first. On success the guest is left
 * paused; a plain process runs on, and keeps what it has written since the capture.
 *
 * Return: as those two calls, or -ENOTSUP if the memory is shared, locked or pinned.
 */
LAYERFS_API int layerfs_vmm_park(struct layerfs_vmm *vmm, struct layerfs_store *store,
				 const char *tag, const struct layerfs_vmm_capture_options *options,
				 struct layerfs_vmm_capture_report *report,
				 struct layerfs_error *error);

enum layerfs_vmm_restore_flags {
	LAYERFS_VMM_RESTORE_PAUSED = 1 << 0, /* leave the guest for the VMM's own "resume" */
};

struct layerfs_vmm_restore_options {
	const char *mount; /* NULL for the store's one mount */
	/* Its clone, which is made unless it has just these disks. NULL for one that ends with it.
	 */
	const char *clone;
	uint64_t flags; /* enum layerfs_vmm_restore_flags */
	uint64_t reserved[8];
};

/**
 * layerfs_vmm_restore() - Load @snapshot into a Firecracker that has no guest yet, and run it
 * @options: may be NULL
 *
 * A jail that does not show the snapshot gets it and its clone bound in, which takes CAP_SYS_ADMIN.
 */
LAYERFS_API int layerfs_vmm_restore(struct layerfs_vmm *vmm, struct layerfs_snapshot *snapshot,
				    const struct layerfs_vmm_restore_options *options,
				    struct layerfs_error *error);

/*
 * A restore into a new QEMU. Prepare it, and fork: one process becomes QEMU with _exec(), and the
 * other calls _load() and _free(). QEMU must be started with liblayerfs-preload.so in LD_PRELOAD,
 * or by an @argv that begins with "layerfs run --".
 */
struct layerfs_qemu_restore;

/**
 * layerfs_qemu_restore_prepare() - Make a clone, and fit QEMU's arguments to @snapshot
 * @snapshot, @argv: that of the first boot; both must outlive @restore
 * @options: may be NULL
 *
 * Return: 0, -EINVAL if the arguments cannot be made to fit, -EBUSY or -ESTALE if the clone is in
 * use or has other disks, or another negative errno.
 */
LAYERFS_API int layerfs_qemu_restore_prepare(struct layerfs_snapshot *snapshot, char *const *argv,
					     const struct layerfs_vmm_restore_options *options,
					     struct layerfs_qemu_restore **restore,
					     struct layerfs_error *error);
LAYERFS_API bool layerfs_qemu_restore_daemonizes(const struct layerfs_qemu_restore *restore);
/* Returns only if it fails. */
LAYERFS_API int layerfs_qemu_restore_exec(struct layerfs_qemu_restore *restore,
					  struct layerfs_error *error);
/**
 * layerfs_qemu_restore_load() - Check QEMU's machine, and run the guest in it
 *
 * After a failure the guest has not run, and _free() makes QEMU exit with the status 1.
 *
 * Return: 0, -EINVAL if the machine does not fit, -ECHILD if QEMU has refused to start, or another
 * negative errno.
 */
LAYERFS_API int layerfs_qemu_restore_load(struct layerfs_qemu_restore *restore,
					  struct layerfs_error *error);
LAYERFS_API void layerfs_qemu_restore_free(struct layerfs_qemu_restore *restore);

/*
 * Copies @argv. If that boots a QEMU whose machine can have a VM generation ID, the copy has the
 * device. Release @arguments with one free().
 */
LAYERFS_API int layerfs_qemu_boot_arguments(char *const *argv, char ***arguments,
					    struct layerfs_error *error);

#endif
